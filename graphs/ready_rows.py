"""What `context` and `mlm` share: telling ready rows from raw documents, and shuffling the rows cut from those."""

from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.graphs.chains import records_of
from tokenloom.nodes.core.ledger import Ledger, Unreported
from tokenloom.nodes.formats import FORMATS
from tokenloom.nodes.pack.shuffle_rows import ShuffleRows
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.storage.reading import Reading
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.items import Row
from tokenloom.schemas.options.context import DomainOptions
from tokenloom.schemas.records.fields import top_level

# The first batch, and a resume, wait until these rows are tokenized, so they are a small part of the window.
_WINDOW_BYTES_PER_TOKEN = 64
_FEWEST_ROWS, _MOST_ROWS = 16, 4096


def reading_of(options: DomainOptions, encoder: Encoder | None, *columns: str) -> Reading:
    fields = ("token_ids", *columns, *top_level(options.text_field, "input_ids"))
    return Reading(fields=fields, eos_id=encoder.eos_id if encoder else None)


def ready_tokens(source: Source[DomainOptions]) -> int | None:
    """`seq_len` if the source's records are rows already, as `build` asks. None if they are raw documents."""
    if "token_ids" not in _columns(source):
        return None
    if source.options.min_length:
        raise OptionError(
            f"min_length is for raw documents, but source {source.name!r} has ready rows. Use a filter instead."
        )
    return source.options.seq_len


def _columns(source: Source[DomainOptions]) -> Any:
    if source.has_index and not source.options.transform:
        return FORMATS[source.files[0].format].table(source.files[0], source.reading).columns
    with Ledger(Unreported()):
        records = (record for block in records_of(source) for record in block.values)
        return next((record for record in records if isinstance(record, dict)), ())


def shuffled(rows: BaseNode[Row], source: Source[DomainOptions]) -> BaseNode[Row]:
    """Spreads out the rows of one long document."""
    options, key = source.options, source.shuffle_key("cut rows")
    held = options.shuffle_window // (_WINDOW_BYTES_PER_TOKEN * options.seq_len * options.lane_count)
    return rows if key is None else ShuffleRows(rows, min(max(held, _FEWEST_ROWS), _MOST_ROWS), key)
