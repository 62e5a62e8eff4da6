"""Not built yet."""

sft = None
