"""The parts that we read of the files that describe a dataset."""

from typing import Annotated

from msgspec import Meta, Struct, field

Count = Annotated[int, Meta(ge=0, lt=1 << 48)]
Inside = Annotated[str, Meta(pattern=r"(?s)^(?!/)(?!(.*/)?\.\.(/|$))[^\x00]+$")]
"""A relative path that cannot leave the dataset's folder."""


class MdsFile(Struct):
    basename: Inside
    bytes: Count


class MdsShard(Struct):
    samples: Count
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[Count | None]
    raw_data: MdsFile
    zip_data: MdsFile | None = None
    compression: str | None = None

    def __post_init__(self) -> None:
        if not len(self.column_names) == len(self.column_encodings) == len(self.column_sizes):
            raise ValueError("the columns' names, encodings and sizes differ in number")
        if 4 * self.samples > self.raw_data.bytes:
            raise ValueError("a shard has more samples than its bytes can hold")

    @property
    def names(self) -> list[str]:
        return [file.basename for file in (self.raw_data, self.zip_data) if file]


class MdsIndex(Struct):
    shards: list[MdsShard]


class ArrowFile(Struct):
    filename: Inside


class SavedDataset(Struct):
    files: list[ArrowFile] = field(name="_data_files")


class DatasetDict(Struct):
    splits: list[Inside]
