"""Where the records of a block or a row came from."""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from tokenloom.schemas.files import DataFile, Place

Integers = Sequence[int] | NDArray[np.integer[Any]]


class Origins(Sequence[Place]):
    """Record i is at `positions[i]` of `files[numbers[i]]`. It reads as a list of such pairs, and never changes.

    The table `files` names no file twice. It is shared, and may hold many that no record here is from, so nothing that
    is done for a block or a row may go through all of it.
    """

    __slots__ = ("_numbers", "_positions", "_span", "files")

    def __init__(self, files: tuple[DataFile, ...], numbers: Integers, positions: Integers) -> None:
        """It keeps the arrays, which the caller must not change."""
        if len(numbers) != len(positions):
            raise ValueError(f"Origins got {len(numbers)} file numbers for {len(positions)} positions.")
        self.files = files
        self._numbers: NDArray[np.int32] = _read_only(numbers, np.int32)
        self._positions: NDArray[np.int64] = _read_only(positions, np.int64)
        self._span = range(len(positions))

    @staticmethod
    def of(file: DataFile, positions: Integers) -> "Origins":
        """Records of one file."""
        if isinstance(positions, range):
            positions = np.arange(positions.start, positions.stop, positions.step)
        return Origins((file,), np.zeros(len(positions), np.int32), positions)

    @staticmethod
    def from_pairs(pairs: Sequence[Place]) -> "Origins":
        """An Origins is returned as it is."""
        if type(pairs) is Origins:
            return pairs
        files, positions = list(map(itemgetter(0), pairs)), list(map(itemgetter(1), pairs))
        if files and files.count(files[0]) == len(files):
            return Origins.of(files[0], positions)
        table: dict[DataFile, int] = {}
        numbers = [table.setdefault(file, len(table)) for file in files]
        return Origins(tuple(table), numbers, positions)

    @staticmethod
    def join(parts: Iterable["Origins"]) -> "Origins":
        """A table that all share is kept. Otherwise the new one holds only the files in use."""
        parts = [part for part in parts if part._span]
        if len(parts) <= 1:
            return parts[0] if parts else Origins((), [], [])
        files = parts[0].files
        table: dict[DataFile, int] = {}
        if all(part.files is files for part in parts):
            numbers = [part.numbers for part in parts]
        elif all(len(part.files) == 1 for part in parts):
            own = np.array([table.setdefault(part.files[0], len(table)) for part in parts], np.int32)
            numbers, files = [np.repeat(own, list(map(len, parts)))], tuple(table)
        else:
            numbers = [
                np.array([table.setdefault(file, len(table)) for file in part.files], np.int32)[part.numbers]
                for part in map(Origins.compact, parts)
            ]
            files = tuple(table)
        # np.concatenate would let go of the GIL for every part.
        positions = np.frombuffer(b"".join([part.positions.tobytes() for part in parts]), np.int64)
        return Origins(files, np.frombuffer(b"".join([one.tobytes() for one in numbers]), np.int32), positions)

    @property
    def numbers(self) -> NDArray[np.int32]:
        return self._numbers[self._span.start : self._span.stop]

    @property
    def positions(self) -> NDArray[np.int64]:
        return self._positions[self._span.start : self._span.stop]

    @property
    def sources(self) -> list[str]:
        """Their names, sorted."""
        return sorted({self.files[number].source for number in set(self.numbers.tolist())})

    def take(self, indices: Integers) -> "Origins":
        chosen = np.asarray(indices) if len(indices) else np.empty(0, np.intp)
        return Origins(self.files, self.numbers[chosen], self.positions[chosen])

    def compact(self) -> "Origins":
        """The same records, with a table of only their files."""
        if len(self.files) == 1 and self._span:
            return self
        used, numbers = np.unique(self.numbers, return_inverse=True)
        return Origins(tuple(map(self.files.__getitem__, used.tolist())), numbers, self.positions)

    def singly(self) -> Iterator["Origins"]:
        """Each record's own, for its row."""
        start, stop = self._span.start, self._span.stop
        return map(self._view, map(range, self._span, range(start + 1, stop + 1)))

    def _view(self, span: range) -> "Origins":
        """One is made for every row, so it shares the arrays whole: slicing them would double its cost."""
        view = object.__new__(Origins)
        view.files = self.files
        view._numbers = self._numbers
        view._positions = self._positions
        view._span = span
        return view

    def __len__(self) -> int:
        return len(self._span)

    @overload
    def __getitem__(self, key: int) -> Place: ...
    @overload
    def __getitem__(self, key: slice) -> "Origins": ...
    def __getitem__(self, key: int | slice) -> "Place | Origins":
        at = self._span[key]
        if isinstance(at, int):
            return self.files[self._numbers.item(at)], self._positions.item(at)
        return self._view(at) if at.step == 1 else self.take(range(len(self))[key])  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Place]:
        return zip(map(self.files.__getitem__, self.numbers.tolist()), self.positions.tolist(), strict=True)

    def __eq__(self, other: object) -> bool:
        return list(self) == list(other) if isinstance(other, Origins | list) else NotImplemented

    def __add__(self, other: Sequence[Place]) -> "Origins":
        return Origins.join([self, Origins.from_pairs(other)])

    def __radd__(self, other: list[Place]) -> list[Place]:
        """`pairs += origins` comes here too, and must leave a list."""
        return other + list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle takes none of the block's other records and files."""
        own = self.compact()
        return Origins, (own.files, own.numbers, own.positions)

    def __repr__(self) -> str:
        return f"Origins({list(self)})"


def _read_only(values: Integers, dtype: type) -> NDArray[Any]:
    array: NDArray[Any] = np.asarray(values, dtype)
    array.setflags(write=False)
    return array
