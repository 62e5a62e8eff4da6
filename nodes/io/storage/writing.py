"""Writing local files, so that a failure names its path and leaves no part of a file."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import copymode
from typing import BinaryIO
from uuid import uuid4

from tokenloom.schemas.errors import WriteError, printable

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DRAFT = ".draft"


@contextmanager
def writing_to(path: str | os.PathLike[str]) -> Iterator[None]:
    """The system's error for a failed write names no path, or that of a draft."""
    try:
        yield
    except OSError as error:
        # Such a note names the record on which a user's function failed.
        tells_where = hasattr(error, "__notes__") or (error.filename and not str(error.filename).endswith(_DRAFT))
        if not error.errno or (tells_where and error.errno not in DISK_FULL):
            raise
        remedy = "Free some space, or write to another disk" if error.errno in DISK_FULL else "Check the path"
        problem = f"{os.fspath(path)} cannot be written ({os.strerror(error.errno)})"
        raise WriteError(printable(f"{problem}. {remedy}.")) from error


@contextmanager
def whole_file(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A reader finds the old file or the new one, never a part, even after a power cut."""
    with writing_to(path):
        if os.path.exists(path) and not os.path.isfile(path):  # Such as /dev/stdout, which must not be replaced.
            with open(path, "wb") as stream:
                yield stream
            return
        real = Path(path).resolve()
        draft = real.with_name(f".{uuid4().hex}{_DRAFT}")
        try:
            with draft.open("wb") as stream:
                with suppress(OSError):
                    copymode(real, draft)
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    with whole_file(path) as stream:
        stream.write(text.encode())
