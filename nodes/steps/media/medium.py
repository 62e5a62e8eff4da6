"""How a processor treats one kind of item: the tokens that it will take, and its tensors."""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from hashlib import sha256
from re import escape, split
from typing import Any, ClassVar

import numpy as np

from tokenloom.nodes.steps.media.audio import AudioPreprocessor, array_of
from tokenloom.nodes.steps.media.extras import require
from tokenloom.nodes.steps.media.files import bad_item, check_decoded_size, read_item
from tokenloom.nodes.steps.media.images import decoded_image, image_size
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.media import BatchItem, Expansion, Measured, Size

_MOST_KNOWN = 1 << 16
_MOST_ASPECT = 200
"""Qwen's limit. Others scale the short side up first, which would fill the memory."""


class Medium:
    """It learns from blank items whether a size's tokens can be foreseen. If not, each new size costs a blank one."""

    kind: ClassVar[str]
    argument: ClassVar[str]
    """The processor's keyword for such items."""
    probes: Sequence[Size]
    large: Sequence[Size]
    """Sizes that show the processor's limits."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor
        self.placeholder: str = getattr(processor, f"{self.kind}_token")
        """What the chat template prints."""
        self.token_id: int = getattr(processor, f"{self.kind}_token_ids")[0]
        """What the model replaces."""
        self.token: str = processor.tokenizer.convert_ids_to_tokens(self.token_id)
        self._by_size: dict[Size, Expansion] = {}
        self._by_layout: dict[Hashable, Expansion] = {}

    def learn(self) -> list[tuple[dict[str, Any], Expansion]]:
        """Gives what the processor made of each probe."""
        made = [self._made(self.blank(size)) for size in self.probes]
        expansions = [expansion for _, expansion in made]
        self._is_foreseen = [sum(one.runs) for one in expansions] == list(map(self._tokens, self.probes))
        self._is_one_run = self._is_foreseen and all(one.text == self.token for one in expansions)
        size, cheapest = min(zip(self.probes, expansions, strict=True), key=lambda pair: sum(pair[1].runs))
        self.smallest = Measured(None, size, cheapest)
        self.fingerprint = [expansions, list(map(self._tokens, self.large))]
        return made

    def size(self, item: Any) -> Size:
        raise NotImplementedError

    def blank(self, size: Size) -> Any:
        raise NotImplementedError

    def _decoded(self, item: Any) -> tuple[Any, Size]:
        raise NotImplementedError

    def _tokens(self, size: Size) -> int:
        """How many the model will fill, as far as that can be told without an item."""
        raise NotImplementedError

    def _tiles(self, size: Size) -> Hashable:
        """Whatever else decides how they are laid out."""
        return None

    def _arguments(self, lines: list[list[Any]]) -> dict[str, Any]:
        return {self.argument: lines}

    def measured(self, item: Any) -> Measured:
        size = self.size(item)
        try:
            expansion = self._expansion(size)
        except OptionError:
            raise
        except ValueError as error:
            raise bad_item(item, f"has a size that the processor refuses ({error})", f"bad_{self.kind}") from None
        if not expansion.runs or min(expansion.runs) < 1:
            raise bad_item(item, "is too small to give the model a token", f"bad_{self.kind}")
        return Measured(item, size, expansion)

    def _expansion(self, size: Size) -> Expansion:
        if (found := self._by_size.get(size)) is None:
            if len(self._by_size) >= _MOST_KNOWN:
                self._by_size = {}
            found = self._by_size[size] = self._foreseen_expansion(size) or self._made(self.blank(size))[1]
        return found

    def _foreseen_expansion(self, size: Size) -> Expansion | None:
        if not self._is_foreseen:
            return None
        tokens = self._tokens(size)
        if self._is_one_run:
            return Expansion(self.token, (tokens,))
        if (key := (tokens, self._tiles(size))) not in self._by_layout:
            made = self._made(self.blank(size))[1]
            if sum(made.runs) != tokens:
                raise self._miscounted(size, tokens, made)
            self._by_layout[key] = made
        return self._by_layout[key]

    def loaded(self, measured: Measured) -> BatchItem:
        """With no source, it is a blank one."""
        source, size, expansion = measured
        content, digest = (None, b"") if source is None else _in_memory(source)
        value, real_size = (self.blank(size), size) if source is None else self._decoded(content)
        tensors, made = self._made(value)
        if made != expansion and real_size != size:
            raise bad_item(source, f"has the size {list(real_size)}, but claims {list(size)}", f"bad_{self.kind}")
        if made != expansion:
            raise self._miscounted(size, sum(expansion.runs), made)
        return BatchItem(self.kind, source, digest, sum(made.runs), tensors)

    def _miscounted(self, size: Size, tokens: int, made: Expansion) -> OptionError:
        """It is never skipped, since other records of that size may have got the same count."""
        return OptionError(
            f"{type(self._processor).__name__} counted {tokens:,} tokens for the size {list(size)}, but made "
            f"{sum(made.runs):,} or laid them out otherwise. Give it its usual settings, or whole tiles as its size."
        )

    def _made(self, value: Any) -> tuple[dict[str, Any], Expansion]:
        tensors, (text,) = self.processed([[value]])
        return tensors, self.expansion_in(text)

    def expansion_in(self, text: str) -> Expansion:
        pieces = split(f"((?:{escape(self.token)})+)", text)
        return Expansion(self.token.join(pieces[::2]), tuple(len(run) // len(self.token) for run in pieces[1::2]))

    def processed(self, lines: list[list[Any]]) -> tuple[dict[str, Any], list[str]]:
        """The processor's tensors for these items, and each one's text. It is spared tokenizing those."""
        processor, texts = copy(self._processor), list[str]()

        def keep(text: list[str], *lists: list[str], **named: list[str]) -> Any:
            texts.extend(one for each in (*lists, *named.values()) for one in each)
            return [""] * len(text), [[] for _ in text]

        processor.get_text_with_replacements = keep
        output = self.call(processor, [self.placeholder * len(line) for line in lines], lines, add_special_tokens=False)
        empty = output["input_ids"].shape
        return {name: value for name, value in output.items() if value.shape != empty}, texts

    def call(self, processor: Any, texts: list[str], lines: list[list[Any]], **settings: Any) -> Any:
        return processor(text=texts, return_tensors="pt", **self._arguments(lines), **settings)


def _in_memory(item: Any) -> tuple[Any, bytes]:
    """The item with its file read, and a digest of it."""
    if (array := array_of(item)) is not None:
        return item, sha256(np.asarray(array, np.float32).tobytes()).digest()
    if hasattr(item, "getexif"):
        image = decoded_image(item, on_white=True)
        return image, sha256(image.tobytes()).digest()
    data = read_item(item)
    return {"bytes": data, "path": item.get("path") if isinstance(item, Mapping) else item}, sha256(data).digest()


class Images(Medium):
    kind, argument = "image", "images"
    probes = (32, 32), (640, 40), (300, 900)
    large = (500, 375), (1200, 1600), (6000, 4000)

    def __init__(self, processor: Any) -> None:
        require("images", "PIL")
        super().__init__(processor)

    def size(self, item: Any) -> Size:
        given: Any = (item.get("width"), item.get("height")) if isinstance(item, Mapping) else [None]
        size: Size = given if all(type(side) is int and side > 0 for side in given) else image_size(item)
        check_decoded_size(item, 3 * size[0] * size[1])
        if max(size) > _MOST_ASPECT * min(size):
            raise bad_item(item, f"has one side more than {_MOST_ASPECT} times as long as the other", "bad_image")
        return size

    def blank(self, size: Size) -> Any:
        from PIL import Image

        return Image.new("RGB", (size[0], size[1]), (90, 130, 170))

    def _decoded(self, item: Any) -> tuple[Any, Size]:
        image = decoded_image(item, on_white=True)
        return image, image.size

    def _tokens(self, size: Size) -> int:
        count = getattr(self._processor, "_get_num_multimodal_tokens", None)
        return int(count(image_sizes=[size[::-1]])["num_image_tokens"][0]) if count else 0

    def _tiles(self, size: Size) -> Hashable:
        tiles = getattr(self._processor.image_processor, "get_number_of_image_patches", None)
        return tiles(*size[::-1], {}) if tiles else None


class Clips(Medium):
    kind = argument = "audio"

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        extractor = processor.feature_extractor
        self._rate: int = extractor.sampling_rate
        self._decode = AudioPreprocessor(sampling_rate=self._rate)
        self._window: float = getattr(extractor, "n_samples", np.inf)
        self.probes = [(int(min(seconds * self._rate, self._window)),) for seconds in (0.1, 0.777, 12.345)]
        self.large = [(int(min(self._window, 600 * self._rate)),)]
        # No processor counts a clip's tokens beforehand, but most add one for each so many samples.
        self._edge = self._next_edge(self._rate // 2)
        self._step, self._at_edge = self._next_edge(self._edge) - self._edge, self._tokens_of(self._edge)

    def _tokens_of(self, samples: int) -> int:
        return sum(self._made(self.blank((samples,)))[1].runs)

    def _next_edge(self, samples: int) -> int:
        tokens, longer = self._tokens_of(samples), range(samples + 1, samples + self._rate // 8)
        return longer.start + bisect_left(longer, True, key=lambda other: self._tokens_of(other) > tokens)

    def size(self, item: Any) -> Size:
        samples = self._decode.length(item)
        if samples > self._window:
            problem = f"lasts {samples / self._rate:.1f} seconds, and the processor takes {self._window / self._rate:g}"
            raise bad_item(item, problem, "too_long", 'A clip is never cut. Split it, or pass overlong="drop".')
        check_decoded_size(item, 4 * samples)
        return (samples,)

    def blank(self, size: Size) -> Any:
        return np.zeros(size, np.float32)

    def _decoded(self, item: Any) -> tuple[Any, Size]:
        samples = self._decode(item).numpy()
        return samples, samples.shape

    def _tokens(self, size: Size) -> int:
        return self._at_edge + (size[0] - self._edge) // self._step

    def _arguments(self, lines: list[list[Any]]) -> dict[str, Any]:
        return {"audio": [clip for line in lines for clip in line], "sampling_rate": self._rate}
