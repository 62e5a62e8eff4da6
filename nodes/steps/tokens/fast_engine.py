"""gigatoken, and finding the tokenizers and the texts whose ids it does not reproduce."""

import string
import threading
from bisect import bisect, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, filterfalse
from typing import Any

import gigatoken
import msgspec
import numpy as np
from numpy.typing import NDArray
from tokenizers.pre_tokenizers import ByteLevel

Encoded = tuple[NDArray[np.int32], NDArray[np.int64]]
"""The ids of some texts, joined, and the offsets at which each text's start."""

# An engine caches every word that it sees, at up to ten bytes per byte, and cannot be told to forget. So the engines
# are replaced once they have seen this many bytes of new words between them.
_NEW_WORDS_BUDGET = 48 << 20
_LEAST_PER_ENGINE = 12 << 20
# An engine encodes for one thread at a time, but each further one starts with a cold cache.
_THREADS_PER_ENGINE = 2
_DIGITS, _MARKS = string.digits.encode(), string.punctuation.encode()
_LETTERS = string.ascii_letters.encode() + bytes(range(128, 256))
_KINDS = [bytes(byte if byte in kind else ord(" ") for byte in range(256)) for kind in (_LETTERS, _DIGITS, _MARKS)]
"""Each table leaves the words of one kind, between spaces."""
_SAMPLE_EVERY, _SAMPLE_LENGTH = 128 << 10, 256
# From a sweep of all code points, with and without NFC, under each way of splitting words that gigatoken serves.
# Among the scripts that Unicode still adds to, whole stretches are taken.
_IN_WORDS = """
    088F 0C5C 0CDC 1ABF-1AFF A7CE-A7D4 A7F1 105C0-105FF 10940-1095F 10D00-10FFF 11070 11300-1145F 11800-11FFF
    16100-1613F 16D40-16FFF 187F8-187FF 18D09-18DFF 1E000-1E6FF 2B73A-2B73F 2CEA2-2CEAD 323B0-3347F
"""
_UNDER_NFC = "07FD 0897-089F 08CA-08D3 09FE 0C3C 0D3B-0D3C 0EBA 1715 1DF6-1DFA A82C"
_SYMBOLS = """
    20C1 2B96 FBC3-FBD2 FD90-FD91 FDC8-FDCE 1CCFA-1CEFF 1F6D8 1F777-1F77A 1F8D0-1F8D8 1FA54-1FA57 1FA8A 1FA8E 1FAC8
    1FACD 1FAEA 1FAEF 1FBFA
"""
_AWKWARD = [
    "",
    " ",
    "Hello, world! It's a test; we'd've DON'T I'M they'Re.",
    "  two leading, three trailing   ",
    "tabs\tand\n\nblank lines\r\n\r\n \n  indented\n",
    "1 22 333 4444 1234567890 3.14159 -7e10 ½ ² ٣٤٥ Ⅻ",
    "naïve cafe\u0301 ﬁne Ａｂ İstanbul straße Ω \u212b",
    "東京タワー、한국어 हिन्दी العربية ไทย Привет",
    "👩‍👩‍👧 🇺🇦 \U0001fae0 \U0010ffff \ufffd \ufeff",
    "no\u00a0break \u2028 \u2029 \u0085 \u200b \u3000 \u1680 \u180e ▁ Ġ",
    "".join(map(chr, range(256))),
    "def f(x):\n    return {'a': [x**2]}  # snake_case CamelCase HTTPServer\n//====\n",
    "a" * 300 + " " * 70 + "=" * 130 + "\n" * 40,
]


@dataclass(eq=False)
class _Slot:
    engine: Any
    users: int = 0
    new_words: float = 0
    """An estimate of their bytes. It is too high, since a word may have been seen outside the samples."""
    sampled: set[bytes] = field(default_factory=set)

    def take_note_of(self, texts: Sequence[bytes]) -> None:
        ends = list(accumulate(map(len, texts)))
        samples = []
        for place in range(min(ends[-1], _SAMPLE_EVERY) // 2, ends[-1], _SAMPLE_EVERY):
            number = bisect_right(ends, place)
            start = max(0, len(texts[number]) - (ends[number] - place) - _SAMPLE_LENGTH // 2)
            samples.append(texts[number][start : start + _SAMPLE_LENGTH])
        sample = b" ".join(samples)
        new = set(b" ".join(map(sample.translate, _KINDS)).split()) - self.sampled
        self.sampled |= new
        self.new_words += ends[-1] * sum(map(len, new)) / max(1, len(sample))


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

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_slots", "_lock")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It makes its first engine now, which all the workers that are forked later then have."""
        vars(self).update(state, _slots=[], _lock=threading.RLock())
        self.encode(["a"])

    def _new(self) -> Any:
        return gigatoken.Tokenizer.from_json(self._json)

    def encode(self, texts: Sequence[str]) -> tuple[Encoded, list[int]]:
        """It comes with the numbers of the texts whose ids need another engine."""
        utf8 = list(map(str.encode, texts))  # The engine would make these bytes itself.
        slot = self._borrow(utf8)
        try:
            layout = slot.engine.encode_batch(utf8, parallel=False).layout
        finally:
            with self._lock:
                slot.users -= 1
        ids, offsets = np.asarray(layout.content.data).view(np.int32), np.asarray(layout.offsets.data, np.int64)
        wrong = set(self._new_characters.among(utf8))
        if self._lacks_bytes and ids.max(initial=0) >= self._vocab_size:
            wrong.update((offsets.searchsorted(np.flatnonzero(ids >= self._vocab_size), "right") - 1).tolist())
        return (ids, offsets), sorted(wrong)

    def _borrow(self, texts: Sequence[bytes]) -> _Slot:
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


class NewCharacters:
    """Finds the texts with characters on which gigatoken and Hugging Face's engine disagree.

    gigatoken has the tables of Unicode 17. Hugging Face splits words by Unicode 16, and normalizes by Unicode 9. This
    looks at UTF-8 with numpy, since a regular expression would take as long as tokenizing does.
    """

    def __init__(self, normalizes: bool, splits_at_symbols: bool) -> None:
        ranges = f"{_IN_WORDS} {_UNDER_NFC * normalizes} {_SYMBOLS * splits_at_symbols}".split()
        spans = sorted((int(ends[0], 16), int(ends[-1], 16) + 1) for ends in (one.split("-") for one in ranges))
        # The bytes sort as the code points do.
        self._edges = [chr(point).encode() for span in spans for point in span]
        self._thirds: dict[int, dict[int, set[int]]] = {}
        """By a new character's first byte and its second."""
        for first, second, *rest in {chr(point).encode()[:3] for span in spans for point in range(*span)}:
            self._thirds.setdefault(first, {}).setdefault(second, set()).update(rest or range(256))

    def among(self, texts: Sequence[bytes]) -> list[int]:
        """The numbers of those that hold one."""
        beyond_ascii: Iterator[bytes] = filterfalse(bytes.isascii, texts)
        if not self._is_in(b"".join(beyond_ascii)):
            return []
        return [number for number, text in enumerate(texts) if self._is_in(text)]

    def _is_in(self, text: bytes) -> bool:
        array = np.frombuffer(text, np.uint8)
        for first in filter(text.__contains__, self._thirds):
            is_first = array[:-1] == first
            for second, thirds in self._thirds[first].items():
                if len(places := np.flatnonzero(is_first & (array[1:] == second))):
                    places = places[np.isin(array.take(places + 2, mode="clip"), list(thirds), kind="table")]
                    if any(bisect(self._edges, text[at : at + 4]) % 2 for at in places.tolist()):
                        return True
        return False


def probe_texts(added_tokens: Sequence[str]) -> list[str]:
    """Awkward strings, on which a fast engine must agree with Hugging Face before it is trusted.

    Added tokens are tried beside spaces and letters, since some strip the first and refuse the second.
    """
    return [*_AWKWARD, *(f"{token}a {token} b{token}{token}\n {token}" for token in added_tokens)]
