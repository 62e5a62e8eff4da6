"""The files that an earlier reading divided into other records than today's does."""

from typing import Any

from tokenloom.nodes.io.formats.jsonl import holds_records_under_a_key
from tokenloom.nodes.io.formats.megatron import MegatronTable
from tokenloom.nodes.io.formats.token_delimiter import Delimiter, delimiter_of
from tokenloom.nodes.io.formats.token_header import header_of
from tokenloom.nodes.io.read.text_start import start_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.files import DataFile


def has_other_records(source: Source[Any], file: DataFile, reading: int) -> bool:
    """Whether that reading divided the file in another way. Format 1 has no checksum that would tell."""
    if reading < 3 and file.format in ("bin", "npy") and (eos := source.reading.eos_id) is not None:
        is_flat = header_of(file, source.options).row_length is None
        return is_flat and delimiter_of(file, source.reading) != Delimiter(eos, False)
    if reading < 3 and ("separator" in file.meta or _has_records_under_a_key(source, file)):
        return True
    if reading > 1:
        return False
    if file.format == "megatron":
        return MegatronTable(file, source.reading).by_sequence
    by_lines = file.format in ("jsonl", "csv", "tsv") or (file.format == "text" and source.options.text_unit != "file")
    return by_lines and start_of(file, source.options).ends_lines_in_cr


def _has_records_under_a_key(source: Source[Any], file: DataFile) -> bool:
    is_one_value = file.format in ("json", "jsonl") and start_of(file, source.options).is_one_value
    return is_one_value and holds_records_under_a_key(file, source.reading)


def may_have_skipped_rows(source: Source[Any], file: DataFile, reading: int) -> bool:
    """Reading 1 took a row for broken where a space came before a quoted value."""
    return reading == 1 and file.format in ("csv", "tsv") and source.options.on_error != "raise"
