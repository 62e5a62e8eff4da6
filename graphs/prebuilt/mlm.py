"""Not built yet."""

mlm = None
