"""Parsing JSON records."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, TypedDict

import msgspec
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.records.each import each_record
from tokenloom.nodes.io.records.json_text import check_depth, parse_leniently
from tokenloom.schemas.items import Packed, RawRecords, Records
from tokenloom.schemas.options.common import ReadOptions


class Parse(Map[RawRecords, Records]):
    """Parses the records that are bytes of JSON and passes on the others. `fields` spares decoding the rest."""

    takes, gives = RawRecords, Records
    costly = False  # It holds the GIL throughout, so in a worker it would only keep the tokenizer waiting.

    def __init__(
        self,
        source: BaseNode[RawRecords],
        fields: Sequence[str] | None = None,
        max_depth: int = ReadOptions.max_json_depth,
        optional: Sequence[str] = (),
    ) -> None:
        super().__init__(source)
        self._max_depth, self._some_fields = max_depth, fields is not None
        self._optional = frozenset(optional)
        shape = TypedDict("Fields", dict.fromkeys(fields, Any), total=False) if fields else Any  # type: ignore[operator]
        decoder = msgspec.json.Decoder(shape)
        self._decode, self._decode_lines = decoder.decode, decoder.decode_lines

    def apply(self, item: RawRecords) -> Records:
        values = item.values
        kinds = {dict if values.dtype else bytes} if isinstance(values, Packed) else set(map(type, values))
        if bytes not in kinds:
            return Records(values, item.origins, item.epoch)
        if self._some_fields and len(kinds) == 1:
            # Only a block with a fault needs Python for each record.
            with suppress(TypeError, msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
                records = self._decode_all(values)
                if not any(map(self._optional.issuperset, records)):
                    return Records(records, item.origins, item.epoch)
        return each_record(item, self._parse)

    def _decode_all(self, values: Sequence[bytes]) -> list[Any]:
        at_once = isinstance(values, Packed) and _are_lines_in_braces(values) and self._decode_lines(values.data)
        return at_once if at_once and len(at_once) == len(values) else list(map(self._decode, values))

    def _parse(self, raw: Any) -> Any:
        if not isinstance(raw, bytes):
            return raw
        if not self._some_fields:
            check_depth(raw, self._max_depth)
        try:
            record = self._decode(raw)
        except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
            record = None
        # A record with no needed field is parsed whole, so that the message can list those it has.
        if not record or (self._optional and isinstance(record, dict) and self._optional.issuperset(record)):
            return parse_leniently(raw, self._max_depth)
        return record


def _are_lines_in_braces(values: Packed) -> bool:
    """`decode_lines` heeds no line ends. But no JSON value holds "}", a line end and "{", so none can span these."""
    text, offsets = values.arrays()
    if values.lengths.min(initial=3) < 3:
        return False
    ends = offsets[1:] - 1
    lasts = text[ends - 1 - (text[ends - 1] == ord("\r"))]
    return bool(((text[offsets[:-1]] == ord("{")) & (lasts == ord("}")) & (text[ends] == ord("\n"))).all())
