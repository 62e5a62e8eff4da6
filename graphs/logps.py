"""Not built yet."""

reference_logps = None
