"""Dividing a folder's files into splits, by its card or else their names; keeping one, and saying what is left out."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.io.storage.card import CARD_NAMES, Config, chosen_config, configs_in, follow, matching
from tokenloom.nodes.io.storage.folders import Found
from tokenloom.nodes.io.storage.selection import Selection
from tokenloom.nodes.io.storage.split_names import ALL, TRAIN, WORDS_OF, chosen_splits, listed, splits_by_name
from tokenloom.nodes.io.storage.store import WILDCARD
from tokenloom.schemas.errors import OptionError, printable
from tokenloom.schemas.files import MANIFEST, DataFile, FileGroup
from tokenloom.schemas.options.common import ReadOptions

_SAVED_SPLITS = "dataset_dict.json"
"""A saved DatasetDict has its own list of splits, and `Found` gives the files of the chosen one."""

_NOT_BY_ITS_NAME = re.compile(r"(^|/)(config\.json$|__[^/]*/)")
"""What `datasets` takes for data only where a card names it."""

_Division = tuple[dict[str | None, list[str]], Sequence[str | None]]
"""The paths by split, and the chosen splits. Where nothing tells of splits, all are under None."""


def config_of(found: Found, path: str, beside: set[str]) -> Config | None:
    """The one to read, if the folder's card lists any. `beside` has the names of all that is directly in it."""
    if _SAVED_SPLITS in beside:
        return None
    options, url = found.store.options, found.store.url(path)
    with _offering_a_pattern(url):
        cards = (found.file(f"{path}/{name}", "text") for name in CARD_NAMES if name in beside)
        configs = next(filter(None, (configs_in(card, options) for card in cards)), None)
        return chosen_config(configs, options.dataset_config, url) if configs else None


def one_split_of(found: Found, path: str, beside: set[str], config: Config | None, files: list[DataFile]) -> Selection:
    options, url = found.store.options, found.store.url(path)
    by_path = {_below(path, file.path): file for file in files}
    with _offering_a_pattern(url):
        splits, chosen = _division(found, path, beside, config, by_path)
    config_name = config.name if config else None
    kept = list(dict.fromkeys(name for split in chosen for name in splits[split]))
    read = set(kept)
    for split in filter(None, chosen):
        for name in splits[split]:
            by_path[name].split = split
    groups = [
        FileGroup(url, config_name, split, True, [by_path[name].url for name in splits.pop(split)]) for split in chosen
    ]
    groups += [
        FileGroup(url, config_name, split, False, urls)
        for split, names in splits.items()
        if (urls := [by_path[name].url for name in names if name not in read])
    ]
    placed = read.union(*splits.values())
    if rest := [file.url for name, file in by_path.items() if name not in placed]:
        groups.append(FileGroup(url, None, None, False, rest))
    if found.unlisted:
        groups.append(FileGroup(url, None, None, False, [f"{found.store.url(one)}/" for one in found.unlisted]))
    choosing = "dataset_split and dataset_config choose" if config else "dataset_split chooses"
    tell_of_left_out(groups, f"{choosing}. {_pattern_for_all(url)}")
    if config:
        follow(config, [by_path[name] for name in kept], options, url)
    used = {
        "dataset_split": any(chosen),
        "dataset_config": config_name or options.dataset_config == "default",
    }
    return Selection([by_path[name] for name in kept], groups, {name for name in used if used[name]})


def tell_of_left_out(groups: list[FileGroup], remedy: str = "dataset_split chooses.") -> None:
    """The first group is the one that is read."""
    read, others = groups[0], [group for group in groups if not group.is_read]
    if others:
        left = "; ".join(f"{_described(group)}, such as {group.urls[0]}" for group in others[:10])
        log.warning("%s", printable(f"Of {read.folder}, reading {_described(read)}. Left out: {left}. {remedy}"))


def _pattern_for_all(url: str) -> str:
    return f"A pattern is read as named, such as {printable(url)}/** for all."


@contextmanager
def _offering_a_pattern(url: str) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        there = 'There dataset_split applies to the records\' field "split".'
        raise OptionError(f"{error} {_pattern_for_all(url)} {there}") from None


def _described(group: FileGroup) -> str:
    if all(url.endswith("/") for url in group.urls):
        return f"{len(group.urls):,} folder(s) outside that config"
    split = f" of the split {group.split!r}" if group.split else "" if group.is_read else " in no such split"
    return f"{len(group.urls):,} file(s){split}" + (f" in the config {group.config!r}" if group.config else "")


def _division(
    found: Found, path: str, beside: set[str], config: Config | None, by_path: dict[str, DataFile]
) -> _Division:
    if _SAVED_SPLITS in beside:
        return {None: list(by_path)}, [None]
    url, options = found.store.url(path), found.store.options
    if config and config.patterns:
        return _by_card(url, by_path, config, options)
    # Of a saved dataset, only the folder's name is its owner's choice.
    real = {
        name if config or file.saved_as is None else f"{_below(path, file.saved_as)}/{number}".lstrip("/"): name
        for number, (name, file) in enumerate(by_path.items())
    }
    inside = config.folder if config else ""
    real = {told.removeprefix(inside): name for told, name in real.items() if told.startswith(inside)}
    if not real:
        raise _absent(url, inside)
    splits, chosen = _by_names(url, list(real), MANIFEST in beside, options)
    return {split: [real[name] for name in own] for split, own in splits.items()}, chosen


def _by_card(url: str, files: Collection[str], config: Config, options: ReadOptions) -> _Division:
    chosen = chosen_splits(config.patterns, options.dataset_split, f"The config {config.name!r} of {url}")
    found = {
        split: {pattern: matching(pattern, files) for pattern in patterns}
        for split, patterns in config.patterns.items()
    }
    for split in chosen:
        for pattern, paths in found[split].items():
            if not paths and not (WILDCARD.search(pattern) and any(found[split].values())):
                raise _absent(url, pattern)
    return {split: list(dict.fromkeys(chain(*own.values()))) for split, own in found.items()}, chosen


def _by_names(url: str, paths: list[str], is_prepared: bool, options: ReadOptions) -> _Division:
    paths = [path for path in paths if not _NOT_BY_ITS_NAME.search(path)] or paths
    splits = splits_by_name(paths)
    in_none = set(paths).difference(*splits.values())
    # A prepared mix has a folder for each source, whatever that is called.
    if not splits or options.dataset_split == ALL or (in_none and is_prepared):
        return {None: paths}, [None]
    wanted, own_name = options.dataset_split, url.rpartition("/")[2]
    first = next(iter(splits))
    if wanted == TRAIN and len(splits) == 1 and not in_none and own_name in WORDS_OF.get(first, ()):
        wanted = first  # To name the folder "val" is to choose that split.
    advice = f"{len(in_none):,} file(s) are in none, such as {printable(min(in_none))}." if in_none else ""
    (chosen,) = chosen_splits(splits, wanted, url, advice)
    for other in splits.keys() - {chosen}:
        if both := set(splits[chosen]).intersection(splits[other]):
            problem = f"the name {printable(min(both))} puts a file in both the splits {listed([chosen, other])}"
            raise OptionError(f"In {url}, {problem}. Rename it, or pass the folder that holds the splits.")
    return dict(splits.items()), [chosen]


def _absent(url: str, pattern: str) -> OptionError:
    problem = f"The card of {url} names {printable(pattern)!r}, where there is no file of a known format"
    return OptionError(f"{problem}. Download it, or choose another dataset_config or dataset_split.")


def _below(folder: str, path: str) -> str:
    return path.strip("/").removeprefix(folder.strip("/")).lstrip("/")
