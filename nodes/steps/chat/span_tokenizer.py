"""From texts with spans of characters to ids with a loss mask."""

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken

from tokenloom.nodes.steps.chat.align import Span
from tokenloom.nodes.steps.chat.spelling import Spellings
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.arrays import joined
from tokenloom.schemas.items import offsets_of, unjoin

_ONE_BYTE = re.compile("<0x[0-9A-F]{2}>")
_SPACE_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# The length of a token that covers a varying amount. It spoils the sum of any text that has one.
_UNKNOWN = 1 << 32
Numbers = NDArray[np.int64]


class Rendered(NamedTuple):
    text: str
    spans: Sequence[Span]
    """The ranges of characters that have loss, in order."""


class Example(NamedTuple):
    ids: NDArray[np.int32]
    loss: NDArray[np.bool_]


@dataclass(slots=True)
class Examples:
    """Joined, with the offsets at which each starts."""

    ids: NDArray[np.int32]
    loss: NDArray[np.bool_]
    offsets: NDArray[np.int64]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Examples":
        ids, losses = [each.ids for each in examples], [each.loss for each in examples]
        return cls(joined(ids, np.int32), joined(losses, np.bool_), offsets_of(list(map(len, ids))))

    def __getitem__(self, number: int) -> Example:
        start, stop = self.offsets[number : number + 2].tolist()
        return Example(self.ids[start:stop], self.loss[start:stop])

    def __iter__(self) -> Iterator[Example]:
        return map(Example, unjoin(self.ids, self.offsets), unjoin(self.loss, self.offsets))

    def replaced(self, others: Mapping[int, Example | None]) -> "Examples":
        """With others in place of those with some numbers. None leaves one out."""
        if not others:
            return self
        parts, lengths, at = [], np.diff(self.offsets), 0
        for number in sorted(others):
            start, other = self.offsets[number], others[number]
            parts += [Example(self.ids[at:start], self.loss[at:start]), *([other] if other else [])]
            lengths[number], at = len(other.ids) if other else -1, self.offsets[number + 1]
        whole = Examples.of([*parts, Example(self.ids[at:], self.loss[at:])])
        return Examples(whole.ids, whole.loss, offsets_of(lengths[lengths >= 0]))


class SpanTokenizer:
    """Tokenizes each text whole, with nothing added. A token has loss if any of it lies in a span."""

    def __init__(self, encoder: Encoder, escaped: Spellings | None = None) -> None:
        self._encoder, self._escaped, self._bytes = encoder, escaped, TokenBytes(encoder)
        self._added = encoder.backend.get_added_tokens_decoder()
        self._strippers = [number for number, token in self._added.items() if token.lstrip or token.rstrip]

    def tokenize(self, rendered: Sequence[tuple[str, Sequence[Span]]]) -> Examples:
        if self._bytes.lengths is None or not rendered:
            return Examples.of([self._by_offsets(*each) for each in rendered])
        texts, spans = [text for text, _ in rendered], [spans for _, spans in rendered]
        ids, offsets = self._encoder.encode(texts)
        edges = offsets_of(self._bytes.lengths[ids])
        places, owners = edges[offsets], np.repeat(np.arange(len(texts)), list(map(len, spans)))
        ranges = np.fromiter(chain.from_iterable(chain.from_iterable(spans)), np.int64).reshape(-1, 2)
        is_wide = ~np.fromiter(map(str.isascii, texts), np.bool_)
        sizes, ranges = _in_bytes(texts, is_wide, ranges, owners)
        fits = sizes == np.diff(places)
        for number in np.flatnonzero(is_wide).tolist():
            if not self._bytes.unchanged(texts[number]) or self._is_escaped(texts[number]):
                fits[number] = False
        loss = _flags(edges[:-1], edges[1:], (ranges + places[owners, None])[fits[owners]])
        misfits = np.flatnonzero(~fits).tolist()
        return Examples(ids, loss, offsets).replaced({n: self._by_offsets(*rendered[n]) for n in misfits})

    def _by_offsets(self, text: str, spans: Sequence[Span]) -> Example:
        if self._escaped and self._is_escaped(text):
            backend, real_ids = self._escaping_backend
            encoding = backend.encode(self._escaped.swapped(text), add_special_tokens=False)
            ids = real_ids[encoding.ids]
        else:
            encoding = self._backend.encode(text, add_special_tokens=False)
            ids = np.array(encoding.ids, np.int32)
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
        # A header's token that swallows the white space after it must not reach into the answer.
        for i in np.flatnonzero(np.isin(ids, self._strippers)) if self._strippers else ():
            spelling = self._added[ids[i]].content
            if (start := text.find(spelling, *offsets[i])) >= 0:
                offsets[i] = start, start + len(spelling)
        return Example(ids, _flags(offsets[:, 0], offsets[:, 1], np.array(spans, np.int64).reshape(-1, 2)))

    def _is_escaped(self, text: str) -> bool:
        return self._escaped is not None and self._escaped.any_disguised(text)

    @cached_property
    def _backend(self) -> Any:
        backend = self._encoder.copy_of(self._encoder.backend)
        backend.post_processor = None  # It may trim the offsets.
        return backend

    @cached_property
    def _escaping_backend(self) -> tuple[Any, NDArray[np.int32]]:
        """One that reads special tokens as text and their disguises as tokens, and the real id for each of its own."""
        assert self._escaped
        backend = self._encoder.copy_of(self._backend)
        backend.encode_special_tokens = True
        disguises = {backend.token_to_id(text): disguise for text, disguise in self._escaped.disguises.items()}
        flags = ("lstrip", "rstrip", "normalized")
        # Some tokenizers, such as DeepSeek's, don't flag the tokens of their turns as special.
        backend.add_special_tokens([self._added[n].content for n in disguises.keys() - self._encoder.special.keys()])
        backend.add_tokens(
            [
                AddedToken(text, **{flag: getattr(self._added[n], flag) for flag in flags})
                for n, text in disguises.items()
            ]
        )
        real_ids = np.arange(self._encoder.vocab_size + len(disguises), dtype=np.int32)
        real_ids[[backend.token_to_id(text) for text in disguises.values()]] = list(disguises)
        return backend, real_ids


def _in_bytes(
    texts: Sequence[str], is_wide: NDArray[np.bool_], ranges: Numbers, owners: Numbers
) -> tuple[Numbers, Numbers]:
    """The texts' lengths, and ranges in the texts that own them, in UTF-8. Only wide texts go beyond ASCII."""
    sizes = np.fromiter(map(len, texts), np.int64)
    if not is_wide.any():
        return sizes, ranges
    utf8 = np.frombuffer(b"".join(map(str.encode, compress(texts, is_wide.tolist()))), np.int8)
    further = np.flatnonzero(utf8 < -0x40)  # The bytes that go on with a character.
    further -= np.arange(len(further))  # Now the number of the character after each.
    starts = offsets_of(sizes * is_wide)
    before = further.searchsorted(starts, "right")
    inside = further.searchsorted(ranges + starts[owners, None], "right") - before[owners, None]
    return sizes + np.diff(before), ranges + inside * is_wide[owners, None]


def _flags(starts: Numbers, stops: Numbers, ranges: Numbers) -> NDArray[np.bool_]:
    """For each token, whether any of it lies in one of the ranges."""
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    runs = np.stack([stops.searchsorted(ranges[:, 0], "right"), starts.searchsorted(ranges[:, 1], "left")], 1)
    # Two runs may share a token.
    turns = np.maximum.accumulate(np.concatenate([[0], runs[runs[:, 0].argsort()].ravel(), [len(starts)]]))
    return np.repeat(np.arange(len(turns) - 1) % 2 == 1, np.diff(turns))


class TokenBytes:
    """How many bytes of text each token covers, which gives offsets for an engine that has none.

    Offsets from `lengths` are right for a text that is `unchanged`, if they add up to the text's own length.

    That needs a tokenizer in which an added byte cannot make up for a lost one. `lengths` is None for any other.
    """

    def __init__(self, encoder: Encoder) -> None:
        backend = encoder.backend
        steps = _steps(backend.normalizer, "normalizers")
        self._composes = {"type": "NFC"} in steps
        self.lengths: NDArray[np.int64] | None = None
        if all(step in ({"type": "NFC"}, _SPACE_MARK) for step in steps):
            lengths = _lengths(encoder)
            # Some tokenizers put a space before each stretch of text.
            token = next((text for number, text in sorted(encoder.special.items()) if lengths[number] < _UNKNOWN), "")
            probe = f"{token}a  b\n\n{token}é"
            if lengths[encoder.encode([probe])[0]].sum() == len(probe.encode()):
                self.lengths = lengths

    def unchanged(self, text: str) -> bool:
        return not self._composes or unicodedata.is_normalized("NFC", text)


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    config = None if component is None else json.loads(component.__getstate__())
    return [] if config is None else list(config.get(key, [config]))


def _lengths(encoder: Encoder) -> NDArray[np.int64]:
    backend = encoder.backend
    vocabulary = backend.get_vocab(with_added_tokens=False)
    byte_level = any(step["type"] == "ByteLevel" for step in _steps(backend.pre_tokenizer, "pretokenizers"))
    lengths = np.full(encoder.vocab_size, _UNKNOWN, np.int64)
    lengths[list(vocabulary.values())] = list(map(len if byte_level else _piece_length, vocabulary))
    for number, token in backend.get_added_tokens_decoder().items():
        lengths[number] = _UNKNOWN if token.lstrip or token.rstrip else len(token.content.encode())
    unknown = getattr(backend.model, "unk_token", None) if byte_level else encoder.tokenizer.unk_token
    if unknown in vocabulary:
        lengths[vocabulary[unknown]] = _UNKNOWN
    return lengths


def _piece_length(piece: str) -> int:
    return 1 if _ONE_BYTE.fullmatch(piece) else len(piece.replace("▁", " ").encode())
