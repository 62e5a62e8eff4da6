"""Images: decoded, turned upright, made RGB, then through a transformers image processor."""

import io
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tokenloom.nodes.steps.media.extras import load_processor, require
from tokenloom.nodes.steps.media.files import bad_item, check_decoded_size, read_item
from tokenloom.schemas.errors import RecordError

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows more, but hands some of them, such as EPS, to other programs to run.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF")
_JPEG, _PNG = b"\xff\xd8", b"\x89PNG"
_HEADER_BYTES = 128 << 10
_TAGS_IN_A_PNG = re.compile(b"eXIf|Raw profile type|XML:com.adobe.xmp")


class ImagePreprocessor:
    """Gives a dict of the processor's tensors for one image or, without a processor, uint8 pixels [3, height, width].

    An image is a path, a URL, bytes, {"bytes", "path"}, a uint8 array [height, width, channels] or a Pillow image.

    Args:
        processor: An image processor: a hub name, a folder or a loaded one.
        processor_kwargs: Passed to each call of the processor.
    """

    def __init__(self, processor: Any = None, *, processor_kwargs: Mapping[str, Any] | None = None) -> None:
        require("images", "PIL")
        _formats()  # Pillow loads its plugins here, and not in several threads at once.
        self.processor = load_processor(processor, "AutoImageProcessor", "image_processor")
        self._kwargs = dict(processor_kwargs or {})

    def __call__(self, item: Any) -> Any:
        image = decoded_image(item)
        if self.processor is None:
            return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())
        return dict(self.processor(images=image, return_tensors="pt", **self._kwargs))

    def patch_tokens(self, item: Any) -> int:
        """How many merged patches the processor makes of the image, as Qwen2-VL's does."""
        width, height = image_size(item)
        try:
            patches = self.processor.get_number_of_image_patches(height, width, self._kwargs)
        except ValueError as error:
            raise bad_item(item, f"has a size that the processor refuses ({error})", "bad_image") from None
        return int(patches // self._patches_in_a_token)

    def tokens_in(self, result: Mapping[str, Any]) -> int:
        """The same number, from the result of a call."""
        return int(result["image_grid_thw"].prod(-1).sum() // self._patches_in_a_token)

    @property
    def counts_patches(self) -> bool:
        counts = all(hasattr(self.processor, name) for name in ("get_number_of_image_patches", "merge_size"))
        return counts and "image_grid_thw" in self.processor.model_input_names

    @property
    def _patches_in_a_token(self) -> Any:
        return self._kwargs.get("merge_size", self.processor.merge_size) ** 2


def image_size(item: Any) -> tuple[int, int]:
    """The width and height of an image once it is upright. It takes what ImagePreprocessor does."""
    require("images", "PIL")
    from PIL import Image

    if not isinstance(item, Image.Image | np.ndarray):
        start = read_item(item, slice(_HEADER_BYTES))
        if start.startswith(_JPEG) or (start.startswith(_PNG) and not _has_late_tags(item, start)):
            with suppress(RecordError), _opened(start) as image:  # The header may be longer.
                return _upright_size(image)
    with _opened(item) as image:
        if image.format in ("TIFF", "PNG"):
            image.load()  # Pillow turns a TIFF upright itself, and finds a PNG's late tags only so.
        return _upright_size(image)


def _has_late_tags(png: Any, start: bytes) -> bool:
    end = start if len(start) < _HEADER_BYTES else read_item(png, slice(-_HEADER_BYTES, None))
    return bool(_TAGS_IN_A_PNG.search(end.rpartition(b"IDAT")[2]))


def _upright_size(image: "Image") -> tuple[int, int]:
    from PIL import ExifTags, Image

    # A PNG's own method would decode it.
    on_its_side = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return (image.height, image.width) if on_its_side else image.size


def decoded_image(item: Any, *, on_white: bool = False) -> "Image":
    """Upright and RGB. What is transparent becomes white if asked, as in transformers, or else shows its colour."""
    from PIL import Image, ImageOps

    with _opened(item) as image:
        image = image.copy() if image is item else image
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            # Pillow would clip these to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if on_white and image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _opened(item: Any) -> Iterator["Image"]:
    """The image, not yet decoded. What goes wrong while it is used is the item's fault."""
    from PIL import Image, UnidentifiedImageError

    data = None if isinstance(item, Image.Image | np.ndarray) else io.BytesIO(read_item(item))
    try:
        if data is None:
            image = item if isinstance(item, Image.Image) else Image.fromarray(_checked_pixels(item))
        else:
            image = Image.open(data, formats=_formats())
        check_decoded_size(item, 3 * image.width * image.height)
        yield image
    except RecordError:
        raise
    except UnidentifiedImageError:
        raise bad_item(item, f"is no image of a known format ({', '.join(_formats())})", "bad_image") from None
    except Exception as error:  # The bytes are in memory, and Pillow's decoders raise errors of many types.
        raise bad_item(item, f"cannot be decoded as an image ({error})", "bad_image") from None


@cache
def _formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _checked_pixels(array: Any) -> Any:
    if array.dtype != np.uint8 or array.ndim not in (2, 3) or not array.size or array.shape[2:] > (4,):
        raise bad_item(array, "should be uint8 pixels, as [height, width, channels]", "bad_image")
    return array
