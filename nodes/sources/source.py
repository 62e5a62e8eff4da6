"""A named set of files, with the options by which it is read."""

import posixpath
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.formats import FORMATS
from tokenloom.nodes.sources.index import Index
from tokenloom.nodes.storage.listing import find_files
from tokenloom.nodes.storage.reading import BLOCK_BYTES, Reading
from tokenloom.schemas.files import Split
from tokenloom.schemas.options.common import MIB, Options

OPEN_SPLITS = 32
"""How many splits of a source are read in turn, over all lanes."""

OptionsT = TypeVar("OptionsT", bound=Options, covariant=True)


class Source(Generic[OptionsT]):
    """Making one lists its files and reads none."""

    def __init__(
        self, name: str, options: OptionsT, weight: float | None = None, reading: Reading | None = None
    ) -> None:
        self.name, self.options, self.weight = name, options, weight
        # Small turns let a small window hold records of many splits.
        turn = (
            min(BLOCK_BYTES, max(64, options.shuffle_window // (8 * OPEN_SPLITS))) if options.shuffle else BLOCK_BYTES
        )
        self.reading = replace(reading or Reading(), options=options, block_bytes=turn)
        self.files = find_files(options.data, options)
        folder = posixpath.commonpath([posixpath.dirname(file.path).lstrip("/") for file in self.files])
        for file in self.files:
            file.source = name
            file.name = "/".join([part for part in file.path.split("/") if part][len(folder and folder.split("/")) :])
        self.size = sum(file.size for file in self.files)
        self.holdout_ends: dict[str, float] = {}

    @property
    def indexed(self) -> bool:
        """Whether it is read through its index, and not streamed."""
        return all(FORMATS[file.format].indexed for file in self.files)

    @property
    def has_index(self) -> bool:
        return all(FORMATS[file.format].has_table for file in self.files)

    @cached_property
    def index(self) -> Index:
        return Index(self.files, self.reading, self.options.holdout, self.options.subset)

    @cached_property
    def splits(self) -> list[Split]:
        options = self.options
        # Small enough that a window draws on many, and few enough to plan quickly.
        size = min(max(options.shuffle_window // OPEN_SPLITS, 1024), 8 * MIB)
        size = max(size, self.size // max(1024, 16 * options.lane_count))
        divide = (options.shuffle or options.lane_count > 1) and options.subset == "train"
        splits = []
        for file in self.files:
            whole = not divide or file.size <= size
            splits += [Split(file, 0, file.size)] if whole else FORMATS[file.format].cut(file, size, self.reading)
        return [split for split in splits if split.stop > split.start]

    @cached_property
    def split_sizes(self) -> NDArray[np.int64]:
        return np.array([split.stop - split.start for split in self.splits], np.int64)

    def part(self, split: Split) -> Self:
        """This source with one split as all that it streams."""
        part = copy(self)
        part.splits, part.split_sizes = [split], np.array([split.stop - split.start], np.int64)
        return part

    def shuffle_key(self, purpose: str) -> int | None:
        """The key for a node that shuffles this source's rows, or None without `shuffle`."""
        return key_of(self.options.seed, purpose, self.name) if self.options.shuffle else None
