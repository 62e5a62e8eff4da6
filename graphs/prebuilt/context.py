"""Not built yet."""

context = None
