"""The base of nodes that buffer: its state is a position, never the data."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.digests import checksum_of_items
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import In, Out, Stage, State
from tokenloom.schemas.checks import check_item
from tokenloom.schemas.errors import SchemaError, StateError
from tokenloom.schemas.items import Documents
from tokenloom.schemas.rows import Row, Rows


def epochs_done(state: State | None) -> float | None:
    """How far a chain has come in its source, if its nodes can tell. It is for reports, and shapes no stream."""
    while isinstance(state, dict) and "done" not in state:
        state = state.get("source")
    return state["done"] if isinstance(state, dict) else None


def changed_data() -> StateError:
    return StateError(
        "The data at the saved position is not what it was: a file's content, or a filter, transform, row length or "
        "node of your own, has changed. Restore it, or start without the state."
    )


def _lack_loss(outputs: Sequence[Any]) -> bool:
    if not (isinstance(outputs, Rows) or all(isinstance(output, Row) for output in outputs)):
        return False
    columns = Rows.of(outputs).columns
    return columns.has("input_ids") and not (columns.has("loss") or columns.has("labels"))


def _state_at(start: State, span: tuple[float, float] | None, served: int, part: float) -> State:
    if span is None:
        return {**start, "served": served}
    return {**start, "served": served, "done": round(span[0] + (span[1] - span[0]) * part, 9)}


def _state_after(start: State, span: tuple[float, float] | None, first: int, outputs: int, given: int) -> State:
    return _state_at(start, span, first + given, (first + given) / outputs)


class Window(Stage[In, Out]):
    """Gathers `wanted` units of its source's items, cuts them into outputs, and serves those.

    The state is the source's state from before the window, the units of its first item that the window before used,
    and the number of outputs served. Restoring gathers and cuts that window again.
    """

    within_epoch = False
    """Whether a window closes where its items' epoch changes."""
    mark: Any = 0
    """A JSON value (so no tuple) that `cut` may replace to tell the next window something, such as a line number."""
    compared: tuple[str, ...] = ("skip", "mark", "check")
    """What a restore must find as it was saved, once it has gathered a window with outputs."""

    def __init__(self, source: BaseNode[In], wanted: int) -> None:
        super().__init__(source)
        self.wanted = wanted
        self._first_mark = self.mark
        self._outputs: Sequence[Out] = ()
        self._served = 0

    def size(self, item: In) -> int:
        """How many units an item holds."""
        return 1

    def cut(self, items: list[In], skip: int, last: bool) -> tuple[Sequence[Out], int]:
        """The outputs, and how many units after the first `skip` they use up. The rest start the next window.

        `last` says that nothing follows these items. Using up nothing asks for more of them. Rows are quickest as Rows.
        """
        raise NotImplementedError

    def checksum(self, items: list[In]) -> int:
        """A digest of a window's items, by which a restore notices other content."""
        return checksum_of_items(items)

    def more_follows(self) -> bool:
        """False ends the stream before the source's end."""
        return True

    def part_in(self, outputs: int) -> float:
        """How much of the window its first so many outputs hold."""
        return outputs / self._count

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        if initial_state and initial_state["served"]:
            compared = initial_state.keys() & self.compared
            if initial_state.get("check") == self.wanted:  # It was saved without a checksum.
                compared.remove("check")
            if not self._fill() or any(self._start[key] != initial_state[key] for key in compared):
                raise changed_data()
            self._served = initial_state["served"]

    def restore(self, state: State | None) -> State | None:
        self._held: list[tuple[State, In, int]] = []
        self._ended = False
        self._outputs, self._served = (), 0
        self._skip: int = state["skip"] if state else 0
        self.mark = state["mark"] if state else self._first_mark
        self._start: State = {}
        self._span: tuple[float, float] | None = None
        return state["source"] if state else None

    def get_state(self) -> State:
        if not self._served:
            return {"source": self.source.state_dict(), "skip": self._skip, "mark": self.mark, "served": 0}
        return _state_at(self._start, self._span, self._served, self.part_in(self._served) if self._span else 0)

    def next(self) -> Out:
        if self._served >= len(self._outputs) and not self._fill():
            raise StopIteration
        self._served += 1
        return self._outputs[self._served - 1]

    def rest(self) -> tuple[Sequence[Out], Callable[[int], State]]:
        """What is left of a window's outputs, at once, and the state after any number of those."""
        if self._served >= len(self._outputs) and not self._fill():
            raise StopIteration
        first, start, span, number = self._served, self._start, self._span, self._count
        self._served = number
        left: Any = self._outputs.part(first, number) if isinstance(self._outputs, Rows) else self._outputs[first:]
        return left, partial(_state_after, start, span, first, number)

    def _fill(self) -> bool:
        wanted = self.wanted
        # The old window's memory is freed before the next is gathered.
        self._outputs = ()
        while self.more_follows():
            items, last = self._gather(wanted)
            if not items:
                return False
            start = {"source": self._held[0][0], "skip": self._skip, "mark": self.mark, "served": 0}
            number = len(items)  # `cut` may take from the list.
            outputs, used = self.cut(items, self._skip, last)
            self._check_cut(number, outputs, used, last)
            span = self._span_of(number, used, last)
            self._release(number, used, last)
            if outputs:
                self._check_outputs(outputs)
                self._outputs, self._served, self._count, self._span = outputs, 0, len(outputs), span
                # A window of another size may gather the same items, and cut them elsewhere.
                self._start = start | {"check": self.checksum(items) + self.wanted}
                return True
            wanted = self.wanted if used or last else wanted * 2
        return False

    def _check_outputs(self, outputs: Sequence[Out]) -> None:
        if not isinstance(outputs, Rows) or outputs.is_list or self.gives is not Row:
            # One cut made them all, so the ends stand for the rest.
            for end in {0, len(outputs) - 1}:
                self.checked(outputs[end])
        elif self.validate:
            check_item(Rows, outputs, self)

    def _check_cut(self, number: int, outputs: Sequence[Out], used: int, last: bool) -> None:
        _, items, sizes = zip(*self._held[:number], strict=True)
        name, left = type(self).__name__, sum(sizes) - self._skip - used
        if left < 0 and not last:
            raise SchemaError(f"{name}.cut used up {-left:,} more units than it had. Count them from `skip`.")
        if last:
            count("cut/left_in_window", max(0, left), f"{name}.cut did not use them up, though `last` was true.")
        has_flags = any(isinstance(item, Documents) and item.loss is not None and not item.loss.all() for item in items)
        if has_flags and outputs and _lack_loss(outputs):
            raise SchemaError(
                f'{name} left the documents\' loss flags out of its rows. Give each its "loss", as from '
                "block.split_loss() or, for loss on every token, all true."
            )

    def _gather(self, wanted: int) -> tuple[list[In], bool]:
        """The fewest items that hold `wanted` units, and whether they ran out first."""
        items: list[Any] = []
        units = -self._skip
        while units < wanted:
            if len(items) == len(self._held) and not self._hold_another():
                return items, True
            _, item, size = self._held[len(items)]
            if self.within_epoch and items and items[0].epoch != item.epoch:  # type: ignore[attr-defined]
                return items, True
            items.append(item)
            units += size
        return items, False

    def _hold_another(self) -> bool:
        if not self._ended:
            before = self.source.state_dict()
            try:
                item = self.pull()
            except StopIteration:
                self._ended = True
            else:
                self._held.append((before, item, self.size(item)))
        return not self._ended

    def _span_of(self, number: int, used: int, last: bool) -> tuple[float, float] | None:
        """The epochs done before and after a window of the first `count` items held."""
        low = self._done_at(self._skip, number)
        if low is None:
            return None
        return low, self._done_at(math.inf if last else self._skip + used, number) or low

    def _done_at(self, units: float, number: int) -> float | None:
        item, held = 0, self._held
        while item < number - 1 and units > held[item][2]:
            units -= held[item][2]
            item += 1
        before = epochs_done(held[item][0])
        if before is None:
            return None
        after = epochs_done(held[item + 1][0] if item + 1 < len(held) else self.source.state_dict()) or before
        return before + (after - before) * min(1, units / max(1, held[item][2]))

    def _release(self, number: int, used: int, last: bool) -> None:
        self._skip += used
        done = 0
        while done < number and (last or self._held[done][2] <= self._skip):
            self._skip -= self._held[done][2]
            done += 1
        del self._held[:done]
        if last:
            self._skip = 0
