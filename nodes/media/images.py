"""Images: decoded, turned upright, made RGB, then through a transformers image processor."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tokenloom.nodes.media.extras import load_processor, require
from tokenloom.nodes.media.files import bad_item, check_decoded_size, read_item
from tokenloom.schemas.errors import RecordError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but hands some of them, such as EPS, to other programs to run.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")


class ImagePreprocessor:
    """Gives a dict of the processor's tensors for one image or, without a processor, uint8 pixels [3, height, width].

    An image is a path, a URL, bytes, {"bytes", "path"}, a uint8 array [height, width, channels] or a Pillow image.

    Args:
        processor: An image processor: a hub name, a folder or a loaded one.
        processor_kwargs: Passed to each call of the processor.
    """

    def __init__(self, processor: Any = None, *, processor_kwargs: Mapping[str, Any] | None = None) -> None:
        require("images", "PIL")
        from PIL import Image

        Image.init()
        self._formats = [name for name in _FORMATS if name in Image.OPEN]
        self.processor = load_processor(processor, "AutoImageProcessor", "image_processor")
        self._kwargs = dict(processor_kwargs or {})

    def __call__(self, item: Any) -> Any:
        image = self._rgb(item)
        if self.processor is None:
            return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())
        return dict(self.processor(images=image, return_tensors="pt", **self._kwargs))

    def _rgb(self, item: Any) -> "Image":
        from PIL import Image, ImageOps, UnidentifiedImageError

        data = None if isinstance(item, Image.Image | np.ndarray) else io.BytesIO(read_item(item))
        try:
            if data is None:
                image = item if isinstance(item, Image.Image) else Image.fromarray(_checked_pixels(item))
            else:
                image = Image.open(data, formats=self._formats)
            check_decoded_size(item, 3 * image.width * image.height)
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):
                # Pillow would clip these to white.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return upright.convert("RGB")
        except RecordError:
            raise
        except UnidentifiedImageError:
            raise bad_item(item, f"is no image of a known format ({', '.join(self._formats)})", "bad_image") from None
        except Exception as error:  # The bytes are in memory, and Pillow's decoders raise errors of many types.
            raise bad_item(item, f"cannot be decoded as an image ({error})", "bad_image") from None


def _checked_pixels(array: Any) -> Any:
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or not array.size:
        raise bad_item(array, "should be uint8 pixels, as [height, width, channels]", "bad_image")
    return array
