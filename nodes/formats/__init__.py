"""One file format per module."""

from tokenloom.nodes.formats.arrow import Arrow
from tokenloom.nodes.formats.base import Format
from tokenloom.nodes.formats.json_file import JsonFile
from tokenloom.nodes.formats.jsonl import JsonLines
from tokenloom.nodes.formats.mds import Mds
from tokenloom.nodes.formats.megatron import Megatron
from tokenloom.nodes.formats.parquet import Parquet
from tokenloom.nodes.formats.separated import Separated
from tokenloom.nodes.formats.text import Text
from tokenloom.nodes.formats.tokens import Tokens

FORMATS: dict[str, Format] = {
    "jsonl": JsonLines(),
    "json": JsonFile(),
    "text": Text(),
    "csv": Separated(",;\t"),
    "tsv": Separated("\t,;"),
    "parquet": Parquet(),
    "arrow": Arrow(),
    "mds": Mds(),
    "megatron": Megatron(),
    "bin": Tokens(),
    "npy": Tokens(),
}
