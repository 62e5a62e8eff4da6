"""Where the paths and URLs inside a record lead."""

import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

import fsspec

from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.names import expand_braces
from tokenloom.nodes.io.storage.places import locate
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions

_WEB = ("http", "https")
# Other file systems log in to hosts, write caches or run programs, which a record must not be able to ask for.
_PROTOCOLS = ("file", *_WEB, "s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "hf")
_LONGEST_NAME = 255


def shown(name: str) -> str:
    """For messages: without a URL's login or query, which may be secret."""
    return repr((re.sub(r"(?<=//)[^/]*@|\?.*", "", name) if "://" in name else name)[:300])


@dataclass(frozen=True)
class Root:
    """The folder at which relative paths start, and the options by which files are read."""

    fs: Any = field(default_factory=lambda: fsspec.filesystem("file"))
    folder: str = ""
    options: ReadOptions = field(default_factory=ReadOptions)

    @classmethod
    def at(cls, url: Any, options: ReadOptions) -> "Root":
        store, folder = locate(os.fspath(url), options)
        return cls(store.fs, folder, options)

    @classmethod
    def beside(cls, file: DataFile, data: Any, options: ReadOptions) -> "Root":
        """The parent of the folder in `data` that holds the file or, where `data` names the file, its own."""
        if file.format == "memory":
            return cls.at(".", options)
        parts = file.path.split("/")
        entries = map(os.fspath, data if isinstance(data, list | tuple) else [data])
        paths = (file.fs._strip_protocol(entry).rstrip("/") for entry in entries)
        for named in (name for path in paths for name in (path, *expand_braces(path))):
            head = "/".join(parts[: named.count("/") + 1])
            if head == named or ("**" not in named and fnmatchcase(head, named)):
                return cls(file.fs, posixpath.dirname(head), options)
        return cls(file.fs, posixpath.dirname(file.path), options)

    def resolve(self, name: str) -> tuple[Any, str]:
        """The file system and path that a name in a record stands for. It is never a pattern."""
        protocol, is_url, _ = name.partition("://")
        if "\0" in name or not (is_url or all(len(part.encode()) <= _LONGEST_NAME for part in name.split("/"))):
            raise RecordError(f"{shown(name)} is no path", "Mend the record.", kind="bad_media_path")
        if not is_url:
            return (fsspec.filesystem("file"), name) if os.path.isabs(name) else self._below(name)
        own = [self.fs.protocol] if isinstance(self.fs.protocol, str) else self.fs.protocol
        if protocol in _WEB:
            # storage_options may hold a token in a header, which is for the data's host alone.
            same_host = protocol in own and urlsplit(name)[:2] == urlsplit(self.folder)[:2]
            fs = self.fs if same_host else fsspec.filesystem(protocol)
        elif protocol in own:
            fs = self.fs
        elif protocol in _PROTOCOLS:
            fs = fsspec.filesystem(protocol, **((self.options.storage_options or {}) if "file" in own else {}))
        else:
            remedy = f"Use a path or one of {', '.join(_PROTOCOLS)}, or read it in your own preprocess function."
            raise RecordError(f"{shown(name)} is a kind of URL that is not opened", remedy, kind="bad_media_path")
        return fs, fs._strip_protocol(name)

    def _below(self, name: str) -> tuple[Any, str]:
        return self.fs, posixpath.join(self.folder, name.removeprefix("./"))


class Roots:
    """The root for the records of each file: its source's `media_root`, or else the one beside it."""

    def __init__(self, sources: Mapping[str, Source[Any]], media_root: Any) -> None:
        self._options = {name: source.options for name, source in sources.items()}
        given = {name: getattr(own, "media_root", None) or media_root for name, own in self._options.items()}
        self._given = {name: Root.at(root, self._options[name]) for name, root in given.items() if root}

    def of(self, file: DataFile) -> Root:
        options = self._options[file.source]
        # Only graphs.multimodal looks above a folder, as SonicVerse does.
        named = options.data if getattr(options, "processor", None) is None else []
        return self._given.get(file.source) or Root.beside(file, named, options)
