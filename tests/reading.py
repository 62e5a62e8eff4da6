"""Reading files through the input layer alone, with no tokenizer or packer after it."""

from dataclasses import replace

from helpers import plain

from tokenloom.nodes.core.ledger import Ledger, Policy
from tokenloom.nodes.io.sources.records import records_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.reading import Reading


def source_of(data, reading=None, block_bytes=None, **options):
    source = Source("data", Options(data, batch_size=1, **{"shuffle": False, **options}), reading=reading or Reading())
    source.reading = replace(source.reading, block_bytes=block_bytes or source.reading.block_bytes)
    return source


def read(data, reading=None, **options):
    """Every record, in plain form."""
    return [plain(value) for block in records_of(source_of(data, reading, **options)) for value in block.values]


def positions(data, reading=None, **options):
    blocks = records_of(source_of(data, reading, **options))
    return [file.locate(position) for block in blocks for file, position in block.origins]


def read_skipping(data, reading=None, **options):
    """The good records, and what was counted."""
    with Ledger(Policy("skip", max_errors=10**6)) as ledger:
        return read(data, reading, **options), dict(ledger.counts)
