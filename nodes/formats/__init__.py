"""One file format per module."""

from tokenloom.nodes.formats.arrow import Arrow
from tokenloom.nodes.formats.base import Format
from tokenloom.nodes.formats.json_file import JsonFile
from tokenloom.nodes.formats.jsonl import JsonLines
from tokenloom.nodes.formats.mds import Mds
from tokenloom.nodes.formats.megatron import Megatron
from tokenloom.nodes.formats.parquet import Parquet

FORMATS: dict[str, Format] = {
    "jsonl": JsonLines(),
    "json": JsonFile(),
    "parquet": Parquet(),
    "arrow": Arrow(),
    "mds": Mds(),
    "megatron": Megatron(),
}
