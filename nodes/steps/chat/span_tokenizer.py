"""From texts with spans of characters to ids with a loss mask."""

import json
import re
import unicodedata
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken

from tokenloom.nodes.steps.chat.align import Span
from tokenloom.nodes.steps.chat.spelling import Spellings
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.items import offsets_of

_ONE_BYTE = re.compile("<0x[0-9A-F]{2}>")
_SPACE_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# The length of a token that covers a varying amount. It spoils the sum of any text that has one.
_UNKNOWN = 1 << 32


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    """The ranges of characters that have loss, in order."""


class Example(NamedTuple):
    ids: NDArray[np.int32]
    loss: NDArray[np.bool_]


class SpanTokenizer:
    """Tokenizes each text whole, with nothing added. A token has loss if any of it lies in a span."""

    def __init__(self, encoder: Encoder, escaped: Spellings | None = None) -> None:
        self._encoder, self._escaped, self._bytes = encoder, escaped, TokenBytes(encoder)
        self._added = encoder.backend.get_added_tokens_decoder()
        self._strippers = [number for number, token in self._added.items() if token.lstrip or token.rstrip]

    def tokenize(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[Example]:
        quick = self._by_lengths(texts)
        return [example or self._by_offsets(*text) for example, text in zip(quick, texts, strict=True)]

    def _by_lengths(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> list[Example | None]:
        lengths = self._bytes.lengths
        if lengths is None:
            return [None] * len(texts)
        ids, offsets = self._encoder.encode([text for text, _ in texts])
        edges, loss = offsets_of(lengths[ids]), np.zeros(len(ids), np.bool_)
        tokens, places = offsets.tolist(), edges[offsets].tolist()
        examples: list[Example | None] = [None] * len(texts)
        in_bytes: list[Span] = []
        for i, (text, spans) in enumerate(texts):
            size, at = len(text), places[i]
            if not text.isascii():
                if not self._bytes.unchanged(text) or self._is_escaped(text):
                    continue
                size, spans = _in_bytes(text, spans)
            if size == places[i + 1] - at:
                in_bytes += [(at + start, at + stop) for start, stop in spans]
                examples[i] = Example(ids[tokens[i] : tokens[i + 1]], loss[tokens[i] : tokens[i + 1]])
        _flag(loss, edges[:-1], edges[1:], in_bytes)
        return examples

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
        loss = np.zeros(len(ids), np.bool_)
        _flag(loss, offsets[:, 0], offsets[:, 1], spans)
        return Example(ids, loss)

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


def _in_bytes(text: str, spans: Sequence[Span]) -> tuple[int, list[Span]]:
    """The text's length and its spans, in UTF-8."""
    size, at, result = 0, 0, []
    for start, stop in spans:
        first = size + len(text[at:start].encode())
        size, at = first + len(text[start:stop].encode()), stop
        result.append((first, size))
    return size + len(text[at:].encode()), result


def _flag(loss: NDArray[np.bool_], starts: NDArray[np.int64], stops: NDArray[np.int64], spans: Sequence[Span]) -> None:
    ranges = np.array(spans, np.int64).reshape(-1, 2)
    ranges = ranges[ranges[:, 0] < ranges[:, 1]]
    firsts, ends = np.searchsorted(stops, ranges[:, 0], "right"), np.searchsorted(starts, ranges[:, 1], "left")
    for first, end in zip(firsts.tolist(), ends.tolist(), strict=True):
        loss[first:end] = True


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
