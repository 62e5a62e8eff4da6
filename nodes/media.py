"""Audio, images and other items in chats: what `graphs.multimodal` takes as `modalities`."""

from tokenloom.nodes.steps.media.audio import AudioPreprocessor
from tokenloom.nodes.steps.media.files import read_item
from tokenloom.nodes.steps.media.images import ImagePreprocessor, image_size
from tokenloom.schemas.options.multimodal import Modality

__all__ = ["AudioPreprocessor", "ImagePreprocessor", "Modality", "image_size", "read_item"]
