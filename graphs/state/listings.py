"""A source's files as a state lists them, and which of today's files those are."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tokenloom.nodes.core.digests import digest_of_listing
from tokenloom.nodes.io.storage.selection import Folder, common_folder, name_below, parts_of
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.state import SourcePrint

FEW_FILES = 16
_MOST_NAMED, _MOST_FOLDERS_WEIGHED = 8, 64


class Match(NamedTuple):
    root: Folder = ()
    """The folder from which the state names the files."""
    old: Sequence[DataFile] = ()
    """In the state's order."""
    added: Sequence[DataFile] = ()
    fault: str | None = None
    """Why the state's files are not all there as they were."""


def listing_of(files: Sequence[DataFile]) -> dict[str, int] | str:
    if len(files) <= FEW_FILES:
        return {file.name: file.size for file in files}
    columns = [file.name for file in files], [file.size for file in files]
    return b64encode(zlib.compress(json.dumps(columns, separators=(",", ":")).encode())).decode()


def sizes_in(listing: dict[str, int] | str) -> dict[str, int]:
    if isinstance(listing, dict):
        return listing
    return dict(zip(*json.loads(zlib.decompress(b64decode(listing))), strict=True))


def matched(saved: SourcePrint, files: Sequence[DataFile]) -> Match:
    if saved.listing is None:
        return _by_digest(saved, files)
    sizes = sizes_in(saved.listing)
    by_path = {parts_of(file.path): file for file in files}

    def file_in(root: Folder, name: str) -> DataFile | None:
        parts = name.split("/")
        return by_path.get((*root[: len(root) - (up := parts.count(".."))], *parts[up:]))

    def has(root: Folder, name: str) -> bool:
        return (file := file_in(root, name)) is not None and file.size == sizes[name]

    roots = list(dict.fromkeys(_possible_roots(next(iter(sizes)), files)))
    fitting = [root for root in roots if all(has(root, name) for name in sizes)]
    if fitting[1:]:
        one, other = (f".../{'/'.join(root[-3:])}" for root in fitting[:2])
        return Match(fault=f"{one} and {other} both have the state's files by name and size. Rename the added ones")
    root = (fitting or [max(roots[:_MOST_FOLDERS_WEIGHED], key=lambda one: sum(has(one, name) for name in sizes))])[0]
    found = {name: file_in(root, name) for name in sizes}
    old = [file for file in found.values() if file]
    known = set(old)
    added = [file for file in files if file not in known]
    faults = [
        f"{name} had {sizes[name]:,} bytes and has {file.size:,}" if file else f"{name} is gone"
        for name, file in found.items()
        if not has(root, name)
    ]
    return Match(root, old, added, _some(faults + _as_new(root, added)) if faults else None)


def news_of(match: Match) -> str:
    return _some(_as_new(match.root, match.added))


def _as_new(root: Folder, files: Sequence[DataFile]) -> list[str]:
    return [f"{name_below(root, file.path)} is new" for file in files]


def _some(changes: list[str]) -> str:
    more = len(changes) - _MOST_NAMED
    return ", ".join(changes[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _possible_roots(first_name: str, files: Sequence[DataFile]) -> Iterator[Folder]:
    """Files in other folders may have moved the common one, up or down."""
    common, name = common_folder(files), tuple(first_name.split("/"))
    yield from (common[:depth] for depth in range(len(common), -1, -1))
    for parts in (parts_of(file.path) for file in files):
        if parts[-len(name) :] == name:
            yield parts[: -len(name)]
    yield from (parts_of(file.path)[:-1] for file in files)


def _by_digest(saved: SourcePrint, files: Sequence[DataFile]) -> Match:
    """Without a listing, the old files are found if they are the first or the oldest."""
    orders = [files]
    with suppress(ValueError):  # An ETag tells no time.
        orders.append(sorted(files, key=lambda file: float(file.stamp or "")))
    for first in (set(order[: saved.files]) for order in orders):
        old = [file for file in files if file in first]
        root = common_folder(old)
        if digest_of_listing([(name_below(root, file.path), file.size) for file in old]) == saved.digest:
            return Match(root, old, [file for file in files if file not in first])
    then, size = f"{saved.files:,} files of {saved.size:,} bytes then", sum(file.size for file in files)
    remedy = '; the state lists no names, so load it with just its own files and "files" in allow_changes, and save it'
    return Match(fault=f"{then}, {len(files):,} of {size:,} now" + remedy * (len(files) > saved.files))
