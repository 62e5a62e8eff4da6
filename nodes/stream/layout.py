"""How the stream is divided: among lanes and ranks, and into epochs."""

import math
from dataclasses import dataclass, replace

from tokenloom.schemas.ramp import Ramp


@dataclass(frozen=True)
class Layout:
    """Global row g comes from lane `g % lanes` and goes to rank `g % world_size`."""

    batch_size: int
    rank: int = 0
    world_size: int = 1
    lanes: int = 1
    together: int = 1
    """How many consecutive rows of a lane count as one g, and so stay on one rank."""
    ramp: Ramp | None = None
    """What `batch_size` follows, if it changes over the run."""

    def at(self, tokens: int) -> "Layout":
        """That of the step that follows so many tokens."""
        return replace(self, batch_size=self.ramp.at(tokens)) if self.ramp else self

    @property
    def stride(self) -> int:
        """This rank's lanes hold every `stride`th global row."""
        return math.gcd(self.lanes, self.world_size)

    @property
    def own_lanes(self) -> range:
        return range(self.rank % self.stride, self.lanes, self.stride)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def global_sizes(self) -> Ramp:
        return (self.ramp or Ramp(((0, self.batch_size),))).times(self.world_size)


@dataclass(frozen=True)
class Epochs:
    rewind: bool = True
    """Whether each epoch starts the sources again. Otherwise they repeat by themselves, and never end."""
    size: int | None = None
    drop_last: bool = False

    @property
    def finite(self) -> bool:
        return self.rewind or self.size is not None

    def cut(self, rows: int) -> int:
        """How many an epoch has, if the stream has that many."""
        return min(rows, self.size or rows)


@dataclass(frozen=True)
class Budget:
    """The run's tokens, counted as rows times `row_tokens`."""

    row_tokens: int = 0
    max_tokens: int | None = None

    def rows_left(self, tokens: int, together: int) -> float:
        """After so many tokens. The last row may pass the budget."""
        if self.max_tokens is None:
            return math.inf
        return max(0, -((tokens - self.max_tokens) // (self.row_tokens * together))) * together

    def is_spent(self, tokens: int, layout: Layout, epochs: Epochs) -> bool:
        """Whether it has no step left after so many tokens."""
        return self.rows_left(tokens, layout.together) < (layout.at(tokens).global_batch if epochs.drop_last else 1)
