"""Counting a run's batches and optimizer steps by arithmetic, whatever schedules their sizes follow."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom.graphs.builder.lanes import LaneMaker
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.ramp import NEVER, Ramp

_ONE = Ramp.of(1)


class Reached(NamedTuple):
    steps: int = 0
    """Optimizer steps."""
    batches: int = 0
    """With those that are skipped, as `info.step` counts."""
    tokens: int = 0
    rows: int = 0
    skipped_rows: int = 0
    """Among those."""


@dataclass(frozen=True)
class Stepping:
    sizes: Ramp
    """The rows in a batch, over all ranks."""
    row_tokens: int
    drop_last: bool
    accumulate: Ramp = _ONE
    skipped: Sequence[int] = ()

    @staticmethod
    def of(maker: LaneMaker, accumulate: Ramp = _ONE, skipped: Sequence[int] = ()) -> "Stepping":
        chains = maker.chains
        if not (maker.budget.row_tokens or accumulate.constant):
            raise OptionError("A schedule of accumulate counts rows times seq_len, and this graph has no seq_len.")
        return Stepping(
            chains.layout.global_sizes, maker.budget.row_tokens, chains.epochs.drop_last, accumulate, skipped
        )

    def batches(self, rows: int, tokens: int = 0) -> int:
        """In an epoch of so many rows, which begins after so many tokens."""
        return self.through(Reached(tokens=tokens), rows).batches

    def through(self, at: Reached, rows: int, last_step: int = NEVER) -> Reached:
        """The rest of an epoch, which has so many rows left, or its part up to that optimizer step."""
        end = at.rows + rows
        while at.steps < last_step:
            at = self._past_skipped(at, end)
            size, group = self.sizes.at(at.tokens), self.accumulate.at(at.tokens)
            tokens = size * self.row_tokens
            batches = min(self.sizes.steps_to_change(at.tokens, tokens), (end - at.rows) // size, self._to_skip(at))
            if steps := min(batches // group, self.accumulate.steps_to_change(at.tokens, group * tokens)):
                steps = min(steps, last_step - at.steps)
                at = self._moved(at, steps, steps * group, steps * group * size)
                continue
            start = at
            for _ in range(group):
                at = self._past_a_batch(self._past_skipped(at, end), end)
            if at == start:
                break
            at = at._replace(steps=at.steps + 1)
        return at

    def over_epochs(self, epoch_rows: int, rows: int) -> Reached:
        """A run of so many rows. Those that `drop_last` drops are not among them."""
        at = Reached()
        while (after := self.through(at, min(epoch_rows, rows - at.rows))) != at:
            steps, batches, tokens, used, _ = (new - old for new, old in zip(after, at, strict=True))
            change = min(self.sizes.next_change(at.tokens), self.accumulate.next_change(at.tokens))
            alike = min((rows - at.rows) // used, (change - at.tokens) // max(1, tokens), self._to_skip(at) // batches)
            at = self._moved(at, alike * steps, alike * batches, alike * used) if alike else after
        return at

    def _moved(self, at: Reached, steps: int, batches: int, rows: int) -> Reached:
        tokens = at.tokens + rows * self.row_tokens
        return Reached(at.steps + steps, at.batches + batches, tokens, at.rows + rows, at.skipped_rows)

    def _past_a_batch(self, at: Reached, end: int) -> Reached:
        rows = min(size := self.sizes.at(at.tokens), end - at.rows)
        return at if rows < (size if self.drop_last else 1) else self._moved(at, 0, 1, rows)

    def _past_skipped(self, at: Reached, end: int) -> Reached:
        while not self._to_skip(at) and (after := self._past_a_batch(at, end)) != at:
            at = after._replace(skipped_rows=at.skipped_rows + after.rows - at.rows)
        return at

    def _to_skip(self, at: Reached) -> int:
        """The batches before the next that is skipped."""
        place = bisect_left(self.skipped, at.batches)
        return self.skipped[place] - at.batches if place < len(self.skipped) else NEVER
