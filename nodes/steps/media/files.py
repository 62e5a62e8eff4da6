"""The bytes behind an item, which a record holds itself or names by a path or URL."""

import re
from binascii import a2b_base64
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike, fspath
from typing import Any

from tokenloom.nodes.io.storage.ranges import read_named
from tokenloom.nodes.steps.media.root import Root, shown
from tokenloom.schemas.errors import FileError, RecordError

_TOO_LARGE = "Raise max_record_bytes, or shrink the item."
_BASE64 = re.compile(r"data:[^,]{0,200};base64,|(?=(/9j/|iVBORw0KGgo|R0lGOD|UklGR)[\w+/]{40})")
"""A data URL's start, or that of a bare JPEG, PNG, GIF, WebP or WAV."""
_BYTES_OF_A_FLOAT = 32
_NO_RECORD = Root()
_root: ContextVar[Root] = ContextVar("media root", default=_NO_RECORD)


@contextmanager
def reading_from(root: Root) -> Iterator[None]:
    """Set for the thread, so that a built-in preprocessor finds its files from inside a user's function too."""
    token = _root.set(root)
    try:
        yield
    finally:
        _root.reset(token)


def read_item(item: Any, part: slice = slice(None)) -> bytes:
    """The bytes of a path, a URL, a data URL, or a {"bytes", "path"} struct as `datasets` stores audio and images.

    Inside a `preprocess` function it follows the loader's `media_root`, storage options, retries and size limit.
    """
    content = (item.get("bytes") or item.get("path")) if isinstance(item, Mapping) else item
    if isinstance(content, bytes | bytearray | memoryview):
        return bytes(content[part])
    if not isinstance(content, str | PathLike) or not content:
        raise bad_item(item, "should be a path, a URL or bytes", "mistyped_media")
    if isinstance(content, str) and (start := _BASE64.match(content)):
        try:
            return a2b_base64(content[start.end() :])[part]
        except ValueError:
            raise bad_item(item, "is no valid base64", "mistyped_media") from None
    root = _root.get()
    fs, path = root.resolve(fspath(content))
    try:
        return read_named(fs, path, part, root.options.max_record_bytes, root.options)
    except FileNotFoundError:
        remedy = "Check the path and, if it is relative, media_root."
        raise RecordError(f"there is no file {shown(path)}", remedy, kind="missing_media") from None
    except FileError as error:
        remedy = _TOO_LARGE if error.kind == "too_large" else error.remedy
        raise bad_item(item, f"cannot be read: {error.problem}", error.kind, remedy) from None


def check_decoded_size(item: Any, size: float) -> None:
    """A small file can decode to more than the memory holds."""
    limit = _root.get().options.max_record_bytes
    if size > limit:
        problem = f"decodes to {size:,.0f} bytes, which is more than {limit:,}"
        raise bad_item(item, problem, "too_large", _TOO_LARGE)


def bad_item(item: Any, problem: str, kind: str, remedy: str = 'Mend it, or pass on_error="skip".') -> RecordError:
    return RecordError(f"{name_of(item)} {problem}", remedy, kind=kind)


def bytes_held_by(item: Any) -> int:
    """Not those of a path, since the data may move."""
    if isinstance(item, Mapping):
        return sum(map(bytes_held_by, item.values()))
    if isinstance(item, bytes) or (isinstance(item, str) and _BASE64.match(item)):
        return len(item)
    if hasattr(item, "getexif"):
        return int(4 * item.width * item.height)
    return _BYTES_OF_A_FLOAT * len(item) if isinstance(item, list) else getattr(item, "nbytes", 0)


def name_of(item: Any) -> str:
    path = item.get("path") if isinstance(item, Mapping) else item
    if not isinstance(path, str | PathLike):
        return (
            "an item in bytes"
            if isinstance(item, Mapping) and item.get("bytes")
            else f"an item of type {type(item).__name__}"
        )
    return "an item in base64" if _BASE64.match(fspath(path)) else shown(fspath(path))
