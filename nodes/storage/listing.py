"""From paths, folders and patterns to the files that they hold."""

import os
import re
from typing import Any

import fsspec

from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions


def find_files(data: Any, options: ReadOptions) -> list[DataFile]:
    """The data files of a path, folder, pattern or URL, or of a list of them: as listed, then in natural order."""
    files = []
    for entry in data if isinstance(data, list | tuple) else [data]:
        fs, path = fsspec.url_to_fs(os.fspath(entry), **(options.storage_options or {}))
        found = fs.find(path, detail=True) or fs.glob(path, detail=True)
        if not found:
            raise OptionError(f"No file matches {os.fspath(entry)!r}.")
        for name in sorted(found, key=lambda name: [int(p) if p.isdigit() else p for p in re.split(r"(\d+)", name)]):
            compression = {"zst": "zstd", "gz": "gzip"}.get(name.rpartition(".")[2])
            files.append(DataFile(fs, name, name, found[name]["size"], "jsonl", compression))
    return files
