"""Data laid out as <root>/<domain>/."""

import os
from typing import Any

from tokenloom.nodes.io.storage.places import locate
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.common import ReadOptions
from tokenloom.schemas.options.context import DomainOptions


def folders_of(data: Any, options: DomainOptions) -> list[str]:
    roots = roots_of(data, options)
    if options.domains is None:
        return roots
    lists = domain_lists(options.domains)
    if len(lists) not in (1, len(roots)):
        raise OptionError(f"domains has {len(lists)} lists for the roots {roots}. Give one for all, or one for each.")
    pairs = zip(roots, lists * (len(roots) // len(lists)), strict=True)
    return [f"{root.rstrip('/')}/{domain}" for root, domains in pairs for domain in domains]


def roots_of(data: Any, options: ReadOptions) -> list[str]:
    """A string is split at its commas, unless they are part of a pattern or of a real name."""
    roots = list(data) if isinstance(data, list | tuple) else [data]
    if not roots or not all(isinstance(root, str | os.PathLike) for root in roots):
        raise OptionError(f"Expected a path, folder, pattern or URL, or a list of them, not {data!r}.")
    if isinstance(data, str) and "," in data and "{" not in data and not exists(data, options):
        return [root.strip() for root in data.split(",") if root.strip()]
    return [os.fspath(root) for root in roots]


def exists(url: str, options: ReadOptions) -> bool:
    store, path = locate(url, options)
    return "*" not in path and store.entry(path) is not None


def domain_lists(domains: Any) -> list[list[str]]:
    if isinstance(domains, str):
        lists = [[name.strip() for name in group.split(",")] for group in domains.split(";")]
    else:
        lists = domains if domains and isinstance(domains[0], list) else [domains]
    if not all(names and all(names) for names in lists):
        raise OptionError(f"domains={domains!r} has an empty entry. Name subfolders, or leave it out to read all.")
    return lists
