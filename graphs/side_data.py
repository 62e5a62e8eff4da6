"""Lining up a retrieval or distillation dataset with the main one, domain by domain."""

from collections import defaultdict
from dataclasses import replace
from itertools import accumulate, takewhile
from typing import NamedTuple

from tokenloom.graphs.domains import folders_of, roots_of
from tokenloom.graphs.fingerprint import digest_of_files
from tokenloom.graphs.sources import source_options
from tokenloom.nodes.context.join import Partner
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.storage.places import locate
from tokenloom.nodes.storage.reading import Reading
from tokenloom.schemas.errors import DataError, OptionError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.context import ContextOptions

_Folder = Source[ContextOptions]


class SideData(NamedTuple):
    partners: dict[tuple[str, str], Partner]
    digests: dict[str, str]
    """Of its files, by source."""


def side_data(options: ContextOptions, option: str, columns: tuple[str, ...]) -> SideData:
    """The dataset that `option` names, for all sources. It reads indexes, and no rows."""
    found = SideData({}, {})
    for name, (own, _) in source_options(options).items():
        files: list[DataFile] = []
        for main, side in _folder_pairs(name, own, option):
            main_folder, side_folder = _opened(main, own, ("token_ids",)), _opened(side, own, columns)
            for url, partner in _partners(main_folder, side_folder, option).items():
                if found.partners.setdefault((name, url), partner) is not partner:
                    raise OptionError(f"{url} is listed twice, so it has no one place in {option}. List it once.")
            files += side_folder.files
        found.digests[name] = digest_of_files(files)
    return found


def _folder_pairs(name: str, options: ContextOptions, option: str) -> list[tuple[str, str]]:
    side = getattr(options, option)
    if side is None:
        raise OptionError(f"Source {name!r} has no {option}. Give every source one.")
    roots, side_roots = (roots_of(data, options) for data in (options.data, side))
    if len(roots) != len(side_roots):
        raise OptionError(f"{option} has the roots {side_roots}, but data has {roots}. Give one for each.")
    return list(zip(folders_of(roots, options), folders_of(side_roots, options), strict=True))


def _opened(folder: str, options: ContextOptions, columns: tuple[str, ...]) -> _Folder:
    """Rows are numbered before the holdout, so that it cannot shift them."""
    source = Source("side", replace(options, data=folder, holdout=0, subset="train"), reading=Reading(fields=columns))
    remedy = "retrieval and distill are joined by row number to ready windows, which `tokenloom prepare` can write."
    if not source.has_index:
        raise OptionError(f"{folder} is not MDS, Arrow or Parquet. {remedy}")
    for file, table in source.index.tables.items():
        if missing := [column for column in columns if column not in table.columns and _rows(source, file)]:
            problem = f'no column "{missing[0]}" (found: {", ".join(table.columns)})'
            raise DataError(problem, remedy, kind="missing_field", field=missing[0]).at(file)
    return source


def _partners(main: _Folder, side: _Folder, option: str) -> dict[str, Partner]:
    partners, (main_root, domains), (side_root, side_domains) = {}, _by_domain(main), _by_domain(side)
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


def _by_domain(folder: _Folder) -> tuple[str, dict[str, list[DataFile]]]:
    """The path up to any pattern, and the files by the folders that the pattern matched.

    Without a pattern or `domains`, each subfolder is a domain. A saved DatasetDict's split is not.
    """
    options, domains = folder.options, defaultdict(list)
    store, path, _ = locate(options.data, options)
    given = path.split("/")
    levels = zip(given, *(file.path.split("/") for file in folder.files), strict=False)
    root = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    depth = len(given) - len(root) or int(options.domains is None)
    for file in folder.files:
        below = [name for name in file.path.split("/")[len(root) : -1] if name != options.dataset_split]
        domains["/".join(below[:depth])].append(file)
    return store.url("/".join(root)), domains


def _rows(folder: _Folder, file: DataFile) -> int:
    return sum(shard.rows for shard in folder.index.tables[file].shards)


def _starts(folder: _Folder, files: list[DataFile]) -> list[int]:
    return list(accumulate((_rows(folder, file) for file in files), initial=0))
