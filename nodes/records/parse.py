"""Parsing JSON records."""

from collections.abc import Sequence
from typing import Any, TypedDict

import msgspec
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.node import Map
from tokenloom.nodes.records.each import each_record
from tokenloom.nodes.records.json_text import check_depth, parse_leniently
from tokenloom.schemas.items import RawRecords, Records
from tokenloom.schemas.options.common import ReadOptions


class Parse(Map[RawRecords, Records]):
    """Parses the records that are bytes of JSON and passes on the others. `fields` spares decoding the rest."""

    takes, gives = RawRecords, Records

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
        self._decode = msgspec.json.Decoder(shape).decode

    def apply(self, item: RawRecords) -> Records:
        return each_record(item, self._parse)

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
