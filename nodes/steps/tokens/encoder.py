"""A tokenizer as the nodes use it: whole blocks at a time, on the fastest engine that gives the same ids."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.models import Unigram

from tokenloom.nodes.core.digests import digest
from tokenloom.nodes.core.node import FirstRecords
from tokenloom.nodes.steps.tokens.fast_engine import Encoded, FastEngine, probe_texts
from tokenloom.nodes.steps.tokens.loading import load_tokenizer
from tokenloom.nodes.steps.tokens.spelt import Spelt
from tokenloom.nodes.steps.tokens.token_bytes import bytes_by_id
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.items import offsets_of, unjoin
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.options.parsing import parse_options

_MOST_GUESSED = 8


class Encoder:
    """Wraps a hub name, a folder or a loaded tokenizer, which it never modifies. Threads may share it."""

    processor: Any = None
    """The one whose tokenizer it wraps, if any. It goes to the workers with the encoder, and so only once."""

    def __init__(self, tokenizer: Any, special_tokens: str = "text", engine: str = "auto") -> None:
        parse_options(Options, {"data": None, "batch_size": 1, "special_tokens": special_tokens, "engine": engine})
        self.tokenizer = load_tokenizer(tokenizer)
        """The transformers tokenizer, for its chat template and for decoding."""
        self.special_tokens = special_tokens
        # A private copy of the loaded backend: it can differ from tokenizer.json, and keeps its last truncation.
        self.backend = self.copy_of(self.tokenizer.backend_tokenizer)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = special_tokens == "text"
        self.bos_id: int | None = self.tokenizer.bos_token_id
        self.eos_id: int | None = self.tokenizer.eos_token_id
        self.pad_id: int | None = self.eos_id if self.tokenizer.pad_token_id is None else self.tokenizer.pad_token_id
        self.vocab_size: int = max(self.backend.get_vocab().values()) + 1
        added = self.backend.get_added_tokens_decoder()
        self.special: dict[int, str] = {number: token.content for number, token in added.items() if token.special}
        """The spelling of each added token that is flagged special, by id."""
        self.prefix, self.suffix = self._own_special_tokens()
        """The ids that the tokenizer itself puts before and after a text."""
        self._fast, self.engine_reason = self._choose_engine(engine, [token.content for token in added.values()])
        self.engine = "gigatoken" if self._fast else "reference"

    @classmethod
    def of(cls, options: Options) -> "Encoder":
        """The encoder that a graph's options describe."""
        if options.tokenizer is None:
            raise OptionError("This graph needs a tokenizer. Pass a hub name, a folder or a loaded tokenizer.")
        encoder = options.tokenizer
        if not isinstance(encoder, Encoder):
            return cls(encoder, options.special_tokens, options.engine)
        for name in ("special_tokens", "engine"):
            wanted, made = getattr(options, name), getattr(encoder, name)
            if wanted not in ("auto", made):
                raise OptionError(f"The graph has {name}={wanted!r}, but its Encoder has {made!r}. Give both the same.")
        return encoder

    def encode(self, texts: Sequence[str]) -> Encoded:
        """The texts' ids, with nothing added."""
        return self._encode_fast(self._fast, texts) if self._fast and texts else _encode_with(self.backend, texts)

    def encode_plain(self, texts: Sequence[str]) -> Encoded:
        """The same for documents, of which it counts those that spell a special token that stays text."""
        if self.special_tokens == "text":
            self.spelt.count_in(texts)
        return self.encode(texts)

    def check_first(self, first: FirstRecords, text_of: Callable[[Any], str]) -> None:
        """Texts that often spell a special token may mean it or not, so the user must say."""
        if self.special_tokens == "text" and self.special and "special_tokens" not in first.given:
            self.spelt.refuse_if_usual(first, text_of)

    @cached_property
    def spelt(self) -> Spelt:
        return Spelt(list(self.special.values()))

    @cached_property
    def token_bytes(self) -> NDArray[np.int64]:
        return bytes_by_id(self.backend)

    def need(self, role: str, remedy: str = "") -> int:
        """The id of the "bos", "eos", "pad" or "mask" token, which the tokenizer must have."""
        number: int | None = self.pad_id if role == "pad" else getattr(self.tokenizer, f"{role}_token_id")
        if number is None:
            how = f'tokenizer.add_special_tokens({{"{role}_token": "<{role}>"}})'
            raise OptionError(f"The tokenizer has no {role} token. Add one with {how} and pass that tokenizer{remedy}.")
        return number

    @staticmethod
    def copy_of(backend: Any) -> Any:
        """It shares the model, since a trip through JSON changes the last digit of a Unigram model's scores."""
        other = Tokenizer.from_str(backend.to_str())
        other.model = backend.model
        return other

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the vocabulary and the special ids.

        It leaves out the rest of the backend's JSON, whose form changes between library versions, and takes the ids of
        the probe strings in its place. Stored digests have those from a trip through JSON, which rounds Unigram scores.
        """
        return next(self._fingerprints(self.vocab_size, [self.pad_id]))

    def grew_from(self, fingerprint: str, size: int | None = None, pad_id: int | None = None) -> bool:
        """Whether it is that tokenizer, but for its pad token and for tokens that were added past `size`.

        Without a size, it tries the likely ones.
        """
        if fingerprint == self.fingerprint:
            return True
        own = self.backend.get_vocab_size(with_added_tokens=False)
        sizes = [size] if size else {own, *range(max(own, self.vocab_size - _MOST_GUESSED), self.vocab_size + 1)}
        named = (number for number, token in self.special.items() if "pad" in token.lower())
        pads = {pad_id, self.pad_id, self.eos_id, self.tokenizer.unk_token_id, *named}
        return any(fingerprint in self._fingerprints(one, pads) for one in sorted(sizes, reverse=True))

    def _fingerprints(self, size: int, pad_ids: Iterable[int | None]) -> Iterator[str]:
        """Those of its first `size` tokens, with each of these pad tokens."""
        numbers = self.backend.get_vocab()
        tokens = sorted(token for token, number in numbers.items() if number < size)
        vocabulary = [tokens, list(map(numbers.get, tokens))]
        start = f"{json.dumps([vocabulary, self._behaviour])[:-1]}, "
        special = sorted(number for number in self.special if number < size)
        for pad_id in pad_ids:
            ids = [self.bos_id, self.eos_id, pad_id, self.prefix, self.suffix, special]
            yield digest(f"{start}{json.dumps(ids)}]")

    @cached_property
    def _behaviour(self) -> list[int]:
        backend = self.backend
        if isinstance(backend.model, Unigram):
            backend = Tokenizer.from_str(backend.to_str())
            backend.encode_special_tokens = self.backend.encode_special_tokens
        ids: list[int] = _encode_with(backend, probe_texts(()))[0].tolist()
        return ids

    def _encode_fast(self, fast: FastEngine, texts: Sequence[str]) -> Encoded:
        (ids, offsets), wrong = fast.encode(texts)
        if not wrong:
            return ids, offsets
        parts, right = unjoin(ids, offsets), unjoin(*_encode_with(self.backend, [texts[number] for number in wrong]))
        for number, part in zip(wrong, right, strict=True):
            parts[number] = part
        return np.concatenate(parts), offsets_of(list(map(len, parts)))

    def _own_special_tokens(self) -> tuple[list[int], list[int]]:
        encoding = self.backend.encode("a")
        inner = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: inner[0]], encoding.ids[inner[-1] + 1 :]) if inner else ([], [])

    def _choose_engine(self, engine: str, added_tokens: list[str]) -> tuple[FastEngine | None, str]:
        if engine == "reference":
            return None, 'engine="reference" was asked for'
        probes = probe_texts(added_tokens)
        try:
            fast = FastEngine(self.backend.to_str(), self.special_tokens == "parse", self.vocab_size)
            ids, offsets = self._encode_fast(fast, probes)
        except (RuntimeError, ValueError) as error:
            return None, f"gigatoken does not serve this tokenizer: {error}"
        right_ids, right_offsets = _encode_with(self.backend, probes)
        if not (np.array_equal(ids, right_ids) and np.array_equal(offsets, right_offsets)):
            return None, "gigatoken's ids differ from Hugging Face's on the probe strings"
        return fast, "gigatoken's ids equal Hugging Face's on the probe strings"


def _encode_with(backend: Any, texts: Sequence[str]) -> Encoded:
    """By Hugging Face's engine, which is the reference."""
    ids = [encoding.ids for encoding in backend.encode_batch_fast(list(texts), add_special_tokens=False)]
    offsets = offsets_of(list(map(len, ids)))
    return np.fromiter(chain.from_iterable(ids), np.int32, offsets[-1]), offsets
