"""Not built yet."""

long_instruct = None
