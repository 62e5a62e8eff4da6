"""The files that an earlier reading divided into other records than today's does."""

from typing import Any

from tokenloom.nodes.io.formats.json_file import keys_of_records
from tokenloom.nodes.io.formats.megatron import MegatronTable
from tokenloom.nodes.io.formats.token_delimiter import Delimiter, delimiter_of
from tokenloom.nodes.io.formats.token_header import header_of
from tokenloom.nodes.io.read.text import TextFile
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.files import DataFile


def has_other_records(source: Source[Any], file: DataFile, reading: int) -> bool:
    """Whether that reading divided the file in another way. Format 1 has no checksum that would tell."""
    if reading < 3 and file.format in ("bin", "npy") and (eos := source.reading.eos_id) is not None:
        is_flat = header_of(file, source.options).row_length is None
        return is_flat and delimiter_of(file, source.reading) != Delimiter(eos, False)
    text = TextFile(file, source.reading)
    if reading < 3 and (file.separator or (file.format in ("json", "jsonl") and keys_of_records(text))):
        return True
    if reading > 1:
        return False
    if file.format == "megatron":
        return MegatronTable(file, source.reading).by_sequence
    by_lines = file.format in ("jsonl", "csv", "tsv") or (file.format == "text" and source.options.text_unit != "file")
    return by_lines and text.encoding.ends_lines_in_cr


def may_have_skipped_rows(source: Source[Any], file: DataFile, reading: int) -> bool:
    """Reading 1 took a row for broken where a space came before a quoted value."""
    return reading == 1 and file.format in ("csv", "tsv") and source.options.on_error != "raise"
