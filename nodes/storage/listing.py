"""From paths, folders and patterns to the files that they hold."""

import os
from collections import defaultdict
from typing import Any

from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.storage.folders import Found
from tokenloom.nodes.storage.names import KNOWN, expand_braces
from tokenloom.nodes.storage.places import locate
from tokenloom.nodes.storage.store import Entry, Store
from tokenloom.nodes.storage.walk import WILDCARD, files_below, matches
from tokenloom.schemas.errors import OptionError, printable
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions


def find_files(data: Any, options: ReadOptions) -> list[DataFile]:
    """The data files of a path, folder, pattern or URL, or of a list of them: as listed, then in natural order."""
    urls = data if isinstance(data, list | tuple) else [data]
    if not urls or not all(isinstance(url, str | os.PathLike) and os.fspath(url) for url in urls):
        raise OptionError(f"data should be a path, folder, pattern or URL, or a list of them, not {data!r:.80}.")
    files = [file for url in urls for file in _files_at(os.fspath(url), options)]
    for file in files:
        if file.format == "bin" and options.token_dtype is None:
            raise OptionError(
                f'{file.url} has no .idx to tell the type of its ids. Pass token_dtype, such as "uint16".'
            )
    _warn_of_copies(files)
    return files


def _warn_of_copies(files: list[DataFile]) -> None:
    """Patterns may overlap, and `zstd -d` leaves the archive beside what it wrote."""
    alike = defaultdict(list)
    for file in files:
        alike[file.url.rpartition(".")[0] if file.compression else file.url].append(file.url)
    if copies := [urls for urls in alike.values() if urls[1:]]:
        example = printable(" and ".join(copies[0][:2]))
        log.warning("%d file(s) seem to be read twice, such as %s. Narrow the paths.", len(copies), example)


def _files_at(url: str, options: ReadOptions) -> list[DataFile]:
    store, path, meta = locate(url, options)
    names = expand_braces(path)
    if len(names) > 1 and store.entry(path):
        names = [path]
    entries = {file.path: file for name in names for entry in _named(store, name) for file in files_below(store, entry)}
    found = Found(store, entries, meta)
    files = found.data_files()
    others = ", ".join(printable(store.name(other)) for other in found.others[:5])
    if not files:
        if found.others == [path]:
            raise OptionError(f"The name of {store.url(path)} tells no format. {KNOWN}. Rename it, or link to it.")
        raise OptionError(f"{store.url(path)} holds no data files (found: {others or 'nothing'}). {KNOWN}.")
    if found.others:
        log.warning("Not read as data in %s: %d file(s), such as %s", store.url(path), len(found.others), others)
    # Any text is a valid record, so a list of checksums or URLs would pass for data without a fault.
    if 0 < len(texts := [file.url for file in files if file.format == "text"]) < len(files):
        log.warning(
            "%d text file(s) beside other formats are read as data, such as %s", len(texts), printable(texts[0])
        )
    return files


def _named(store: Store, path: str) -> list[Entry]:
    """What a path stands for: itself, else the matches of a pattern, else the Megatron files with that prefix."""
    # Some stores refuse to look up a name with a star.
    entry = None if "*" in path else store.entry(path)
    if not entry and WILDCARD.search(path):
        entries = list(matches(store, path))
    else:
        entries = list(filter(None, [entry or store.entry(f"{path}.idx")]))
    if not entries:
        raise OptionError(f"No file matches {store.url(path)!r}. Check the path.")
    return entries
