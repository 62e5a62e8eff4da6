"""What is done to one item of a modality: measuring it, and preprocessing it."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from tokenloom.nodes.steps.media.audio import AudioPreprocessor
from tokenloom.nodes.steps.media.files import bad_item
from tokenloom.nodes.steps.media.images import ImagePreprocessor
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.multimodal import AudioSettings, ImageSettings, Modality

_WIDEST = 1 << 24
"""A width that comes from a record must not fill the memory."""


def preprocess_of(modality: Modality) -> Callable[[Any], Any]:
    match modality.preprocess:
        case AudioSettings(processor=processor, sampling_rate=rate, max_seconds=seconds, processor_kwargs=kwargs):
            return AudioPreprocessor(processor, sampling_rate=rate, max_seconds=seconds, processor_kwargs=kwargs)
        case ImageSettings(processor=processor, processor_kwargs=kwargs):
            return ImagePreprocessor(processor, processor_kwargs=kwargs)
        case function:
            return function or (lambda item: item)


def measure_of(modality: Modality) -> Callable[[Any], int]:
    """From an item, as its record holds it, to the positions that it takes."""
    given = modality.token_width
    if isinstance(given, int):
        return lambda item: given
    function = _counter_of_patches(modality).patch_tokens if isinstance(given, str) else given

    def measure(item: Any) -> int:
        width: object = function(item)
        if not isinstance(width, Integral) or not 0 < int(width) <= _WIDEST:
            remedy = f"The token_width of {modality.name!r} must give an int from 1 to {_WIDEST:,}."
            raise bad_item(item, f"is to take {width!r:.40} positions", "token_width", remedy)
        return int(width)

    return measure


def check_patches(modality: Modality, preprocess: Any, results: list[Any], widths: list[int]) -> None:
    """Some settings of a processor, such as do_resize=False, escape the count that it gives beforehand."""
    for made, width in zip(map(preprocess.tokens_in, results), widths, strict=True):
        if made != width:
            raise OptionError(
                f"The processor of {modality.name!r} counted {width:,} positions for an image, but made {made:,}. "
                "Give token_width a function of the item."
            )


def _counter_of_patches(modality: Modality) -> ImagePreprocessor:
    preprocess = preprocess_of(modality)
    if not isinstance(preprocess, ImagePreprocessor) or not preprocess.counts_patches:
        raise OptionError(
            f'token_width="patches" needs the preprocess of {modality.name!r} to have an image processor that merges '
            "a grid of patches, as Qwen2-VL's does. For any other, give a number or a function of the item."
        )
    return preprocess
