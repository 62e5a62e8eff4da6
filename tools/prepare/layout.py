"""Which folder of the output each file's parts go to."""

from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from tokenloom.graphs.run.loader import Loader
from tokenloom.nodes.io.sources.domains import domain_lists, roots_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.places import locate
from tokenloom.nodes.io.storage.split_names import splits_named_in
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.memory import InMemory
from tokenloom.schemas.options.context import DomainOptions

_HIDING = (".", "_")


def folders_for(loader: Loader) -> dict[DataFile, Path]:
    """A folder for each source of a mix. Below it, windows keep their subfolders, for `domains` to name."""
    is_mix = isinstance(loader.options.data, Mapping)
    folders: dict[DataFile, Path] = {}
    for name, source in loader.sources.items():
        if name != Path(name).name or name.startswith(_HIDING):
            raise OptionError(f"The source {name!r} will name a folder of data. Give it a plain name.")
        below = _subfolders(source)
        folders |= {file: Path(name if is_mix else "", *below.get(file, ())) for file in source.files}
    return folders


def _subfolders(source: Source[Any]) -> dict[DataFile, list[str]]:
    """Each file's folders below the one that all of the data's roots are in."""
    options = source.options
    if not isinstance(options, DomainOptions) or isinstance(options.data, InMemory):
        return {}
    roots = [locate(root, options)[1].split("/") for root in roots_of(options.data, options)]
    paths = {file: file.path.split("/")[:-1] for file in source.files}
    levels = zip(*roots, *paths.values(), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    lists = domain_lists(options.domains) if options.domains else []
    named = {name for domains in lists for domain in domains for name in domain.split("/")}
    # A loader would pass over a hidden folder, and would choose among the folders of splits a second time.
    return {
        file: [name.lstrip("".join(_HIDING)) for name in path[depth:] if name in named or not splits_named_in(name)]
        for file, path in paths.items()
    }
