"""One file format per module."""

from tokenloom.nodes.formats.base import Format
from tokenloom.nodes.formats.jsonl import JsonLines

FORMATS: dict[str, Format] = {"jsonl": JsonLines()}
