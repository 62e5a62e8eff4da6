"""Cutting a rendered chat at its placeholders, and joining its pieces' ids around their runs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tokenloom.nodes.steps.chat.span_tokenizer import Example, Rendered
from tokenloom.nodes.steps.tokens.spelt import any_of
from tokenloom.schemas.options.modality import Modality


class Run(NamedTuple):
    """The positions that one item takes."""

    modality: Modality
    start: int
    stop: int


class Placeholders:
    def __init__(self, modalities: Sequence[Modality]) -> None:
        self._by_token = {modality.token: modality for modality in modalities}
        self._pattern = any_of(self._by_token)

    def cut(self, chat: Rendered) -> tuple[list[Rendered], list[Modality]]:
        """The texts before, between and after the placeholders, and each placeholder's modality."""
        found = list(self._pattern.finditer(chat.text))
        edges = [0, *(edge for match in found for edge in match.span()), len(chat.text)]
        pieces = [_piece(chat, start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        return pieces, [self._by_token[match[0]] for match in found]

    def join(self, pieces: Iterator[Example], between: Sequence[tuple[Modality, int]]) -> tuple[Example, list[Run]]:
        """Takes one chat's pieces from the iterator. `between` has each run's modality and width."""
        parts, runs, at = [next(pieces)], [], 0
        for modality, width in between:
            start = at + len(parts[-1].ids)
            at = start + width
            runs.append(Run(modality, start, at))
            parts += [Example(np.full(width, modality.token_id, np.int32), np.zeros(width, np.bool_)), next(pieces)]
        ids, loss = zip(*parts, strict=True)
        return Example(np.concatenate(ids), np.concatenate(loss)), runs


def _piece(chat: Rendered, start: int, stop: int) -> Rendered:
    low, high = bisect_right(chat.spans, start, key=itemgetter(1)), bisect_left(chat.spans, stop, key=itemgetter(0))
    spans = [(max(first, start) - start, min(last, stop) - start) for first, last in chat.spans[low:high]]
    return Rendered(chat.text[start:stop], spans)
