"""What a file's name says about it."""

import re
from functools import lru_cache

from tokenloom.nodes.io.formats import FORMATS

COMPRESSION_OF = {"zst": "zstd", "zstd": "zstd", "gz": "gzip", "gzip": "gzip", "bz2": "bz2", "xz": "xz"}

_NUMBER = re.compile(r"([0-9]+)")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|changelog|notice|citation)(\.(md|txt|rst|cff))?|dataset_infos?\.json|_success"
    r"|_(common_)?metadata",
    re.IGNORECASE,
)


def format_of(suffix: str) -> str | None:
    for name, format in FORMATS.items():
        if suffix in format.suffixes:
            return name
    return None


def known_suffixes() -> str:
    suffixes = [suffix for format in FORMATS.values() for suffix in format.suffixes]
    return f"Known are .{', .'.join(suffixes)}, each of which may be followed by .{', .'.join(COMPRESSION_OF)}"


def kind_of(name: str) -> tuple[str | None, str | None]:
    """The format, or None if the name tells of none, and the compression."""
    suffixes = name.lower().split(".")[1:]
    compression = COMPRESSION_OF.get(suffixes[-1]) if suffixes else None
    if compression:
        suffixes.pop()
        if not suffixes or suffixes[-1].isdecimal():
            return "json", compression
    return format_of(suffixes[-1]) if suffixes else None, compression


def is_never_data(name: str, is_folder: bool) -> bool:
    """A folder called "license" or "citation" may well hold data."""
    if name.startswith("."):
        return True
    return name.lower() in ("__macosx", "__pycache__") if is_folder else _ABOUT_THE_DATA.fullmatch(name) is not None


def natural_order(path: str) -> str:
    """A sort key that puts part-2 before part-10. It is text, so that the garbage collector has nothing to walk."""
    return "\0".join(map(_order_of_name, path.split("/")))


@lru_cache(maxsize=1024)  # The folders' names come again for each file.
def _order_of_name(name: str) -> str:
    """A NUL ends each run, and sorts before whatever would go on. A number leads with its length."""
    runs = _NUMBER.split(name)
    runs[1::2] = [chr(2 + len(digits := run.lstrip("0"))) + digits for run in runs[1::2]]
    return "\0".join([*runs, "\1", name])


def expand_braces(pattern: str) -> list[str]:
    """The names that {train,test} and {000..127} stand for."""
    found = re.search(r"\{([0-9]+)\.\.([0-9]+)\}|\{([^{}]*,[^{}]*)\}", pattern)
    if not found:
        return [pattern]
    first, last, listed = found.groups()
    choices = listed.split(",") if listed else [str(n).zfill(len(first)) for n in range(int(first), int(last) + 1)]
    before, after = pattern[: found.start()], pattern[found.end() :]
    return [name for choice in choices for name in expand_braces(before + choice + after)]
