"""Not built yet."""

multimodal = None
