"""All that a loader knows of where it is, as one value that it replaces whole."""

from typing import Literal, NamedTuple

from tokenloom.graphs.builder.assembly import Assembly
from tokenloom.nodes.stream.layout import Budget
from tokenloom.schemas.position import Position

Phase = Literal["start", "loaded", "behind", "midway", "ending"]
"""How the loader came to its position, which decides what the next `iter()` or `set_epoch()` does.

"start": no batch of this pass has been handed out.
"loaded": the same, but a state or a skip gave the position, so `set_epoch` leaves it alone in its own epoch.
"behind": it is loaded, and `set_epoch` has named an epoch that it has finished. The next pass is empty.
"midway": the last batch was not the last of its epoch. A finite loader's next `iter()` goes to the next epoch.
"ending": the last batch ended its epoch. The position is in the next, but `loader.epoch` is not yet.
"""


class Standing(NamedTuple):
    assembly: Assembly
    position: Position
    budget: Budget
    phase: Phase = "start"
    reader: object = None
    """Stands for the `iter()` that took the last batch."""
    error: Exception | None = None
    """That of the last `next()`, which is raised again until the loader is moved."""

    @staticmethod
    def at(assembly: Assembly, position: Position | None = None) -> "Standing":
        """A loaded position, or else the start of the run."""
        start = Position.start(assembly.chains.layout.own_lanes)
        return Standing(assembly, position or start, assembly.lane_maker.budget, "loaded" if position else "start")

    @property
    def is_spent(self) -> bool:
        if self.budget.max_tokens is None:
            return False
        return self.budget.is_spent(self.position.tokens, self.assembly.chains.layout, self.assembly.chains.epochs)

    def at_epoch(self, epoch: int) -> "Standing":
        """As `set_epoch` leaves a finite loader."""
        if self.phase in ("loaded", "behind") and epoch <= self.position.epoch:
            return self._replace(phase="behind" if epoch < self.position.epoch else "loaded")
        return Standing(self.assembly, self.position.at_epoch(epoch, self.assembly.chains.epochs.rewind), self.budget)

    def after(self, position: Position) -> "Standing":
        """Once the step that leads there is consumed."""
        return Standing(
            self.assembly, position, self.budget, "midway" if position.epoch_row else "ending", self.reader, self.error
        )
