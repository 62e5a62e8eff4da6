"""An output that many processes fill part by part, and that appears only when it is whole."""

import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock

from tokenloom.graphs.run.loader import Loader
from tokenloom.nodes.core.causes import no_rows
from tokenloom.nodes.io.sources.domains import domain_lists, roots_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.places import locate
from tokenloom.nodes.io.storage.split_names import splits_named_in
from tokenloom.nodes.io.storage.writing import write_text, writing_to
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import MANIFEST, DataFile
from tokenloom.schemas.memory import InMemory
from tokenloom.schemas.options.context import DomainOptions

VERSION = 1
_MARKS, _IN_USE = ".parts", "in-use"
_HIDING = (".", "_")


class OutputFolder:
    """The work stays in a hidden folder beside `path`, which the process that finishes last renames."""

    def __init__(
        self, path: str | os.PathLike[str], plan: dict[str, Any], parts: int, defaults: dict[str, Any]
    ) -> None:
        """`defaults` are those of the options, which an older folder may lack."""
        if re.match(r"\w\w+:/", os.fspath(path)):
            raise OptionError("--out must be a folder on a local or mounted disk, not a URL. Upload it afterwards.")
        self.path = Path(path).resolve()
        self._plan, self._parts = {"version": VERSION, "parts": parts, **plan}, parts
        self._work, self._defaults = self.path.with_name(f".{self.path.name}.partial"), defaults
        self._marks = self._work / _MARKS
        self._in_use = self._marks / _IN_USE

    def begin(self) -> list[int]:
        """The parts still to be written."""
        with self._lock():
            if self.path.exists() and any(self.path.iterdir()):
                self._must_match(self.path)
                return []
            # An attempt that wrote nothing, as with a wrong field name, does not hold the next to its options.
            if not self._in_use.exists():
                self._marks.mkdir(parents=True, exist_ok=True)
                write_text(self._work / MANIFEST, json.dumps({"plan": self._plan}))
            self._must_match(self._work)
            return self._missing()

    def write_part(self, number: int, write: Callable[[Path], dict[str, int]]) -> None:
        """`write` makes files in the folder that it is given, and returns its counts."""
        with writing_to(self.path), tempfile.TemporaryDirectory(dir=self._marks) as scratch:
            counts = write(Path(scratch))
            with self._lock():
                self._must_match(self._work)
                self._in_use.touch()
            for file in [path for path in Path(scratch).rglob("*") if path.is_file()]:
                _publish(file, self._work / file.relative_to(scratch))
        write_text(self._marks / f"{number}.json", json.dumps(counts))

    def finish(self) -> list[dict[str, int]] | None:
        """Each part's counts, or None while other processes have parts to write."""
        with self._lock():
            if not (self.path / MANIFEST).exists():
                if self._missing():
                    return None
                counts = [json.loads((self._marks / f"{n}.json").read_bytes()) for n in range(self._parts)]
                if not any(part.get("records") for part in counts):
                    shutil.rmtree(self._work)
                    raise no_rows("The data", sum(map(Counter, counts), Counter[str]()))
                write_text(self._work / MANIFEST, json.dumps({"plan": self._plan, "counts": counts}))
                self._work.replace(self.path)
            shutil.rmtree(self.path / self._marks.name, ignore_errors=True)
        result: list[dict[str, int]] = json.loads((self.path / MANIFEST).read_bytes())["counts"]
        return result

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with writing_to(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.path.with_name(f".{self.path.name}.lock")):
                yield

    def _missing(self) -> list[int]:
        return [number for number in range(self._parts) if not (self._marks / f"{number}.json").exists()]

    def _must_match(self, folder: Path) -> None:
        manifest = folder / MANIFEST
        if not manifest.exists():
            raise OptionError(f"{folder} holds something else than prepared data. Choose another --out.")
        plan = json.loads(manifest.read_bytes())["plan"]
        if plan.setdefault("reading", plan.get("stream_version", 1)) != self._plan["reading"]:
            raise OptionError(
                f"{folder} is from another release of tokenloom, which read some records in another way. A finished "
                "folder still opens as it is. To prepare the data again, remove it, or choose another --out."
            )
        plan["options"] = self._defaults | plan["options"]
        if other := [name for name in self._plan if plan.get(name) != self._plan[name]]:
            raise OptionError(
                f"{folder} holds something else than this run's output (what differs: {', '.join(other)}). "
                "Remove it, or choose another --out."
            )


def _publish(draft: Path, path: Path) -> None:
    """Once a file has its name it is whole, even after a power cut."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    path.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(path)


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
