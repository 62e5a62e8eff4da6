"""From chats with placeholders to rows whose items are named but not yet read."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration, Once
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.io.records.conform import RecordSchema
from tokenloom.nodes.io.records.each import DROP, each_record
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.chat.base import ChatNode, cut_before_items, within_limits
from tokenloom.nodes.steps.chat.plain_text import JoinedEncoder
from tokenloom.nodes.steps.chat.reader import Task
from tokenloom.nodes.steps.chat.record_fields import id_of
from tokenloom.nodes.steps.chat.span_tokenizer import Example, Rendered
from tokenloom.nodes.steps.media.files import reading_from
from tokenloom.nodes.steps.media.items import measure_of
from tokenloom.nodes.steps.media.root import Roots
from tokenloom.nodes.steps.tokens.spelt import any_of
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.files import Place
from tokenloom.schemas.form import Form
from tokenloom.schemas.items import Records
from tokenloom.schemas.options.multimodal import Modalities, Modality
from tokenloom.schemas.records.chat import task_record
from tokenloom.schemas.rows import Row, RowBlock


class Run(NamedTuple):
    """The positions that one item takes."""

    modality: Modality
    start: int
    stop: int


class Placeholders:
    """Cuts a rendered chat at its placeholders, and joins its pieces' ids around their runs."""

    def __init__(self, modalities: Sequence[Modality]) -> None:
        self._by_token = {modality.token: modality for modality in modalities}
        self._pattern = any_of(self._by_token)

    def cut(self, chat: Rendered) -> tuple[list[Rendered], list[Modality]]:
        """The texts before, between and after the placeholders, and each placeholder's modality."""
        found = list(self._pattern.finditer(chat.text))
        edges = [0, *(edge for match in found for edge in match.span()), len(chat.text)]
        pieces = [_piece(chat, start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]
        return pieces, [self._by_token[match[0]] for match in found]

    def join(self, pieces: Iterator[Example], between: Sequence[tuple[Modality, int]]) -> tuple[Example, list[Run]]:
        """Takes one chat's pieces from the iterator. `between` has each run's modality and width."""
        parts, runs, at = [next(pieces)], [], 0
        for modality, width in between:
            start = at + len(parts[-1].ids)
            at = start + width
            runs.append(Run(modality, start, at))
            parts += [Example(np.full(width, modality.token_id, np.int32), np.zeros(width, np.bool_)), next(pieces)]
        ids, loss = zip(*parts, strict=True)
        return Example(np.concatenate(ids), np.concatenate(loss)), runs


def _piece(chat: Rendered, start: int, stop: int) -> Rendered:
    low, high = bisect_right(chat.spans, start, key=itemgetter(1)), bisect_left(chat.spans, stop, key=itemgetter(0))
    spans = [(max(first, start) - start, min(last, stop) - start) for first, last in chat.spans[low:high]]
    return Rendered(chat.text[start:stop], spans)


class _CutChat(NamedTuple):
    whole: Rendered
    pieces: list[Rendered]
    between: list[tuple[Modality, int]]
    fields: dict[str, Any]


class MultimodalRows(ChatNode[RowBlock]):
    """A row has "input_ids", "loss" and "id"; "items" and "widths", lists by modality; and "tasks", by column."""

    gives = RowBlock

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        *arguments: Any,
        modalities: Modalities,
        tasks: Sequence[str] = (),
        overlong: Literal["drop", "truncate", "error"] = "truncate",
        sources: Mapping[str, Source[Any]] | None = None,
        media_root: Any = None,
        once: Once | None = None,
        **keywords: Any,
    ) -> None:
        self.placeholders = [modality.token for modality in modalities]
        self.task = Task(media=True, own_fields={*tasks, *(modality.data_key for modality in modalities)})
        super().__init__(source, *arguments, overlong=overlong, once=once, **keywords)
        self._modalities, self._placeholders = modalities, Placeholders(modalities)
        self._tasks = RecordSchema(task_record(tuple(tasks)))
        # A processor takes long to load, so all lanes use one.
        self._measures = {each.name: (once or Once())(measure_of, each) for each in modalities}
        reads_items = not all(isinstance(each.token_width, int) for each in modalities)
        self._roots = Roots(sources, media_root) if sources and reads_items else None

    @classmethod
    def declare(cls, modalities: Modalities) -> Declaration:  # type: ignore[override]
        widths = {each.name: "a function" if callable(each.token_width) else each.token_width for each in modalities}
        shapes = [[each.name, each.token, each.data_key, widths[each.name], each.token_id] for each in modalities]
        return Declaration(form=Form(modalities=tuple(modalities)), fingerprint={"modalities": shapes})

    def apply(self, item: Records) -> RowBlock:
        placed = Records(list(zip(item.values, item.origins, strict=True)), item.origins, item.epoch)
        cut = each_record(placed, lambda pair: self._cut(*pair))
        pieces = iter(self.chats.tokenize([piece for chat in cut.values for piece in chat.pieces]))
        joined = [(*self._joined(pieces, chat), chat.fields) for chat in cut.values]
        kept = each_record(Records(joined, cut.origins, item.epoch), lambda parts: self._limited(*parts))
        pairs = zip(kept.values, kept.origins.singly(), strict=True)
        rows = [Row(fields, origin, len(fields["input_ids"]), item.epoch) for fields, origin in pairs]
        return RowBlock(rows, item.epoch)

    def _joined(self, pieces: Iterator[Example], chat: _CutChat) -> tuple[Example, list[Run]]:
        own = list(islice(pieces, len(chat.pieces)))
        if isinstance(self.chats, JoinedEncoder):
            own[0] = self.chats.started(own[0])
            own[-1] = self.chats.ended(own[-1], chat.whole)
        return self._placeholders.join(iter(own), chat.between)

    def _cut(self, record: Any, place: Place) -> Any:
        record = {"messages": record} if isinstance(record, list) else record
        tasks = self._tasks.one(record)
        if not (chats := self.reader.chats(record)):
            return DROP
        whole = self.chats.render(chats[0])
        pieces, between = self._placeholders.cut(whole)
        wanted = Counter(modality.name for modality in between)
        items = {each.name: _items_of(record, each, wanted[each.name]) for each in self._modalities}
        with reading_from(self._roots.of(place[0])) if self._roots else nullcontext():
            widths = {name: map(self._measures[name], own) for name, own in items.items()}
            runs = [(modality, next(widths[modality.name])) for modality in between]
        return _CutChat(whole, pieces, runs, {"id": id_of(record), "items": items, "tasks": tasks})

    def _limited(self, example: Example, runs: list[Run], fields: dict[str, Any]) -> Any:
        cut_at = cut_before_items([run[1:] for run in runs], self.limits.seq_len)
        for ids, loss in within_limits([example], self.limits, cut_at):
            left = [run for run in runs if run.stop <= cut_at]
            count("cut/items", len(runs) - len(left))
            widths = {
                name: [run.stop - run.start for run in left if run.modality.name == name] for name in self._measures
            }
            items = {name: items[: len(widths[name])] for name, items in fields["items"].items()}
            return fields | {"input_ids": ids, "loss": loss, "items": items, "widths": widths}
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
