"""The user's own functions of a parsed record."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.ledger import count, uncounted
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.io.records.each import DROP, each_record
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.items import Records
from tokenloom.schemas.plain import differ, plain

_RECORDS_TRIED_TWICE = 256


class Transform(Map[Records, Records]):
    """Replaces each record by the function's result. It must give the same result on every run and rank."""

    takes = gives = Records

    def __init__(self, source: BaseNode[Records], function: Callable[[Any], Any]) -> None:
        super().__init__(source)
        self.function, self._tried = function, False

    def apply(self, item: Records) -> Records:
        if self._tried or not item.values:
            return each_record(item, self.result_for)
        self._tried = True
        # The function may change its record. The second try comes last, so that it cannot change the first.
        copies = deepcopy(item.values[:_RECORDS_TRIED_TWICE])
        results = each_record(item, self.result_for)
        with uncounted(silent=True):
            again = each_record(Records(copies, item.origins[: len(copies)], item.epoch), self.result_for)
        tried = set(item.origins[: len(copies)])
        kept = sum(place in tried for place in results.origins)
        if results.origins[:kept] != again.origins or differ(plain(results.values[:kept]), plain(again.values)):
            name = type(self).__name__.lower()
            raise OptionError(
                f"The {name} gave other results for the same records on a second try. Ranks would then disagree "
                "on the rows, and a resume would differ. Make it depend on the record alone: use a hash of the "
                "record, or a step with nodes.random_for."
            )
        return results

    def result_for(self, record: Any) -> Any:
        return self.function(record)


class Filter(Transform):
    """Keeps the records for which the function is true."""

    def result_for(self, record: Any) -> Any:
        if self.function(record):
            return record
        count("dropped/filter")
        return DROP
