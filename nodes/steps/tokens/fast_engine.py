"""gigatoken, for the tokenizers whose ids it reproduces."""

import re
import threading
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import gigatoken
import msgspec
import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

from tokenloom.nodes.steps.tokens.new_characters import NewCharacters

Encoded = tuple[NDArray[np.int32], NDArray[np.int64]]
"""The ids of some texts, joined, and the offsets at which each text's start."""

# An engine caches every word that it sees, at up to ten bytes per byte, and cannot be told to forget. So the engines
# are replaced once they have seen this many bytes of new words between them.
_NEW_WORDS_BUDGET = 48 << 20
_LEAST_PER_ENGINE = 12 << 20
# An engine encodes for one thread at a time, but each further one starts with a cold cache.
_THREADS_PER_ENGINE = 2
_WORD = re.compile(r"\w+|[^\w\s]+")
_SAMPLE_EVERY, _SAMPLE_LENGTH = 128 << 10, 256


@dataclass(eq=False)
class _Slot:
    engine: Any
    users: int = 0
    new_words: float = 0
    """An estimate of their bytes. It is too high, since a word may have been seen outside the samples."""
    sampled: set[str] = field(default_factory=set)

    def take_note_of(self, texts: Sequence[str]) -> None:
        ends = list(accumulate(map(len, texts)))
        samples = []
        for place in range(min(ends[-1], _SAMPLE_EVERY) // 2, ends[-1], _SAMPLE_EVERY):
            number = bisect_right(ends, place)
            start = max(0, len(texts[number]) - (ends[number] - place) - _SAMPLE_LENGTH // 2)
            samples.append(texts[number][start : start + _SAMPLE_LENGTH])
        sample = " ".join(samples)
        new = set(_WORD.findall(sample)) - self.sampled
        self.sampled |= new
        self.new_words += ends[-1] * len("".join(new).encode(errors="replace")) / max(1, len(sample))


class FastEngine:
    """Threads may share it. It makes as many engines as they keep busy."""

    def __init__(self, backend_json: str, parse_special: bool, vocab_size: int) -> None:
        config = _members(backend_json)
        if not parse_special:
            added = msgspec.json.decode(config["added_tokens"])
            config["added_tokens"] = [token for token in added if not token["special"]]
        self._vocab_size, self._lacks_bytes = vocab_size, _add_missing_bytes(config, vocab_size)
        """If so, a text with such a byte gets an id beyond the vocabulary, and needs another engine."""
        normalizes, splits_at_symbols = bytes(config["normalizer"]) != b"null", b"{S}" in bytes(config["pre_tokenizer"])
        self._new_characters = NewCharacters(normalizes, splits_at_symbols)
        self._json = msgspec.json.encode(config).decode()
        self._slots: list[_Slot] = []
        self._lock = threading.RLock()  # A signal handler may ask for a state, for which a sample is tokenized.

    def _new(self) -> Any:
        return gigatoken.Tokenizer.from_json(self._json)

    def encode(self, texts: Sequence[str]) -> tuple[Encoded, list[int]]:
        """It comes with the numbers of the texts whose ids need another engine."""
        # The engine would make these bytes itself.
        utf8 = [] if all(map(str.isascii, texts)) else list(map(str.encode, texts))
        inputs: Any = utf8 if len(utf8) else list(texts)
        slot = self._borrow(texts)
        try:
            layout = slot.engine.encode_batch(inputs, parallel=False).layout
        finally:
            with self._lock:
                slot.users -= 1
        ids, offsets = np.asarray(layout.content.data).view(np.int32), np.asarray(layout.offsets.data, np.int64)
        wrong = set(self._new_characters.among(utf8))
        if self._lacks_bytes and ids.max(initial=0) >= self._vocab_size:
            wrong.update((offsets.searchsorted(np.flatnonzero(ids >= self._vocab_size), "right") - 1).tolist())
        return (ids, offsets), sorted(wrong)

    def _borrow(self, texts: Sequence[str]) -> _Slot:
        with self._lock:
            budget = max(_LEAST_PER_ENGINE, _NEW_WORDS_BUDGET // max(1, len(self._slots)))
            self._slots = [slot for slot in self._slots if slot.new_words <= budget]
            slot = min(self._slots, key=lambda slot: slot.users, default=None)
            if slot is None or slot.users >= _THREADS_PER_ENGINE:
                slot = _Slot(self._new())
                self._slots.append(slot)
            slot.users += 1
            slot.take_note_of(texts)
            return slot


def _members(text: str | bytes) -> dict[str, Any]:
    """A JSON object with its values left as text, since parsing the merges would take longer than using them."""
    return msgspec.json.decode(text, type=dict[str, msgspec.Raw])


def _add_missing_bytes(config: dict[str, Any], vocab_size: int) -> bool:
    """gigatoken wants a token for every byte. Some vocabularies, such as SmolLM2's, leave out a few rare ones."""
    model = _members(config["model"])
    if msgspec.json.decode(model["type"]) != "BPE" or b"ByteLevel" not in bytes(config["pre_tokenizer"]):
        return False
    vocab = msgspec.json.decode(model["vocab"])
    missing = sorted(set(ByteLevel.alphabet()) - vocab.keys())
    config["model"] = model | {"vocab": vocab | {char: number for number, char in enumerate(missing, vocab_size)}}
    return bool(missing)
