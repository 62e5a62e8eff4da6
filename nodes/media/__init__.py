"""Audio, images and other items in chats: what `graphs.multimodal` takes as `modalities`."""

from tokenloom.nodes.media.audio import AudioPreprocessor
from tokenloom.nodes.media.files import read_item
from tokenloom.nodes.media.images import ImagePreprocessor
from tokenloom.schemas.options.modality import Modality

__all__ = ["AudioPreprocessor", "ImagePreprocessor", "Modality", "read_item"]
