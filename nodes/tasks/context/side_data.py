"""Lining up a retrieval or distillation dataset with the main one, domain by domain."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields, replace
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from tokenloom.nodes.core.digests import digest_of_files
from tokenloom.nodes.io.sources.domains import folders_of, roots_of
from tokenloom.nodes.io.sources.index import Index
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.places import locate
from tokenloom.schemas.errors import DataError, OptionError
from tokenloom.schemas.files import DataFile, Place
from tokenloom.schemas.options.common import Options, ReadOptions
from tokenloom.schemas.options.context import DomainOptions

_Folder = Source[Options]
_BY_ROW_NUMBER = "retrieval and distill are joined by row number to ready windows, which `tokenloom prepare` can write."


class Partner(NamedTuple):
    """Where the rows of one main file are in a side dataset."""

    side: Index
    files: list[DataFile]
    """The side dataset's files for the same domain."""
    starts: list[int]
    """The number, within the domain, of each one's first row."""
    first: int
    """The number, within the domain, of the main file's first row."""

    def row_beside(self, position: int) -> Place:
        number = self.first + position
        slot = bisect_right(self.starts, number) - 1
        return self.files[slot], number - self.starts[slot]


class SideData:
    """The dataset that `option` names for each source, else `path`. Making it only lists the files."""

    def __init__(self, sources: Mapping[str, Source[Any]], option: str, path: Any) -> None:
        self._sources, self._option = sources, option
        self._folders = {
            name: [
                (_listed(main, source), _listed(side, source))
                for main, side in _folder_pairs(name, source.options, option, path)
            ]
            for name, source in sources.items()
        }
        self.digests = {
            name: digest_of_files([file for _, side in pairs for file in side.files])
            for name, pairs in self._folders.items()
        }

    def partners(self, columns: tuple[str, ...]) -> dict[tuple[str, str], Partner]:
        """By each main file's source and URL. It reads indexes, and no rows."""
        found, option = dict[tuple[str, str], Partner](), self._option
        for name, pairs in self._folders.items():
            by_subfolder = getattr(self._sources[name].options, "domains", None) is None
            for main, side in pairs:
                folders = _with_columns(main, ("token_ids",)), _with_columns(side, columns)
                for url, partner in _partners(*folders, option, by_subfolder).items():
                    if found.setdefault((name, url), partner) is not partner:
                        raise OptionError(f"{url} is listed twice, so it has no one place in {option}. List it once.")
        return found


def _folder_pairs(name: str, options: Options, option: str, path: Any) -> list[tuple[str, str]]:
    side = getattr(options, option, None) or path
    if side is None:
        raise OptionError(f"Source {name!r} has no {option}. Give every source one.")
    roots, side_roots = (roots_of(data, options) for data in (options.data, side))
    if len(roots) != len(side_roots):
        raise OptionError(f"{option} has the roots {side_roots}, but data has {roots}. Give one for each.")
    if not isinstance(options, DomainOptions):
        return list(zip(roots, side_roots, strict=True))
    return list(zip(folders_of(roots, options), folders_of(side_roots, options), strict=True))


def _listed(folder: str, beside: Source[Any]) -> _Folder:
    """Rows are numbered before the holdout, so that it cannot shift them."""
    reads = {field.name: getattr(beside.options, field.name) for field in fields(ReadOptions)}
    source = Source("side", Options([folder], batch_size=1, **reads), whole_folders=beside.whole_folders)
    if not source.has_index:
        raise OptionError(f"{folder} is not MDS, Arrow or Parquet. {_BY_ROW_NUMBER}")
    return source


def _with_columns(folder: _Folder, columns: tuple[str, ...]) -> _Folder:
    source = folder.read_as(replace(folder.reading, fields=columns))
    for file, table in source.index.tables.items():
        if missing := [column for column in columns if column not in table.columns and _rows(source, file)]:
            problem = f'no column "{missing[0]}" (found: {", ".join(table.columns)})'
            raise DataError(problem, _BY_ROW_NUMBER, kind="missing_field", field=missing[0]).at(file)
    return source


def _partners(main: _Folder, side: _Folder, option: str, by_subfolder: bool) -> dict[str, Partner]:
    partners, (main_root, domains), (side_root, side_domains) = (
        {},
        _by_domain(main, by_subfolder),
        _by_domain(side, by_subfolder),
    )
    for domain, files in domains.items():
        side_files = side_domains.get(domain, [])
        firsts, starts = _starts(main, files), _starts(side, side_files)
        if firsts[-1] != starts[-1]:
            here, there = (f"{root}/{domain}".rstrip("/") for root in (main_root, side_root))
            problem = f"{option} has {starts[-1]:,} rows in {there}, but the data has {firsts[-1]:,} in {here}"
            raise DataError(problem, "It needs one for each, in the same folders and order.", kind="side_length")
        for file, first in zip(files, firsts, strict=False):
            partners[file.url] = Partner(side.index, side_files, starts, first)
    return partners


def _by_domain(folder: _Folder, by_subfolder: bool) -> tuple[str, dict[str, list[DataFile]]]:
    """The path up to any pattern, and the files by the folders that the pattern matched.

    Without a pattern or `domains`, each subfolder is a domain. A saved DatasetDict's split is not.
    """
    options, domains = folder.options, defaultdict(list)
    store, path = locate(options.data[0], options)
    given = path.split("/")
    levels = zip(given, *(file.path.split("/") for file in folder.files), strict=False)
    root = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    depth = len(given) - len(root) or int(by_subfolder)
    for file in folder.files:
        below = [name for name in file.path.split("/")[len(root) : -1] if name != options.dataset_split]
        domains["/".join(below[:depth])].append(file)
    return store.url("/".join(root)), domains


def _rows(folder: _Folder, file: DataFile) -> int:
    return sum(shard.rows for shard in folder.index.tables[file].shards)


def _starts(folder: _Folder, files: list[DataFile]) -> list[int]:
    return list(accumulate((_rows(folder, file) for file in files), initial=0))
