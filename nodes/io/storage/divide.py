"""Dividing a folder's files into splits, by its card or else by their names, and choosing one."""

import re
from collections.abc import Collection
from itertools import chain
from typing import NamedTuple

from tokenloom.nodes.io.storage.card import Config, matching
from tokenloom.nodes.io.storage.split_names import ALL, TRAIN, WORDS_OF, chosen_splits, listed, splits_by_name
from tokenloom.nodes.io.storage.store import WILDCARD
from tokenloom.schemas.errors import OptionError, printable
from tokenloom.schemas.options.common import ReadOptions

_NOT_BY_ITS_NAME = re.compile(r"(^|/)(config\.json$|__[^/]*/)")
"""What `datasets` takes for data only where a card names it."""


class Folder(NamedTuple):
    url: str
    paths: Collection[str]
    """Of its data files, below it."""
    config: Config | None
    is_prepared: bool


class Division(NamedTuple):
    splits: dict[str | None, list[str]]
    """The paths by split. Where nothing tells of splits, they are under None."""
    chosen: list[str] | list[None]


def divide(folder: Folder, options: ReadOptions) -> Division:
    if not (config := folder.config):
        return _by_names(folder, "", options)
    return _by_card(folder, config, options) if config.patterns else _by_names(folder, config.folder, options)


def _by_card(folder: Folder, config: Config, options: ReadOptions) -> Division:
    chosen = chosen_splits(config.patterns, options.dataset_split, f"The config {config.name!r} of {folder.url}")
    found = {
        split: {pattern: matching(pattern, folder.paths) for pattern in patterns}
        for split, patterns in config.patterns.items()
    }
    for split in chosen:
        for pattern, paths in found[split].items():
            if not paths and not (WILDCARD.search(pattern) and any(found[split].values())):
                raise _absent(folder, pattern)
    return Division({split: list(dict.fromkeys(chain(*own.values()))) for split, own in found.items()}, chosen)


def _by_names(folder: Folder, inside: str, options: ReadOptions) -> Division:
    paths = [path.removeprefix(inside) for path in folder.paths if path.startswith(inside)]
    if not paths:
        raise _absent(folder, inside)
    paths = [path for path in paths if not _NOT_BY_ITS_NAME.search(path)] or paths
    splits = splits_by_name(paths)
    in_none = set(paths).difference(*splits.values())
    # A prepared mix has a folder for each source, whatever that is called.
    if not splits or options.dataset_split == ALL or (in_none and folder.is_prepared):
        return Division({None: [inside + path for path in paths]}, [None])
    wanted, own_name = options.dataset_split, folder.url.rpartition("/")[2]
    first = next(iter(splits))
    if wanted == TRAIN and len(splits) == 1 and not in_none and own_name in WORDS_OF.get(first, ()):
        wanted = first  # To name the folder "val" is to choose that split.
    advice = f"{len(in_none):,} file(s) are in none, such as {printable(min(in_none))}." if in_none else ""
    (chosen,) = chosen_splits(splits, wanted, folder.url, advice)
    for other in splits.keys() - {chosen}:
        if both := set(splits[chosen]).intersection(splits[other]):
            problem = f"the name {printable(min(both))} puts a file in both the splits {listed([chosen, other])}"
            raise OptionError(f"In {folder.url}, {problem}. Rename it, or pass the folder that holds the splits.")
    return Division({split: [inside + path for path in own] for split, own in splits.items()}, [chosen])


def _absent(folder: Folder, pattern: str) -> OptionError:
    problem = f"The card of {folder.url} names {printable(pattern)!r}, where there is no file of a known format"
    return OptionError(f"{problem}. Download it, or choose another dataset_config or dataset_split.")
