"""Reading the records that Indices chose."""

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import reject
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.sources.source import Source
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.items import Places, Records
from tokenloom.schemas.options.common import Options


class Fetch(Map[Places, Records]):
    takes, gives = Places, Records

    def __init__(self, source: BaseNode[Places], data: Source[Options]) -> None:
        super().__init__(source)
        self._data = data

    def apply(self, item: Places) -> Records:
        records, kept = self._data.index.fetch(item.origins), []
        for number, record in enumerate(records):
            if isinstance(record, RecordError):
                reject(record)
            else:
                kept.append(number)
        if len(kept) == len(records):
            return Records(records, item.origins, item.epoch)
        return Records([records[number] for number in kept], item.origins.take(kept), item.epoch)
