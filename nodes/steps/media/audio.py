"""Audio: decoded, averaged to mono, resampled, then through a transformers feature extractor."""

import io
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.steps.media.extras import load_processor, require
from tokenloom.nodes.steps.media.files import bad_item, check_decoded_size, read_item
from tokenloom.schemas.errors import OptionError

Samples = NDArray[np.float32]

# libsndfile reads what there is of a cut WAV file, and only logs it. A length from here up means "unknown".
_SHORT_DATA = re.compile(r"^data : (\d+) \(should be \d+\)", re.MULTILINE)
_UNKNOWN_LENGTH = 0x7FFF0000


class AudioPreprocessor:
    """Gives a dict of the extractor's tensors for one clip or, without an extractor, the float32 samples.

    A clip is a path, a URL, bytes, {"bytes", "path"}, {"array", "sampling_rate"}, or an array at the target rate.

    Args:
        processor: A feature extractor: a hub name, a folder or a loaded one.
        sampling_rate: The rate that clips are brought to. By default the extractor's.
        max_seconds: Keep only the start of longer clips.
        processor_kwargs: Passed to each call of the extractor.
    """

    def __init__(
        self,
        processor: Any = None,
        *,
        sampling_rate: int | None = None,
        max_seconds: float | None = None,
        processor_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        require("audio", "soundfile", "soxr")
        self.processor = load_processor(processor, "AutoFeatureExtractor", "feature_extractor")
        own_rate = getattr(self.processor, "sampling_rate", None)
        rate = own_rate if sampling_rate is None else sampling_rate
        if rate is None or rate <= 0:
            raise OptionError("Audio needs a positive sampling_rate, or a processor that has one.")
        if own_rate not in (None, rate):
            raise OptionError(f"sampling_rate={rate}, but the processor takes {own_rate}. Leave sampling_rate out.")
        if max_seconds is not None and not 0 < max_seconds < math.inf:
            raise OptionError(f"max_seconds={max_seconds} should be a positive number.")
        self.sampling_rate: int = rate
        self._max_seconds, self._kwargs = max_seconds, dict(processor_kwargs or {})
        # Whisper's extractor cuts to its window without a word.
        window = self._kwargs.get("max_length") or getattr(self.processor, "n_samples", math.inf)
        self._window = window if self._kwargs.get("truncation", hasattr(self.processor, "n_samples")) else math.inf

    def __call__(self, item: Any) -> Any:
        import soxr

        frames, rate = self._from_file(item) if (array := array_of(item)) is None else self._from_array(item, array)
        most = self._most_frames(rate) or len(frames)
        samples = frames[:most].mean(axis=1)
        if not np.isfinite(samples).all():
            raise bad_item(item, "holds samples that are not finite", "bad_audio")
        if rate != self.sampling_rate:
            check_decoded_size(item, samples.nbytes * self.sampling_rate / rate)
            samples = soxr.resample(samples, rate, self.sampling_rate)
        if not len(samples):
            raise bad_item(item, "holds no samples", "bad_audio")
        count("cut/audio", len(frames) > most or len(samples) > self._window)
        if self.processor is None:
            return torch.from_numpy(samples)
        return dict(self.processor(samples, sampling_rate=self.sampling_rate, return_tensors="pt", **self._kwargs))

    def length(self, item: Any) -> int:
        """The samples of the whole clip at the target rate. A file is not decoded."""
        if (array := array_of(item)) is None:
            with _opened(item) as sound:
                frames, rate = sound.frames, sound.samplerate
        else:
            values, rate = self._from_array(item, array)
            frames = len(values)
        return int(frames * self.sampling_rate / rate + 0.5)

    def _most_frames(self, rate: float) -> int | None:
        return None if self._max_seconds is None else max(1, round(self._max_seconds * rate))

    def _from_file(self, item: Any) -> tuple[Samples, float]:
        with _opened(item) as sound:
            # One frame more than is kept shows whether the clip was cut.
            wanted = min(sound.frames, (self._most_frames(sound.samplerate) or sound.frames) + 1)
            check_decoded_size(item, 4 * wanted * sound.channels)
            return sound.read(wanted, dtype="float32", always_2d=True), sound.samplerate

    def _from_array(self, item: Any, array: Any) -> tuple[Samples, float]:
        rate = item.get("sampling_rate") if isinstance(item, Mapping) else self.sampling_rate
        if not (isinstance(rate, int | float | np.integer) and 1 <= rate < math.inf):
            raise bad_item(item, 'needs a positive "sampling_rate" beside its "array"', "bad_audio")
        try:
            values = np.asarray(array)
        except ValueError:
            values = np.asarray(None)
        if values.ndim not in (1, 2) or values.dtype.kind not in "if" or not values.size:
            raise bad_item(item, "should be numbers in one or two dimensions, and not empty", "bad_audio")
        frames = values.astype(np.float32).reshape(len(values), -1)
        if values.dtype in (np.int16, np.int32):
            frames /= 1 << (8 * values.itemsize - 1)
        elif values.dtype.kind == "i" and np.abs(frames).max() > 1:
            raise bad_item(item, "holds whole numbers of unknown range, not samples from -1 to 1", "bad_audio")
        # Libraries disagree on which axis holds the channels, but there are fewer of them than frames.
        return frames.T if frames.shape[0] < frames.shape[1] else frames, float(rate)


def array_of(item: Any) -> Any:
    """Its values, if it is no file."""
    array = item.get("array") if isinstance(item, Mapping) else item
    return array if isinstance(array, np.ndarray | torch.Tensor | list) else None


@contextmanager
def _opened(item: Any) -> Iterator[Any]:
    import soundfile

    data = io.BytesIO(read_item(item))
    try:
        with soundfile.SoundFile(data) as sound:
            short = _SHORT_DATA.search(sound.extra_info)
            if short and 0 < int(short[1]) < _UNKNOWN_LENGTH:
                raise bad_item(item, "ends before the length in its header", "bad_audio")
            yield sound
    except soundfile.LibsndfileError as error:
        raise bad_item(item, f"cannot be decoded as audio ({error.error_string.rstrip('.')})", "bad_audio") from None
