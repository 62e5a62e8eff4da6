"""Keeping one split of a folder that the user named, and saying what is left out."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.io.storage.card import CARD_NAMES, Config, chosen_config, configs_in, follow
from tokenloom.nodes.io.storage.divide import Division, Folder, divide
from tokenloom.nodes.io.storage.folders import Found
from tokenloom.nodes.io.storage.selection import Selection
from tokenloom.schemas.errors import OptionError, printable
from tokenloom.schemas.files import MANIFEST, DataFile, FileGroup

_SAVED_SPLITS = "dataset_dict.json"
"""A saved DatasetDict has its own list of splits, and `Found` gives the files of the chosen one."""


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
        division = _division(found, path, beside, config, by_path)
    config_name = config.name if config else None
    splits = dict(division.splits)
    kept = list(dict.fromkeys(name for split in division.chosen for name in splits[split]))
    read = set(kept)
    groups = [
        FileGroup(url, config_name, split, True, [by_path[name].url for name in splits.pop(split)])
        for split in division.chosen
    ]
    for split in filter(None, division.chosen):
        for name in division.splits[split]:
            by_path[name].meta["split"] = split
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
        "dataset_split": any(division.chosen),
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
) -> Division:
    if _SAVED_SPLITS in beside:
        return Division({None: list(by_path)}, [None])
    options = found.store.options
    if config:
        return divide(Folder(found.store.url(path), by_path, config, MANIFEST in beside), options)
    # Of a saved dataset, only the folder's name is its owner's choice.
    real = {
        f"{_below(path, file.meta['saved_as'])}/{number}".lstrip("/") if "saved_as" in file.meta else name: name
        for number, (name, file) in enumerate(by_path.items())
    }
    division = divide(Folder(found.store.url(path), real, None, MANIFEST in beside), options)
    return division._replace(splits={split: [real[name] for name in own] for split, own in division.splits.items()})


def _below(folder: str, path: str) -> str:
    return path.strip("/").removeprefix(folder.strip("/")).lstrip("/")
