"""Special tokens that plain text spells out."""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import compress, repeat
from operator import contains
from typing import Any

import numpy as np

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import FirstRecords
from tokenloom.schemas.errors import OptionError, printable

_ADVICE = 'They spell a special token, which stays text. With special_tokens="parse" it becomes that token.'
_SAY_WHICH = 'Pass special_tokens="parse" if they mean the token, or special_tokens="text" to learn its spelling.'
_SEPARATORS = 2
"""So many records that are a special token and nothing else are no accident."""


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """Longest first, since one may begin another."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Spelt:
    """Finds these tokens in texts."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.find = any_of(tokens).search
        # Looking for one character is many times quicker than the pattern, which few texts then need.
        self._signs = {"|" if "|" in token else token[0] for token in tokens}
        self._starts = {token.encode()[:2] for token in tokens}

    def count_in(self, texts: Sequence[str]) -> None:
        numbers: set[int] = set()
        for sign in self._signs:
            numbers.update(compress(range(len(texts)), map(contains, texts, repeat(sign))))
        suspects = list(map(texts.__getitem__, numbers))
        if suspects and self._has_a_start(b"".join(map(str.encode, suspects))):
            count("unparsed/special_token", sum(map(bool, map(self.find, suspects))), _ADVICE)

    def _has_a_start(self, text: bytes) -> bool:
        """Source code is full of the signs, but seldom has a token's first two bytes."""
        halves = [np.frombuffer(text, "<u2", (len(text) - odd) // 2, odd) for odd in (0, 1)]
        pairs = ((half, two) for half in halves for two in self._starts)
        return any(len(two) < 2 or (half == int.from_bytes(two, "little")).any() for half, two in pairs)

    def refuse_if_usual(self, first: FirstRecords, text_of: Callable[[Any], str]) -> None:
        texts = first.answers(text_of)
        found = [(match, place) for text, place in texts if (match := self.find(text))]
        separators = sum(match[0] == match.string.strip() for match, _ in found)
        if 2 * len(found) > len(texts) or separators >= _SEPARATORS:
            match, (file, position) = found[0]
            problem = f"{len(found)} of the first {len(texts)} texts of source {first.source!r} spell a special token"
            raise OptionError(printable(f"{file.describe(position)}: {problem}, here {match[0]}. {_SAY_WHICH}"))
