"""Walking folders and matching patterns, in the same way on every store."""

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from tokenloom.nodes.io.storage.names import is_never_data
from tokenloom.nodes.io.storage.store import WILDCARD, Entry, Store


def files_below(store: Store, entry: Entry) -> Iterator[Entry]:
    if not entry.is_folder:
        yield entry
    else:
        store.expect_below(entry.path)
        for _, child in _may_be_data(store, entry.path):
            yield from files_below(store, child)


def entries_toward(store: Store, folder: str, patterns: Iterable[str]) -> Iterator[Entry]:
    """The files of each folder that is on the way to a match of a pattern, and the other folders as they are."""
    of_files = (f"{pattern}/*" if pattern.endswith("**") else pattern for pattern in patterns)
    return _toward(store, folder, {tuple(pattern.split("/")[:-1]) for pattern in of_files})


def _toward(store: Store, folder: str, ways: set[tuple[str, ...]]) -> Iterator[Entry]:
    """A way holds a pattern for each level of folders."""
    firsts = {way[0] for way in ways if way}
    if "**" in firsts:
        yield from files_below(store, Entry(folder, is_folder=True))
        return
    onward = {}
    for name, child in _may_be_data(store, folder):
        if child.is_folder and (fitting := {first for first in firsts if first == name or fnmatchcase(name, first)}):
            onward[child] = {way[1:] for way in ways if way and way[0] in fitting}
        else:
            yield child
    store.expect_below(folder, onward)
    for child, rests in onward.items():
        yield from _toward(store, child.path, rests)


def _may_be_data(store: Store, folder: str) -> list[tuple[str, Entry]]:
    named = ((store.name(child.path), child) for child in store.children(folder))
    return [(name, child) for name, child in named if not is_never_data(name, child.is_folder)]


def matches(store: Store, pattern: str) -> Iterator[Entry]:
    """The files and folders that fit a pattern with *, ?, [a-z] or **."""
    parts = pattern.split("/")
    fixed = next(i for i, part in enumerate(parts) if WILDCARD.search(part))
    start = store.entry("/".join(parts[:fixed])) if fixed else Entry("", is_folder=True)
    if start and start.is_folder:
        yield from _matches(store, start, parts[fixed:])


def _matches(store: Store, entry: Entry, parts: list[str]) -> Iterator[Entry]:
    if not parts:
        yield entry
    elif entry.is_folder:
        part, rest = parts[0], parts[1:]
        if part == "**":
            store.expect_below(entry.path)
        named = {store.name(child.path): child for child in store.children(entry.path)}
        # A real name wins, so that "a[1]" never picks "a1".
        if part in named:
            yield from _matches(store, named[part], rest)
            return
        if part == "**" and rest:
            yield from _matches(store, entry, rest)
            rest = parts
        fitting = [
            child
            for name, child in named.items()
            if fnmatchcase(name, part) and (part.startswith(".") or not is_never_data(name, child.is_folder))
        ]
        store.expect_below(entry.path, fitting)
        for child in fitting:
            yield from _matches(store, child, rest)
