"""The other libraries' jobs. They run in the peers' environment, so of tokenloom they import only `measure`."""
