"""Not built yet."""

dpo = None
