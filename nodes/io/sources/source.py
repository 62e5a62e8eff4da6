"""A named set of files, with the options by which it is read."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.core.keys import key_of
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.sources.domains import folders_of
from tokenloom.nodes.io.sources.in_memory import select_in_memory
from tokenloom.nodes.io.sources.index import Index
from tokenloom.nodes.io.sources.split_field import SplitField
from tokenloom.nodes.io.storage.listing import select_files
from tokenloom.nodes.io.storage.selection import Selection, common_folder, name_below
from tokenloom.schemas.files import DataFile, Split
from tokenloom.schemas.geometry import GEOMETRY, Geometry
from tokenloom.schemas.memory import InMemory
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.options.context import DomainOptions
from tokenloom.schemas.reading import Reading

OptionsT = TypeVar("OptionsT", bound=Options, covariant=True)
_OPTION_OF = {"text": "text_unit", "bin": "token_dtype", "npy": "token_dtype"}


class Source(Generic[OptionsT]):
    """Making one lists its files and reads none that holds data. `whole_folders` also lists a folder's other splits."""

    def __init__(
        self,
        name: str,
        options: OptionsT,
        weight: float | None = None,
        reading: Reading | None = None,
        geometry: Geometry = GEOMETRY,
        whole_folders: bool = False,
        selection: Selection | None = None,
    ) -> None:
        self.name, self.options, self.weight = name, options, weight
        self.geometry, self.lanes, self.whole_folders = geometry, options.lane_count(geometry), whole_folders
        turn = _turn_bytes(options, geometry)
        self.reading = replace(reading or Reading(), options=options, geometry=geometry, block_bytes=turn)
        selection = selection or _selection(name, options, whole_folders)
        root = common_folder(selection.files) if selection.root is None else selection.root
        self.selection = replace(selection, found=[], named=set(), root=root)
        """By which a worker makes the same source without listing it again."""
        self.files, self.pieces = selection.files, selection.pieces
        self.file_groups = selection.groups
        """All the files that were found, by split, and whether they are read."""
        formats = {file.format for file in self.files}
        self.used_options = selection.used_options | {_OPTION_OF[one] for one in formats & _OPTION_OF.keys()}
        """Which of the options for some kinds of data its files have a use for."""
        for file in self.files:
            file.source, file.name = name, name_below(root, file.path)
        self.size = sum(file.size for file in self.files)
        self.left_out = any(file.left_out for file in self.files)
        self.split_field = SplitField(self.files, options, self.reading)
        self.holdout_ends: dict[str, float] = {}
        self._whole: Self | None = None

    def lots(self) -> list[Self]:
        """The files that the run began with, and those that joined at each later time, as sources of this name."""
        if not (added := self.selection.added):
            return [self]
        edges = np.cumsum([0, len(self.files) - sum(added), *added]).tolist()
        return [self._with_only(self.files[start:stop]) for start, stop in pairwise(edges)]

    def _with_only(self, files: list[DataFile]) -> Self:
        lot = self.read_as(self.reading)
        for name in "splits", "split_sizes":
            vars(lot).pop(name, None)
        lot.files, lot.size, lot._whole = files, sum(file.size for file in files), self
        lot.selection = replace(self.selection, files=files, added=())
        return lot

    @property
    def rows_used(self) -> int:
        """Those of its index that are of the wanted split."""
        return self.split_field.rows_kept(self.index)

    @property
    def indexed(self) -> bool:
        """Whether it is read through its index, and not streamed."""
        return all(FORMATS[file.format].indexed for file in self.files)

    @property
    def has_index(self) -> bool:
        return all(FORMATS[file.format].has_table for file in self.files)

    @cached_property
    def index(self) -> Index:
        if self._whole:
            return self._whole.index.of(self.files)
        return Index(self.files, self.reading, self.options.holdout, self.options.subset)

    @cached_property
    def splits(self) -> list[Split]:
        if self.selection.added:
            return [split for lot in self.lots() for split in lot.splits]
        options, geometry = self.options, self.geometry
        size = max(options.shuffle_window // geometry.open_splits, geometry.least_split_bytes)
        size = min(size, geometry.most_split_bytes)
        size = max(size, self.size // max(geometry.most_splits, geometry.splits_per_lane * self.lanes))
        divide = (options.shuffle or self.lanes > 1) and options.subset == "train"
        splits = []
        for file in self.files:
            whole = not divide or file.size <= size
            # A fraction is held out by position, whose unit must then not depend on whether the file is divided.
            if whole and not options.holdout % 1:
                splits.append(Split(file, 0, file.size))
            else:
                splits += FORMATS[file.format].cut(file, max(1, file.size) if whole else size, self.reading)
        return [split for split in splits if split.stop > split.start]

    @cached_property
    def split_sizes(self) -> NDArray[np.int64]:
        """By which the lanes divide them: their stored bytes, unless the source is `weighed`."""
        return np.array([split.stop - split.start for split in self.splits], np.int64)

    def read_as(self, reading: Reading) -> Self:
        """The same files, with other fields or another span."""
        other = copy(self)
        vars(other).pop("index", None)
        other.reading, other.holdout_ends, other._whole = reading, {}, None
        return other

    def weighed(self, tokens: Sequence[float]) -> Self:
        """This source with so many tokens in each split."""
        weighed = copy(self)
        weighed.split_sizes = np.maximum(1, np.round(tokens)).astype(np.int64)
        return weighed

    def part(self, split: Split) -> Self:
        """This source with one split as all that it streams."""
        part = copy(self)
        part.splits, part.split_sizes = [split], np.array([split.stop - split.start], np.int64)
        return part

    def shuffle_key(self, purpose: str) -> int | None:
        """The key for a node that shuffles this source's rows, or None without `shuffle`."""
        return key_of(self.options.seed, purpose, self.name) if self.options.shuffle else None


def _selection(name: str, options: Options, whole_folders: bool) -> Selection:
    data = options.data
    if isinstance(data, InMemory):
        return select_in_memory(data, name, options)
    roots = folders_of(data, options) if isinstance(options, DomainOptions) else data
    return select_files(roots, options, whole_folders)


def _turn_bytes(options: Options, geometry: Geometry) -> int:
    """Small turns let a small window hold records of many splits."""
    turn = max(geometry.least_turn_bytes, options.shuffle_window // (geometry.turns_per_split * geometry.open_splits))
    return min(geometry.block_bytes, turn) if options.shuffle else geometry.block_bytes
