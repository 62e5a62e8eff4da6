"""From chats with placeholders to rows whose items are named but not yet read."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.chat.encoder import ChatEncoder
from tokenloom.nodes.chat.forms import chat_of, id_of
from tokenloom.nodes.chat.limits import within_limits
from tokenloom.nodes.chat.span_tokenizer import Example, Rendered
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.media.placeholders import Placeholders, Run
from tokenloom.nodes.records.conform import RecordSchema
from tokenloom.nodes.records.each import DROP, each_record
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Records, Row, RowBlock
from tokenloom.schemas.options.modality import Modality
from tokenloom.schemas.options.multimodal import MultimodalOptions
from tokenloom.schemas.records.multimodal import task_record


class _CutChat(NamedTuple):
    pieces: list[Rendered]
    between: list[Modality]
    fields: dict[str, Any]


class MultimodalRows(Map[Records, RowBlock]):
    """A row has "input_ids", "loss" and "id"; "items", a list for each modality; and "tasks", a value for each."""

    takes, gives = Records, RowBlock

    def __init__(self, source: BaseNode[Records], chats: ChatEncoder, options: MultimodalOptions) -> None:
        super().__init__(source)
        self._chats, self._options = chats, options
        self._placeholders = Placeholders(options.modalities)
        self._tasks = RecordSchema(task_record(options.tasks))

    def apply(self, item: Records) -> RowBlock:
        cut = each_record(item, self._cut)
        pieces = iter(self._chats.tokenize([piece for chat in cut.values for piece in chat.pieces]))
        joined = [(*self._placeholders.join(pieces, chat.between), chat.fields) for chat in cut.values]
        kept = each_record(Records(joined, cut.origins, item.epoch), lambda parts: self._limited(*parts))
        pairs = zip(kept.values, kept.origins, strict=True)
        rows = [Row(fields, [place], len(fields["input_ids"]), item.epoch) for fields, place in pairs]
        return RowBlock(rows, item.epoch)

    def _cut(self, record: Any) -> _CutChat:
        record = {"messages": record} if isinstance(record, list) else record
        tasks = self._tasks.one(record)
        pieces, between = self._placeholders.cut(self._chats.render(chat_of(record)))
        wanted = Counter(modality.name for modality in between)
        items = {each.name: _items_of(record, each, wanted[each.name]) for each in self._options.modalities}
        return _CutChat(pieces, between, {"id": id_of(record), "items": items, "tasks": tasks})

    def _limited(self, example: Example, runs: list[Run], fields: dict[str, Any]) -> Any:
        limit = self._options.seq_len
        cut_at = next((run.start for run in runs if run.start < limit < run.stop), limit)
        for ids, loss in within_limits([example], self._options, cut_at):
            left = Counter(run.modality.name for run in runs if run.stop <= cut_at)
            count("cut/items", len(runs) - left.total())
            items = {name: items[: left[name]] for name, items in fields["items"].items()}
            return fields | {"input_ids": ids, "loss": loss, "items": items}
        return DROP


def _items_of(record: dict[str, Any], modality: Modality, wanted: int) -> list[Any]:
    """A lone item, as in a column of clips, counts as a list of one."""
    key = modality.data_key
    value = record.get(key)
    items = [] if value is None else list(value) if isinstance(value, list | tuple | np.ndarray) else [value]
    if len(items) != wanted:
        held = f'"{key}" lists {len(items)}' if key in record else f'there is no field "{key}"'
        problem = f"the rendered chat has {wanted} of the placeholder {modality.token}, but {held}"
        remedy = "Each item needs one placeholder. Mend the record, or check the modality's token and data_key."
        raise RecordError(problem, remedy, kind="placeholder_count", field=key)
    return items
