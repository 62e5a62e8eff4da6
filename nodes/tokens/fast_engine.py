"""gigatoken, for the tokenizers whose ids it reproduces."""

import json
from collections.abc import Sequence
from typing import Any

import gigatoken
import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

Encoded = tuple[NDArray[np.int32], NDArray[np.int64]]
"""The ids of some texts, joined, and the offsets at which each text's start."""

# An engine caches every word that it sees, at up to ten bytes per byte of text, and cannot be told to forget.
# So the engines are replaced once they have seen this much between them.
_TEXT_BUDGET = 96 << 20
_LEAST_PER_ENGINE = 24 << 20


class FastEngine:
    """Threads may share it: each call borrows an engine of its own, since a shared one does not scale."""

    def __init__(self, backend_json: str, parse_special: bool, vocab_size: int) -> None:
        config = json.loads(backend_json)
        if not parse_special:
            config["added_tokens"] = [token for token in config["added_tokens"] if not token["special"]]
        self.lacks_bytes = _add_missing_bytes(config, vocab_size)
        """If so, a text with such a byte gets an id beyond the vocabulary, and needs another engine."""
        self._json = json.dumps(config)
        self._idle: list[tuple[Any, int]] = [(self._new(), 0)]
        self._engines = 1

    def _new(self) -> Any:
        return gigatoken.Tokenizer.from_json(self._json)

    def encode(self, texts: Sequence[str]) -> Encoded:
        try:
            engine, seen = self._idle.pop()
        except IndexError:
            self._engines += 1
            engine, seen = None, 0
        if engine is None:
            engine = self._new()
        try:
            layout = engine.encode_batch(list(texts), parallel=False).layout
        finally:
            seen += sum(map(len, texts))
            worn_out = seen > max(_LEAST_PER_ENGINE, _TEXT_BUDGET // self._engines)
            self._idle.append((None, 0) if worn_out else (engine, seen))
        return np.asarray(layout.content.data).view(np.int32), np.asarray(layout.offsets.data, np.int64)


def _add_missing_bytes(config: dict[str, Any], vocab_size: int) -> bool:
    """gigatoken wants a token for every byte. Some vocabularies, such as SmolLM2's, leave out a few rare ones."""
    if config["model"]["type"] != "BPE" or "ByteLevel" not in json.dumps(config["pre_tokenizer"]):
        return False
    vocab = config["model"]["vocab"]
    missing = sorted(set(ByteLevel.alphabet()) - vocab.keys())
    vocab.update({char: number for number, char in enumerate(missing, vocab_size)})
    return bool(missing)
