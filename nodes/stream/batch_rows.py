"""Steps for a chain that runs on its own, without the builder's lanes and ranks."""

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.window import Window
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.position import Position


class BatchRows(Window[Row, Step]):
    """Takes `batch_size` rows for each step."""

    takes, gives = Row, Step
    stands_for_batcher = True

    def __init__(self, source: BaseNode[Row], batch_size: int) -> None:
        super().__init__(source, batch_size)

    def cut(self, items: list[Row], skip: int, last: bool) -> tuple[list[Step], int]:
        number, self.mark = self.mark, self.mark + 1
        first = number * self.wanted
        return [Step(items, list(range(first, first + len(items))), number, items[0].epoch, Position())], len(items)
