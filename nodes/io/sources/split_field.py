"""Choosing among records whose field "split" says which split they are of."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import chain, compress, islice
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count, uncounted
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.formats.base import Table
from tokenloom.nodes.io.formats.json_layout import chosen_as
from tokenloom.nodes.io.records.columns import renamed
from tokenloom.nodes.io.sources.index import Index
from tokenloom.nodes.io.sources.spread import spread_over
from tokenloom.nodes.io.storage.split_names import (
    ALL,
    SPLIT_FIELDS,
    TRAIN,
    WORDS_OF,
    is_held_out,
    is_of,
    is_training,
    listed,
)
from tokenloom.schemas.errors import FileError, OptionError, printable
from tokenloom.schemas.files import DataFile, Place
from tokenloom.schemas.items import Packed, Places, Records
from tokenloom.schemas.options.common import MIB, Options
from tokenloom.schemas.reading import Reading

_LACKS_IT = frozenset(SPLIT_FIELDS).isdisjoint
_FIRST_RECORDS = 10_000
_MOST_RECORDS, _MOST_BYTES = 500_000, 256 * MIB
_ROWS_AT_ONCE = 1 << 16


def _split_of(record: Any) -> str | None:
    """None unless the field holds a word."""
    for name in SPLIT_FIELDS if isinstance(record, dict) else ():
        value = record.get(name)
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if isinstance(value, str) and value.strip():
            return value.strip()
    return None


class SplitField:
    """Which of a source's records `dataset_split` keeps. What it learns of the data is the same on every rank."""

    def __init__(self, files: Sequence[DataFile], options: Options, reading: Reading) -> None:
        self._files, self._options, self._wanted = files, options, options.dataset_split
        self.reading = reading
        """How the graph reads the files, by which a .json is divided into records."""
        ignored = getattr(options, "ignore_fields", None) or ()
        self.applies = self._wanted != ALL and _LACKS_IT(ignored)
        self._has_some = False
        self._unwanted: set[tuple[str | None, DataFile]] = set()
        self._whole: dict[DataFile, bool] = {}
        self._tables: dict[DataFile, Table] = {}
        self._rows_kept: dict[Index, int] = {}

    def is_chosen(self, file: DataFile) -> bool:
        """Whether the file is of the wanted split by a name or a card, so that its records need not say so."""
        return chosen_as(file) is not None or any(is_of(name, self._wanted) for name in _names_of(file))

    def kept(self, records: Sequence[Any], origins: Sequence[Place]) -> list[bool] | None:
        """None for all."""
        if not self.applies:
            return None
        with suppress(TypeError):  # A record that is no object.
            lack_it = isinstance(records, Packed) or all(map(_LACKS_IT, records))
            if lack_it and (is_training(self._wanted) or self._all_are_chosen):
                self._has_some |= bool(records)
                return None
        pairs = list(zip(map(_split_of, records), (file for file, _ in origins), strict=True))
        verdicts = {pair: self._is_wanted(*pair) or self._is_read_whole(pair[1]) for pair in set(pairs)}
        self._has_some |= any(verdicts.values())
        if all(verdicts.values()) or self._filter_chooses:
            return None
        self.refuse_if_none_is_left()
        return list(map(verdicts.__getitem__, pairs))

    def is_in(self, files: Sequence[DataFile]) -> bool:
        """Whether their records tell of splits, by the field or by a key that they lie under."""
        sample = islice(self._sample(files), _FIRST_RECORDS)
        with uncounted(silent=True):
            return any(chosen_as(file) or (self.applies and _split_of(record)) for record, file in sample)

    @property
    def leaves_out_validation(self) -> bool:
        """Whether a record that says it is of a held-out split is never kept."""
        by_name = any(is_held_out(name) for file in self._files for name in _names_of(file))
        return self.applies and is_training(self._wanted) and not by_name and not self._filter_chooses

    def has_any(self) -> bool:
        """Whether a sample has a record of the wanted split."""
        with uncounted(silent=True):
            for record, file in () if self._has_some else self._sample(self._files):
                if (pair := (_split_of(record), file)) not in self._unwanted:
                    if self._is_wanted(*pair) or self._is_read_whole(file):
                        self._has_some = True
                        break
                    self._unwanted.add(pair)
        return self._has_some

    def refuse_if_none_is_left(self) -> None:
        if self.has_any():
            return
        file, choices = self._files[0], listed(sorted({split for split, _ in self._unwanted if split}))
        by_name = "Name the files themselves and pass" if chosen_as(file) else "Pass"
        raise OptionError(
            f"No record of the split {self._wanted!r} was found in source {file.source!r} ({printable(file.url)}"
            f'{" and others" if self._files[1:] else ""}): their field "split" has {choices}. {by_name} one of those '
            f'as dataset_split, or "{ALL}" to read every record, or to choose by a filter.'
        )

    def kept_rows(self, places: Sequence[Place]) -> list[bool] | None:
        """As `kept`, for rows of tables, of which it reads the one column."""
        places, slots = list(places), defaultdict(list)
        for slot, (file, _) in enumerate(places):
            slots[file].append(slot)
        records: list[Any] = [{}] * len(places)
        for file, own in slots.items():
            if file not in self._tables:
                reading = replace(self.reading, fields=SPLIT_FIELDS, optional=())
                self._tables[file] = FORMATS[file.format].table(file, reading)
            if not _LACKS_IT(self._tables[file].columns):
                for slot, record in zip(own, self._tables[file].fetch([places[slot][1] for slot in own]), strict=True):
                    records[slot] = record
        return self.kept(records, places)

    def is_column_of(self, index: Index) -> bool:
        return self.applies and not all(_LACKS_IT(table.columns) for table in index.tables.values())

    def rows_kept(self, index: Index) -> int:
        """The first call reads the column, if there is one."""
        if not self.is_column_of(index):
            return index.rows_used
        if index not in self._rows_kept:
            shards = zip(index.files, index.firsts.tolist(), (index.firsts + index.counts).tolist(), strict=True)
            places = ((file, row) for file, first, stop in shards if not file.left_out for row in range(first, stop))
            blocks = iter(lambda: list(islice(places, _ROWS_AT_ONCE)), [])
            dropped = sum((self.kept_rows(block) or []).count(False) for block in blocks)
            self._rows_kept[index] = index.rows_used - dropped
        return self._rows_kept[index]

    def _is_wanted(self, split: str | None, file: DataFile) -> bool:
        if split is not None and is_of(split, self._wanted):
            return True
        if split is None or not (is_held_out(split) or is_training(split)):
            return is_training(self._wanted) or self.is_chosen(file)
        # A card's split may be called "web".
        return self.is_chosen(file) and is_training(split) and not is_held_out(self._wanted)

    def _is_read_whole(self, file: DataFile) -> bool:
        """A file that was asked for as test.jsonl is meant, unless its records name the wanted split or a third."""
        if file not in self._whole:
            names = list(filter(is_held_out, _names_of(file))) if self._wanted == TRAIN else []
            is_meant = bool(names) or (is_held_out(self._wanted) and self.is_chosen(file))
            with uncounted(silent=True):
                sample = islice(self._sample([file]), _FIRST_RECORDS if is_meant else 0)
                splits = {split for record, _ in sample if (split := _split_of(record))}
            others = [
                one for one in splits if names and is_held_out(one) and not any(is_of(one, name) for name in names)
            ]
            self._whole[file] = is_meant and not others and not any(is_of(split, self._wanted) for split in splits)
        return self._whole[file]

    @cached_property
    def _all_are_chosen(self) -> bool:
        return all(map(self.is_chosen, self._files))

    @cached_property
    def _filter_chooses(self) -> bool:
        """Whether the user's filter tells the splits apart, in place of a `dataset_split`."""
        keeps = self._options.filter
        if keeps is None or self._wanted != TRAIN:
            return False
        with uncounted(silent=True):
            sample = islice(self._sample(self._files), _FIRST_RECORDS)
            records: list[Any] = []
            with suppress(FileError):  # It is raised when the run reads that file.
                records.extend(record for record, _ in sample if _split_of(record))
            found = sorted({_split_of(record) or "" for record in records})
            words = [word for word in found if is_held_out(word) or is_training(word)][:16]
            words += chain(*WORDS_OF.values())
            for record in records[:: len(records) // 64 + 1]:
                names = record.keys() & SPLIT_FIELDS
                with suppress(Exception):  # The run meets its fault, and says where.
                    kept = {word for word in [*words, "?"] if keeps(deepcopy(record) | dict.fromkeys(names, word))}
                    # One that only leaves some split out has not asked for the test set.
                    if kept and not kept >= {TRAIN, "?"}:
                        return True
        return False

    def _sample(self, files: Sequence[DataFile]) -> Iterator[tuple[Any, DataFile]]:
        records = size = 0
        columns = self._options.columns
        for block, block_size in spread_over([file for file in files if not file.left_out], self.reading):
            for record, (file, _) in zip(block.values, block.origins, strict=True):
                yield renamed(record, columns) if columns else record, file
            records, size = records + len(block.values), size + block_size
            if records >= _MOST_RECORDS or size >= _MOST_BYTES:
                return


def _names_of(file: DataFile) -> list[str]:
    """That of the split that it was chosen as. Or its own, its source's and, if just a split's word, its folder's."""
    if (split := chosen_as(file)) is not None:
        return [split]
    *_, folder, name = f"/{file.folder or file.path}".split("/")
    return [name.partition(".")[0], file.source, *(word for word in chain(*WORDS_OF.values()) if word == folder)]


class ChooseSplit(Map[Any, Any]):
    """Drops the records of other splits. It follows the shuffle, and takes places where rows are fetched late."""

    takes = (Records, Places)
    costly = False

    def __init__(self, source: BaseNode[Any], field: SplitField) -> None:
        super().__init__(source)
        self._field = field

    def apply(self, item: Records | Places) -> Records | Places:
        field, origins = self._field, item.origins
        kept = field.kept(item.values, origins) if isinstance(item, Records) else field.kept_rows(origins)
        if kept is None:
            return item
        count("dropped/other_split", kept.count(False))
        chosen = list(compress(range(len(kept)), kept))
        if isinstance(item, Places):
            return item.take(chosen)
        return Records(list(compress(item.values, kept)), origins.take(chosen), item.epoch)
