"""The user's own functions of a parsed record."""

from collections.abc import Callable
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.records.each import DROP, each_record
from tokenloom.schemas.items import Records


class Transform(Map[Records, Records]):
    """Replaces each record by the function's result. It must give the same result on every run and rank."""

    takes = gives = Records

    def __init__(self, source: BaseNode[Records], function: Callable[[Any], Any]) -> None:
        super().__init__(source)
        self.function = function

    def apply(self, item: Records) -> Records:
        return each_record(item, self.function)


class Filter(Transform):
    """Keeps the records for which the function is true."""

    def apply(self, item: Records) -> Records:
        return each_record(item, self._keep)

    def _keep(self, record: Any) -> Any:
        if self.function(record):
            return record
        count("dropped/filter")
        return DROP
