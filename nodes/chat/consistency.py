"""The mean of the pairs' consistency scores."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from tokenloom.nodes.chat.forms import consistency_of
from tokenloom.nodes.core.ledger import Ledger, Unreported
from tokenloom.nodes.records.each import each_record
from tokenloom.schemas.errors import DataError
from tokenloom.schemas.items import Records

_KEY = "consistency_mean"


class MeanConsistency:
    """Reads all the records when it is first called, unless a loaded state has put the mean in `kept`."""

    def __init__(self, blocks: Callable[[], Iterable[Records]], kept: dict[str, Any]) -> None:
        self._blocks, self._kept = blocks, kept

    def __call__(self) -> float:
        if _KEY not in self._kept:
            with Ledger(Unreported()):
                found = (score for block in self._blocks() for score in each_record(block, consistency_of).values)
                scores = [score for score in found if score is not None]
            if not scores:
                remedy = "Add that field, or pass consistency=None."
                raise DataError('no pair has a "consistency"', remedy, kind="missing_field", field="consistency")
            self._kept[_KEY] = math.fsum(scores) / len(scores)
        return float(self._kept[_KEY])
