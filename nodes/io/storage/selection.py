"""What a listing gives: the files to read, and an account of all that it found."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tokenloom.nodes.io.storage.pieces import Pieces
from tokenloom.schemas.files import DataFile, FileGroup

Folder = tuple[str, ...]


def parts_of(path: str) -> Folder:
    return tuple(filter(None, path.split("/")))


def common_folder(files: Sequence[DataFile]) -> Folder:
    folder = posixpath.commonpath(list({file.path.rpartition("/")[0].lstrip("/") for file in files}))
    return parts_of(files[0].path)[: len(parts_of(folder))]


def name_below(root: Folder, path: str) -> str:
    """With ".." if it lies outside."""
    parts, depth = parts_of(path), len(root)
    while parts[:depth] != root[:depth]:
        depth -= 1
    return "../" * (len(root) - depth) + "/".join(parts[depth:])


@dataclass
class Selection:
    files: list[DataFile] = field(default_factory=list)
    groups: list[FileGroup] = field(default_factory=list)
    used_options: set[str] = field(default_factory=set)
    """Which of dataset_split and dataset_config had something to choose from."""
    pieces: Pieces = field(default_factory=Pieces)
    """What is fetched ahead of its remote files."""
    found: list[DataFile] = field(default_factory=list)
    """The data files of all splits and configs."""
    named: set[DataFile] = field(default_factory=set)
    """Those that were named one by one, and not by a folder or a wildcard."""
    root: Folder | None = None
    """The folder from which the files are named, if not their common one."""
    added: Sequence[int] = ()
    """How many files each lot has that joined a run. They follow those that it began with."""

    def of(self, files: Sequence[DataFile], root: Folder | None, added: Sequence[int] = ()) -> "Selection":
        """One with copies of those files, as they were listed, for another source to read."""
        pieces, copies = Pieces(), [replace(file, answers=dict(file.answers)) for file in files]
        for file in copies:
            file.pieces = None if file.pieces is None else pieces
            if file.line_at:
                file.unit, file.line_at = "line", None
        return Selection(copies, self.groups, self.used_options, pieces, root=root, added=added)

    def copied(self) -> "Selection":
        return self.of(self.files, self.root, self.added)

    @classmethod
    def joined(cls, parts: Iterable["Selection"]) -> "Selection":
        whole = cls()
        for part in parts:
            whole.files += part.files
            whole.found += part.found
            whole.named |= part.named
            whole.groups += part.groups
            whole.used_options |= part.used_options
        return whole
