"""Not built yet."""

sliced = None
