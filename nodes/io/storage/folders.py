"""Telling which files are data, where some describe others: MDS, saved `datasets` folders and Megatron pairs."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TypeVar

import msgspec

from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.storage.names import COMPRESSION_OF, kind_of, natural_order
from tokenloom.nodes.io.storage.ranges import read_range
from tokenloom.nodes.io.storage.split_names import chosen_splits
from tokenloom.nodes.io.storage.store import Entry, Store
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.files import DataFile, FileGroup, Inside, MdsShard

T = TypeVar("T")

_MDS_SHARD = re.compile(r"\.mds(\.\w+)?$")


class _MdsIndex(msgspec.Struct):
    shards: list[MdsShard]


class _ArrowFile(msgspec.Struct):
    filename: Inside


class _SavedDataset(msgspec.Struct):
    files: list[_ArrowFile] = msgspec.field(name="_data_files")


class _DatasetDict(msgspec.Struct):
    splits: list[Inside]


@dataclass
class Found:
    """The files that a path led to. Only those that describe others are read."""

    store: Store
    entries: dict[str, Entry]
    unlisted: list[str] = field(default_factory=list)
    """The folders that were not looked into."""
    others: list[str] = field(default_factory=list)
    """The paths that are not data."""
    saved_splits: list[list[FileGroup]] = field(default_factory=list)
    """For each saved DatasetDict, the splits that are read and then the others."""
    _taken: set[str] = field(default_factory=set)

    def data_files(self) -> list[DataFile]:
        """In natural order, but a dataset's files together and in the order that it gives."""
        readers = {"dataset_dict.json": self._one_split, "index.json": self._mds, "state.json": self._saved}
        groups: dict[str, list[DataFile]] = {}
        described = set()
        unsized = (path for path, entry in self.entries.items() if entry.size is None)
        self.store.expect(path for path in unsized if kind_of(self.store.name(path))[0])
        # Outer folders first, since their lists may cover inner ones.
        for path in sorted(self.entries, key=lambda path: path.count("/")):
            folder, _, name = path.rpartition("/")
            if name in readers and path not in self._taken and (files := readers[name](folder)) is not None:
                groups[path] = files
                described.add(folder)
        order, singles = cache(natural_order), dict[str, DataFile]()
        for path in sorted(self.entries, key=order):
            if path not in self._taken:
                if file := None if path.rpartition("/")[0] in described else self._single(path):
                    singles[file.path] = file
                else:
                    self.others.append(path)
        paths = sorted(groups | singles, key=order)
        return [file for path in paths for file in ([singles[path]] if path in singles else groups[path])]

    def _single(self, path: str) -> DataFile | None:
        stem, _, suffix = path.rpartition(".")
        if suffix in ("bin", "idx") and self._entry(f"{stem}.bin") and self._entry(f"{stem}.idx"):
            return replace(self.file(f"{stem}.bin", "megatron"), index=self.file(f"{stem}.idx", "megatron"))
        if _MDS_SHARD.search(path):
            folder, _, name = path.rpartition("/")
            if name not in self._mds_shards(folder):
                problem = f"the shard {name} is not listed here"
                raise FileError(problem, "Pass the dataset's folder.", kind="bad_index").at(self._index(folder))
            return self._mds_shard(folder, self._mds_shards(folder)[name])
        format, compression = kind_of(self.store.name(path))
        return self.file(path, format, compression) if format else None

    def _one_split(self, folder: str) -> list[DataFile] | None:
        splits = self._manifest(f"{folder}/dataset_dict.json", _DatasetDict).splits
        url = self.store.url(folder)
        chosen = chosen_splits(splits, self.store.options.dataset_split, url)
        own = {split: self._listed_arrow(f"{folder}/{split}", folder, split) for split in chosen}
        groups = [FileGroup(url, None, split, True, [file.url for file in own[split]]) for split in chosen]
        for split in splits:
            inside = sorted(path for path in self.entries if path.startswith(f"{folder}/{split}/"))
            self._taken.update(inside)
            if split not in chosen and (urls := [self.store.url(path) for path in inside if path.endswith(".arrow")]):
                groups.append(FileGroup(url, None, split, False, urls))
        self.saved_splits.append(groups)
        return [file for files in own.values() for file in files]

    def _saved(self, folder: str) -> list[DataFile] | None:
        return self._listed_arrow(folder, folder) if self._entry(f"{folder}/dataset_info.json") else None

    def _listed_arrow(self, folder: str, saved_as: str, split: str | None = None) -> list[DataFile]:
        listed = self._manifest(f"{folder}/state.json", _SavedDataset).files
        files = (self.file(f"{folder}/{file.filename}", "arrow") for file in listed)
        return [replace(file, folder=folder, saved_as=saved_as, split=split) for file in files]

    def _mds(self, folder: str) -> list[DataFile] | None:
        if b'"shards"' not in read_range(self._index(folder), 0, 4096, self.store.options):
            self._taken.discard(f"{folder}/index.json")
            return None
        shards = {shard.raw_data.basename: shard for shard in self._mds_shards(folder).values()}
        fresh = [shard for name, shard in shards.items() if f"{folder}/{name}" not in self._taken]
        self.store.expect(f"{folder}/{shard.names[-1]}" for shard in fresh)
        return [self._mds_shard(folder, shard) for shard in fresh]

    def _index(self, folder: str) -> DataFile:
        return self.file(f"{folder}/index.json", "json")

    def _mds_shards(self, folder: str) -> dict[str, MdsShard]:
        def by_name() -> dict[str, MdsShard]:
            shards = self._manifest(f"{folder}/index.json", _MdsIndex).shards
            return {name: shard for shard in shards for name in shard.names}

        self._taken.add(f"{folder}/index.json")
        return self.store.remembered((folder, _MdsIndex), by_name)

    def _mds_shard(self, folder: str, shard: MdsShard) -> DataFile:
        """The decompressed file if it is there, as it may be beside the compressed one."""
        paths = [f"{folder}/{name}" for name in shard.names]
        self._taken.update(paths, (f"{folder}/{file.basename}" for file in (shard.raw_meta, shard.zip_meta) if file))
        is_plain = len(paths) == 1 or paths[0] in self.entries or not self._entry(paths[1])
        named = None if is_plain else (shard.compression or "").partition(":")[0]
        path, compression = paths[0 if is_plain else 1], "gzip" if named == "gz" else named
        if shard.format == "mds":
            return replace(self.file(path, "mds", compression), folder=folder, shard=shard)
        if shard.format == "json" and compression in (None, *COMPRESSION_OF.values()):
            return replace(self.file(path, "jsonl", compression), folder=folder)
        problem = (
            f"mosaicml-streaming's shards of the format {shard.format!r:.40} ({named or 'plain':.40}) are not read"
        )
        remedy = "Write them with MDSWriter, or with JSONWriter and zstd, gz, bz2 or no compression."
        raise FileError(problem, remedy, kind="unknown_encoding").at(self._index(folder))

    def _manifest(self, path: str, shape: type[T]) -> T:
        file = self.file(path, "json")
        try:
            return msgspec.json.decode(read_range(file, 0, file.size, self.store.options), type=shape)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
            problem = f"the list of the dataset's files is damaged ({error})"
            raise FileError(problem, "Download or write the dataset again.", kind="bad_index").at(file) from None

    def _entry(self, path: str) -> Entry | None:
        entry = self.entries.get(path)
        return entry if entry and entry.size is not None else self.store.entry(path)

    def file(self, path: str, format: str, compression: str | None = None) -> DataFile:
        entry = self._entry(path)
        self._taken.add(path)
        file = self.store.file(path, entry or Entry(path, is_folder=False), format)
        if entry is None:
            raise FileError("the file is missing", "Download or write the dataset again.", kind="missing_file").at(file)
        file.compression, file.unit = compression, FORMATS[format].unit
        return file
