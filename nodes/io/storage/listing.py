"""From paths, folders and patterns to the files that they hold."""

import os
import re
from collections import defaultdict
from typing import Any

from tokenloom.nodes.core.ledger import log
from tokenloom.nodes.io.storage.folders import Found
from tokenloom.nodes.io.storage.names import expand_braces, kind_of, known_suffixes, natural_order
from tokenloom.nodes.io.storage.one_split import config_of, one_split_of, tell_of_left_out
from tokenloom.nodes.io.storage.places import Stores, locate
from tokenloom.nodes.io.storage.ranges import is_local
from tokenloom.nodes.io.storage.selection import Selection
from tokenloom.nodes.io.storage.slips import refuse_copies, refuse_several_splits, refuse_text_among_others
from tokenloom.nodes.io.storage.split_names import ALL
from tokenloom.nodes.io.storage.store import WILDCARD, Entry, LocalStore, Store
from tokenloom.nodes.io.storage.walk import entries_toward, files_below, matches
from tokenloom.schemas.errors import OptionError, printable
from tokenloom.schemas.files import MANIFEST, DataFile, FileGroup
from tokenloom.schemas.options.common import ReadOptions

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def find_files(data: Any, options: ReadOptions) -> list[DataFile]:
    return select_files(data, options).files


def select_files(data: Any, options: ReadOptions, whole_folders: bool = False) -> Selection:
    """The data files of a path, folder, pattern or URL, or of a list of them: as listed, then in natural order."""
    urls = data if isinstance(data, list | tuple) else [data]
    if not urls or not all(isinstance(url, str | os.PathLike) and os.fspath(url) for url in urls):
        kinds = "a path, folder, pattern or URL, a list of them, a Dataset, a pyarrow table or a list of dicts"
        found = f"a list of {type(urls[0]).__name__} ({data!r:.80})" if urls and urls is data else f"{data!r:.80}"
        raise OptionError(printable(f"data should be {kinds}, not {found}. Several may be the sources of a mix."))
    stores: Stores = {}
    places = [(*locate(os.fspath(url), options, stores), os.fspath(url)) for url in urls]
    names: dict[Store, list[str]] = defaultdict(list)
    for store, path, _ in places:
        names[store] += expand_braces(path)
    for store, own in names.items():
        store.expect(own)
    selection = Selection.joined(_selection_at(*place, whole_folders) for place in places)
    refuse_copies(selection.files, selection.named, options.dataset_split == ALL)
    if whole_folders:
        read, selection.files = set(selection.files), selection.found
        for file in selection.files:
            file.left_out = file not in read
    for file in selection.files:
        if not is_local(file):
            file.pieces = selection.pieces
    return selection


def _selection_at(store: Store, path: str, url: str, whole_folders: bool) -> Selection:
    names = expand_braces(path)
    if len(names) > 1 and store.entry(path):
        names = [path]
    named = {name: _named(store, name, url) for name in names}
    if (first := named[names[0]][0]).is_folder and first.path == path:
        return _of_folder(store, path, whole_folders)
    below = {name: [file for entry in entries for file in files_below(store, entry)] for name, entries in named.items()}
    found = Found(store, {file.path: file for own in below.values() for file in own})
    files = _data_files(found, path)
    by_path = {file.path: file for file in files}
    # What a brace spells out is meant, so each of its names is judged alone.
    for name, entries in below.items():
        own = [by_path[entry.path] for entry in entries if entry.path in by_path] if names[1:] else files
        if own[1:]:
            refuse_text_among_others(store.url(name), own)
            if store.options.dataset_split != ALL and not name.endswith("/**"):
                refuse_several_splits(store.url(name), own)
    selection = _with_the_rest(found, path, files, None)
    selection.named = {by_path[name] for name in names if name in by_path}
    return selection


def _of_folder(store: Store, path: str, whole: bool) -> Selection:
    beside = {store.name(child.path) for child in store.children(path)}
    config = config_of(Found(store, {}), path, beside)
    # Each remote folder costs a request, and a dataset may have hundreds of configs.
    reach = config.reach if config and not (whole or isinstance(store, LocalStore)) else ["**"]
    entries = list(entries_toward(store, path, reach))
    unlisted = sorted((entry.path for entry in entries if entry.is_folder), key=natural_order)
    found = Found(store, {entry.path: entry for entry in entries if not entry.is_folder}, unlisted)
    files = _data_files(found, path)
    divided = one_split_of(found, path, beside, config, files)
    if None in (divided.groups[0].config, divided.groups[0].split):
        refuse_text_among_others(store.url(path), divided.files)
        if store.options.dataset_split != ALL and MANIFEST not in beside:
            refuse_several_splits(store.url(path), divided.files, divided.groups[0].split is not None)
    return _with_the_rest(found, path, files, divided)


def _data_files(found: Found, path: str) -> list[DataFile]:
    store, files = found.store, found.data_files()
    others = ", ".join(printable(store.name(other)) for other in found.others[:5])
    if not (files or found.unlisted):
        known = known_suffixes()
        if found.others == [path]:
            raise OptionError(f"The name of {store.url(path)} tells no format. {known}. Rename it, or link to it.")
        raise OptionError(f"{store.url(path)} holds no data files (found: {others or 'nothing'}). {known}.")
    if found.others:
        log.warning("Not read as data in %s: %d file(s), such as %s", store.url(path), len(found.others), others)
    return files


def _with_the_rest(found: Found, path: str, files: list[DataFile], divided: Selection | None) -> Selection:
    """Completes the account with the splits of saved DatasetDicts, and with the files that are not data."""
    url = found.store.url(path)
    selection = divided or Selection(files, [FileGroup(url, None, None, True, [file.url for file in files])])
    selection.found = files
    read = {file.url for file in selection.files}
    for groups in (groups for groups in found.saved_splits if read.issuperset(groups[0].urls)):
        saved = {url for group in groups if group.is_read for url in group.urls}
        earlier = (group._replace(urls=[one for one in group.urls if one not in saved]) for group in selection.groups)
        selection.groups = [*(group for group in earlier if group.urls), *groups]
        selection.used_options.add("dataset_split")
        tell_of_left_out(groups)
    if found.others:
        selection.groups.append(FileGroup(url, None, None, False, list(map(found.store.url, found.others))))
    return selection


def _named(store: Store, path: str, as_given: str) -> list[Entry]:
    """What a path stands for: itself, else the matches of a pattern, else the Megatron files with that prefix."""
    # Some stores refuse to look up a name with a star.
    entry = None if "*" in path else store.entry(path)
    if not entry and WILDCARD.search(path):
        entries = list(matches(store, path))
    else:
        entries = list(filter(None, [entry or store.entry(f"{path}.idx")]))
    if not entries:
        raise OptionError(f"No file matches {store.url(path)!r}. Check the path.{_hub_form(store, path, as_given)}")
    return entries


def _hub_form(store: Store, path: str, as_given: str) -> str:
    name = "/".join(path.split("/")[-2:])
    if not isinstance(store, LocalStore) or not _HUB_NAME.fullmatch(name) or any(kind_of(name)):
        return ""
    # A recipe puts its own folder before a relative path.
    relative = as_given == name or (os.path.isdir(path[: -len(name)]) and not os.path.exists(os.path.dirname(path)))
    return f' For the dataset of that name on the Hub, write "hf://datasets/{name}".' if relative else ""
