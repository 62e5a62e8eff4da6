"""Estimating a source's tokens. Some of it is read, which is cheap, and a part of that goes through the real steps.

The sample is bounded, follows no seed, and is summed exactly, so every rank finds the same.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Sized
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import groupby
from math import fsum
from statistics import fmean, pvariance
from typing import Any, NamedTuple

import numpy as np
from torchdata.nodes import BaseNode, IterableWrapper

from tokenloom.graphs.builder.chains import Chains
from tokenloom.nodes.core.background import at_once
from tokenloom.nodes.core.causes import no_rows
from tokenloom.nodes.core.keys import key_of, uniform
from tokenloom.nodes.core.ledger import MOST_WHILE_READING, Ledger, NoteFaults
from tokenloom.nodes.io.sources.gauge import two_guesses_of_units
from tokenloom.nodes.io.sources.indices import Indices
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.sources.whole import node_of
from tokenloom.nodes.io.storage.ranges import pieces_of
from tokenloom.schemas.errors import DataError
from tokenloom.schemas.files import Place, Split
from tokenloom.schemas.items import Documents, Places, RawRecords
from tokenloom.schemas.options.common import MIB, Options
from tokenloom.schemas.state import SourceSize

SAMPLE_BYTES, _LEAST_SAMPLE_BYTES = 4 * MIB, MIB // 8
"""Of records that are tokenized: for a lone source, and for each of many."""
_READ_FOR_EACH_USED = 4
_BYTES_FOR_A_SPLIT, _BLOCK_BYTES = 64 << 10, 8 << 10
_SPLITS_AT_ONCE, _MOST_SPLITS = 16, 256
_ROWS_IN_A_BLOCK = 16
_BYTES_IN_A_TOKEN = 4
_LEAST_RECORD_BYTES = 64
"""A record takes up at least so much of a split's sample, so that very short ones cannot make it slow."""
Guesses = tuple[float, float]
"""Of one figure, from different parts of a sample. Their distance shows how much is chance."""


@dataclass
class _Piece:
    """What was read of a split or an index."""

    blocks: list[Any] = field(default_factory=list)
    """Those that are tokenized."""
    sizes: list[int] = field(default_factory=list)
    read: int = 0
    whole: Guesses = (0, 0)
    """The bytes of all its records."""
    tokens: list[int] = field(default_factory=list)
    """In each block."""
    cost: int = 0
    """How much of the sample its blocks take up."""
    faults: NoteFaults = field(default_factory=lambda: NoteFaults(MOST_WHILE_READING))
    """The bad records that the reader left out."""
    failure: DataError | None = None
    """Why it tells nothing of the source's size."""

    def add(self, block: RawRecords | Places, size: int, part_used: float) -> None:
        if sum(self.sizes) <= part_used * self.read:
            self.blocks.append(block)
            self.sizes.append(size)
            self.cost += _cost(block, size)
        self.read += size
        self.whole = self.read, self.read

    @property
    def is_exact(self) -> bool:
        return self.whole == (sum(self.sizes),) * 2

    @property
    def tokens_per_byte(self) -> float:
        return sum(self.tokens) / max(1, sum(self.sizes))

    @property
    def halves(self) -> Guesses:
        """The tokens for each byte. One block cannot tell of chance."""
        middle = len(self.sizes) // 2
        if self.is_exact or not middle:
            return self.tokens_per_byte, self.tokens_per_byte
        first, second = (
            sum(self.tokens[part]) / max(1, sum(self.sizes[part])) for part in (slice(middle), slice(middle, None))
        )
        return first, second


def _cost(block: RawRecords | Places, size: int) -> int:
    return max(size, _LEAST_RECORD_BYTES * len(block.origins))


@dataclass
class FaultsMet:
    """By a source's sample."""

    first: list[DataError] = field(default_factory=list)
    count: int = 0
    in_source: float = 0
    """An estimate of the bad records in all of it."""


class Sample(NamedTuple):
    size: SourceSize
    faults: FaultsMet
    failure: DataError | None = None
    """Why it gave no row, so that the size is a guess. Bad records and files are left to the run."""


def sample_of(chains: Chains, source: Source[Options], row_tokens: int) -> Sample:
    """A source that is no larger than its sample is counted exactly."""
    met = FaultsMet()
    try:
        return Sample(_sampled_size(chains, source, row_tokens, met), met)
    except DataError as error:
        guess = SourceSize(tokens=max(1, source.size / _BYTES_IN_A_TOKEN), exact=False, is_guessed=True)
        return Sample(guess, met, error.with_traceback(None))


def _sampled_size(chains: Chains, source: Source[Options], row_tokens: int, met: FaultsMet) -> SourceSize:
    """It raises the reason if the sample gives no row. Either way it fills in `met`."""
    sample_bytes = max(_LEAST_SAMPLE_BYTES, SAMPLE_BYTES // len(chains.sources))
    read: dict[int, _Piece] = {}
    try:
        with Ledger(in_steps := NoteFaults()) as ledger:
            if chains.fetches_late(source):
                rows, each = source.rows_used, chains.routes[source.name].record_tokens or 1
                return SourceSize(tokens=rows * each, rows=rows, exact=True)
            read = {0: _read_index(source, sample_bytes)} if source.indexed else _read_splits(source, sample_bytes)
            usable = {number: piece for number, piece in read.items() if not piece.failure}
            pieces = list(usable.values())
            rows, tokens = _make_rows(chains, source, pieces)
    finally:
        failures = [piece.failure for piece in read.values() if piece.failure]
        noted = [in_steps, *(piece.faults for piece in read.values())]
        met.first = sorted([*failures, *(error for one in noted for error in one.first)], key=_place_of)
        met.in_source = met.count = sum(one.count for one in noted)
    if not tokens:
        raise (
            failures[0] if failures and not pieces else no_rows(f"The sample of source {source.name!r}", ledger.counts)
        )
    # Rows may hold fewer tokens than their documents, or more.
    scale = tokens / sum(sum(piece.tokens) for piece in pieces)
    if source.indexed:
        size = SourceSize(tokens=tokens * pieces[0].whole[0] / sum(pieces[0].sizes), exact=pieces[0].is_exact)
    else:
        size = _size_of_splits(source, usable, scale)
    part_used = sum(sum(piece.sizes) for piece in pieces) / max(1, sum(piece.read for piece in pieces))
    among_used = in_steps.count + (met.count - in_steps.count) * part_used
    met.in_source = max(met.count, round(among_used * size.tokens / tokens))
    declared = chains.routes[source.name].declared.values()
    if not row_tokens or not (chains.mix_by == "tokens" or any(own.cuts_a_stream for own in declared)):
        size.rows = size.tokens * rows / tokens
    return size


def _place_of(error: DataError) -> tuple[str, int]:
    return error.file or "", error.position or 0


def tokens_by_split(source: Source[Any], size: SourceSize) -> list[float]:
    """One that was not in the sample is taken to be like those of its kind that were."""
    usual, kinds = size.tokens / max(1, source.size), size.per_byte
    return [
        size.splits.get(number, kinds.get(_kind(split), usual) * (split.stop - split.start))
        for number, split in enumerate(source.splits)
    ]


def _kind(split: Split) -> str:
    return f"{split.file.format} {split.file.compression or 'plain'}"


def _size_of_splits(source: Source[Options], pieces: dict[int, _Piece], scale: float) -> SourceSize:
    stored, size = source.split_sizes.tolist(), SourceSize(tokens=0, exact=len(pieces) == len(source.splits))

    def kind(number: int) -> str:
        return _kind(source.splits[number])

    for name, group in groupby(sorted(pieces, key=kind), kind):
        own = {number: pieces[number] for number in group}
        sizes = [stored[number] for number in own]
        growth = [(one.whole[0] / each, one.whole[1] / each) for one, each in zip(own.values(), sizes, strict=True)]
        raw = np.multiply(sizes, _steadied(list(map(fmean, growth)), growth, sizes)).tolist()
        found, halves = [one.tokens_per_byte for one in own.values()], [one.halves for one in own.values()]
        tokens = [scale * each * dense for each, dense in zip(raw, _steadied(found, halves, raw), strict=True)]
        size.splits |= {number: round(each, 3) for number, each in zip(own, tokens, strict=True)}
        size.per_byte[name] = fmean(np.divide(tokens, sizes))  # The larger ones were the likelier to be drawn.
    size.exact &= all(piece.is_exact for piece in pieces.values())
    size.expansion = fsum(fmean(piece.whole) for piece in pieces.values()) / sum(stored[number] for number in pieces)
    size.tokens = fsum(size.splits.values()) / sum(stored[number] for number in pieces) * source.size
    size.tokens = fsum(tokens_by_split(source, size))
    return size


def _steadied(values: Sequence[float], guesses: Sequence[Guesses], weights: Sequence[float]) -> list[float]:
    """Drawn toward their mean as far as they may differ by chance, which would make like files unequal."""
    chance = pvariance([first - second for first, second in guesses]) / 4
    if not chance or not (spread := pvariance(values)):
        return list(values)
    trust, mean = max(0, 1 - 2 * chance / spread), fmean(values, weights)
    return [mean + trust * (value - mean) for value in values]


def _read_splits(source: Source[Options], sample_bytes: int) -> dict[int, _Piece]:
    """The starts of some, by their numbers. The larger are the likelier."""
    drawn = uniform(key_of("sample"), np.arange(len(source.splits))) / source.split_sizes
    numbers = np.argsort(drawn, kind="stable")[:_MOST_SPLITS].tolist()
    enough = min(len(numbers), max(_SPLITS_AT_ONCE, sample_bytes // _BYTES_FOR_A_SPLIT))

    def read(number: int) -> _Piece:
        wanted = max(sample_bytes // enough, sample_bytes * int(source.split_sizes[number]) // source.size)
        return _read_split(source, source.splits[number], wanted)

    found: dict[int, _Piece] = {}
    for start in range(0, len(numbers), _SPLITS_AT_ONCE):
        own = numbers[start : start + _SPLITS_AT_ONCE]
        found.update(zip(own, (at_once if pieces_of(source.splits[own[0]].file) else map)(read, own), strict=True))
        used = sum(piece.cost for piece in found.values() if not piece.failure)
        if used > sample_bytes * (0.5 if len(found) >= enough and source.size > sample_bytes else 2):
            break
        if sum(piece.faults.count for piece in found.values()) >= _SPLITS_AT_ONCE * MOST_WHILE_READING:
            break
    return found


def _read_split(source: Source[Options], split: Split, wanted: int) -> _Piece:
    cost = records = 0
    most, file = wanted * _READ_FOR_EACH_USED, split.file
    piece, blocks, marks = _Piece(), Interleave(source.part(split), turn_bytes=_BLOCK_BYTES), []
    try:
        with Ledger(piece.faults):
            units = [each * (split.stop - split.start) / file.size for each in two_guesses_of_units(file, source, most)]
            part_used = wanted / min(most, max(split.stop - split.start, units[0]))
            for block in blocks:
                piece.add(block, size := sum(block.sizes), part_used)
                cost, records = cost + _cost(block, size), records + len(block.sizes)
                # The reader does not say how large the bad records were, so they are taken to be like the rest.
                marks.append((blocks.units_read * (1 + piece.faults.count / records), piece.read))
                is_enough = cost > most or piece.cost > 2 * wanted or 2 * piece.faults.count > MOST_WHILE_READING
                if is_enough and len(marks) > 2:
                    break
            else:
                return piece
    except DataError as error:
        piece.failure = error
        return piece
    # The first block is left out, since what came before it may have been held out.
    ends = marks[0], marks[len(marks) // 2], marks[-1]
    first, second = (
        piece.read + max(0, guess - marks[-1][0]) * (stop[1] - start[1]) / max(1, stop[0] - start[0])
        for guess, start, stop in zip(units, ends, ends[1:], strict=False)
    )
    piece.whole = first, second
    return piece


def _read_index(source: Source[Options], sample_bytes: int) -> _Piece:
    piece, rows, budget = _Piece(), 0, sample_bytes * _READ_FOR_EACH_USED
    part_used = sample_bytes / min(budget, max(1, int(source.index.sizes.sum())))
    for places in _in_random_order(source):
        # Each row counts for some bytes, so that very short ones cannot make this slow.
        piece.add(places, sum(max(256, _length(record)) for record in source.index.fetch(places.origins)), part_used)
        rows += len(places.origins)
        if piece.read > budget or sum(piece.sizes) > 2 * sample_bytes:
            break
    piece.whole = (piece.read * source.index.rows / max(1, rows),) * 2
    return piece


def _in_random_order(source: Source[Options]) -> Iterator[Places]:
    shuffled = copy(source)
    shuffled.options = replace(source.options, shuffle=True)
    for block in Indices(shuffled):
        for start in range(0, len(block.origins), _ROWS_IN_A_BLOCK):
            yield Places(block.origins[start : start + _ROWS_IN_A_BLOCK])


def _length(value: Any) -> int:
    """Something that grows as a record's tokens do."""
    if isinstance(value, dict):
        return sum(map(_length, value.values()))
    if isinstance(value, list) and value and isinstance(value[0], dict | str):
        return sum(map(_length, value))
    return int(getattr(value, "nbytes", 0)) or (len(value) if isinstance(value, Sized) else 0)


def _make_rows(chains: Chains, source: Source[Options], pieces: Sequence[_Piece]) -> tuple[int, int]:
    """Gives each piece its tokens, and returns the rows and the tokens in them."""
    blocks, steps = [block for piece in pieces for block in piece.blocks], chains.routes[source.name].steps
    if not blocks:
        return 0, 0
    # A packed row does not say how much of it each record gave.
    last = max((place + 1 for place, step in enumerate(steps) if step.gives is Documents), default=0)
    node = chains.through(source, node_of(blocks), steps[:last])
    found: dict[Place, int] = defaultdict(int)
    rows = tokens = 0
    for row in chains.joined(_noting(node, found) if last else node, steps[last:], source):
        rows, tokens = rows + 1, tokens + (row.tokens or 1)
        for origin in () if last else row.origins:
            found[origin] += row.tokens or 1
    for piece in pieces:
        piece.tokens = [sum(map(found.__getitem__, block.origins)) for block in piece.blocks]
    return rows, tokens


def _noting(node: BaseNode[Documents], found: dict[Place, int]) -> BaseNode[Documents]:
    blocks = list(node)
    for block in blocks:
        for origin, length in zip(block.origins, np.diff(block.offsets).tolist(), strict=True):
            found[origin] += length
    return IterableWrapper(blocks)
