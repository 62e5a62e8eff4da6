"""The `tokenloom` command. Nothing here imports torch until a subcommand runs."""
