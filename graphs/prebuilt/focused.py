"""Not built yet."""

focused = None
