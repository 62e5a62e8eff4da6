"""Every file format, by the name that `DataFile.format` holds, with the suffixes that tell it."""

from tokenloom.nodes.io.formats.arrow import ArrowTable
from tokenloom.nodes.io.formats.base import Format
from tokenloom.nodes.io.formats.indexed import Indexed
from tokenloom.nodes.io.formats.json_file import JsonFile, JsonLines
from tokenloom.nodes.io.formats.mds import MdsTable
from tokenloom.nodes.io.formats.megatron import MegatronTable
from tokenloom.nodes.io.formats.memory import MemoryTable
from tokenloom.nodes.io.formats.parquet import Parquet
from tokenloom.nodes.io.formats.separated import Separated
from tokenloom.nodes.io.formats.text import Text
from tokenloom.nodes.io.formats.tokens import Tokens

FORMATS: dict[str, Format] = {
    "jsonl": JsonLines("jsonl", "ndjson", "jsonlines"),
    "json": JsonFile("json"),
    "text": Text("txt", "text"),
    "csv": Separated("csv", separators=",;\t"),
    "tsv": Separated("tsv", separators="\t,;"),
    "parquet": Parquet("parquet", "pq"),
    "arrow": Indexed(ArrowTable, "arrow", "feather"),
    "mds": Indexed(MdsTable, "mds"),
    "megatron": Indexed(MegatronTable),
    "bin": Tokens("bin"),
    "npy": Tokens("npy"),
    "memory": Indexed(MemoryTable),
}
