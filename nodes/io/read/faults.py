"""The errors that several formats share."""

from tokenloom.schemas.errors import FileError, RecordError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions


def damaged(file: DataFile, cause: object) -> FileError:
    problem = f"the file is damaged or truncated ({str(cause).strip():.300})"
    return FileError(problem, "Download or write it again.", kind="damaged_file").at(file)


def record_too_large(limit: int, remedy: str = "Raise that option.") -> RecordError:
    return RecordError(f"the record is larger than max_record_bytes={limit:,}", remedy, kind="record_too_large")


def out_of_memory(file: DataFile) -> FileError:
    remedy = "Give the process more memory, or lower max_record_bytes and shuffle_window, or write smaller parts."
    return FileError("memory ran out while a part of the file was decoded", remedy, kind="out_of_memory").at(file)


def of_the_file(fault: RecordError) -> FileError:
    """The same fault, where it cannot be skipped because it takes other records with it."""
    return FileError(fault.problem, fault.remedy, kind=fault.kind)


def check_shard_size(file: DataFile, size: int, options: ReadOptions) -> None:
    if size > options.max_shard_bytes:
        problem = f"a shard is larger than max_shard_bytes={options.max_shard_bytes:,} once decompressed"
        raise FileError(problem, "Raise that option.", kind="shard_too_large").at(file)
