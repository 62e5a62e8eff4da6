"""Reading a range of a file's bytes. No file stays open between reads."""

from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions


def is_local(file: DataFile) -> bool:
    return bool(getattr(file.fs, "local_file", False))


def read_range(file: DataFile, start: int, stop: int, options: ReadOptions) -> bytes:
    """Exactly the bytes from `start` up to `stop` or the end of the file."""
    data: bytes = file.fs.cat_file(file.path, start, min(stop, file.size))
    return data
