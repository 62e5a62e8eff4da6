"""Steps for a chain that runs on its own, without the builder's lanes and ranks."""

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.window import Window
from tokenloom.schemas.items import Row, Step


class BatchRows(Window[Row, Step]):
    takes, gives = Row, Step

    def __init__(self, source: BaseNode[Row], batch_size: int) -> None:
        super().__init__(source, batch_size)

    def cut(self, items: list[Row], skip: int, last: bool) -> tuple[list[Step], int]:
        number, self.mark = self.mark, self.mark + 1
        first = number * self.wanted
        return [Step(items, list(range(first, first + len(items))), number, items[0].epoch, {})], len(items)
