"""The loader: epochs, state and threads around a graph's last node."""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, NoReturn, Self

from torchdata.nodes import BaseNode

from tokenloom.graphs.chains import Chains, no_rows
from tokenloom.graphs.differences import differences, mix_differences
from tokenloom.graphs.length import count_steps, known_steps
from tokenloom.graphs.ranks import check_place
from tokenloom.graphs.state import read_header, read_position, write_state
from tokenloom.graphs.stats import stats_of
from tokenloom.graphs.tree import tree_of
from tokenloom.nodes.batch.prefetch import Prefetch
from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.core.node import upstream
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.core.workers import Pool
from tokenloom.nodes.stream.batcher import Batcher
from tokenloom.nodes.stream.lane import total_counts
from tokenloom.nodes.stream.position import Position, as_position, first_position, start_of_epoch
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.checks import check_item
from tokenloom.schemas.errors import OptionError, StateError
from tokenloom.schemas.items import Step
from tokenloom.schemas.state import Fingerprint


class Loader:
    """Yields batches. Each `iter()` of a finite loader is one epoch; an endless one goes on where it was.

    Make one with a prebuilt graph or `graphs.build`. Its position is always that after the last batch handed out.
    """

    def __init__(
        self,
        root: BaseNode[Batch],
        batcher: Batcher,
        chains: Chains,
        encoder: Encoder | None,
        fingerprint: Fingerprint,
        kept: dict[str, Any],
    ) -> None:
        self.options, self.sources, self.layout = chains.options, chains.sources, chains.layout
        self.encoder, self.finite = encoder, chains.epochs.finite
        self.convert: Callable[[Batch], Any] | None = None
        """Applied to each batch on its way out, as a preset does to give a paper's structure."""
        self._root, self._batcher, self._chains = root, batcher, chains
        self._fingerprint, self._kept = fingerprint, kept
        self._retired: dict[str, Any] = {}
        self._tree = tree_of(root)
        self._ledger = Ledger(chains.policy)
        self._waits = self._waited = self._longest_wait = 0.0
        self._running_in: int | None = None
        """The process that holds its threads and open files."""
        self.rewind()
        weakref.finalize(self, _stop_threads, root, chains.pool, False)

    def __iter__(self) -> Iterator[Any]:
        self._ending_epoch = False
        return _Pass(self)

    @property
    def epoch(self) -> int:
        """The epoch under way or, between epochs, the next."""
        return self._position["epoch"] - self._ending_epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter()` that epoch. A loaded position wins for epochs up to its own."""
        if not isinstance(epoch, Integral) or epoch < 0:
            raise OptionError(f"epoch={epoch!r} should be a whole number, 0 or more.")
        if self.finite and not (self._loaded and epoch <= self._position["epoch"]):
            self._move_to(start_of_epoch(self._position, int(epoch), self._chains.epochs.rewind), loaded=False)

    def rewind(self) -> None:
        """Go back to the first batch of the first epoch."""
        self._move_to(first_position(self.layout.own_lanes), loaded=False)

    def state_dict(self) -> dict[str, str]:
        """The position after the last batch handed out, for this rank's lanes."""
        sources = {**self._fingerprint.sources, **self._retired}
        fingerprint = self._fingerprint.model_copy(update={"sources": sources})
        return write_state(self._position, self.layout.lanes, fingerprint, self._kept)

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        """Go on from a state of this rank, or from a merged one. A state of another stream is refused."""
        header = read_header(state_dict)
        saved, now = header.fingerprint, self._fingerprint
        causes = list(differences(saved, now, self.options.allow_changes))
        if not causes and any(mix_differences(saved, now, ())) and self._buffers_mixed_rows():
            causes = ["the mix changed, but this graph holds a window of rows from the old mix, which would be lost"]
        if causes:
            raise StateError(f"The state does not fit this loader: {'; '.join(causes)}.")
        self._move_to(read_position(state_dict, self.layout.own_lanes), loaded=True)
        self._kept.update(header.kept)
        gone = (name for name in sorted(saved.sources) if name not in now.sources)
        self._retired = {name: saved.sources[name].model_copy(update={"active": False}) for name in gone}

    def verify(self) -> None:
        """Rebuild every cursor of a loaded position now, and raise a StateError if the data there has changed."""
        self.close()
        try:
            self._batcher.reset(dict(self._position))
            self._batcher.start_cursors()
        finally:
            self.close()

    def skip(self, steps: int) -> None:
        """Pass over the next steps without making their batches. All ranks must skip the same number."""
        self._move_to(self._position, loaded=True)
        try:
            for _ in range(steps):
                step: Step = self._next_from(self._batcher)
                self._advance(step.after)
        finally:
            self._move_to(self._position, loaded=True)

    def stats(self) -> dict[str, Any]:
        """Counts up to the last batch handed out, over this rank's lanes."""
        stats = stats_of(self._position, self._ledger.counts)
        stats["wait_seconds"] = {"mean": self._waited / max(1, self._waits), "max": self._longest_wait}
        if self.encoder:
            stats |= {"engine": self.encoder.engine, "engine_reason": self.encoder.engine_reason}
        return stats

    def __len__(self) -> int:
        """Steps in an epoch, where that is known without reading the data."""
        steps = known_steps(self._chains)
        if steps is None:
            remedy = "count() reads the data and gives it" if self.finite else "it is endless"
            raise TypeError(f"This loader has no known length: {remedy}.")
        return steps

    def __bool__(self) -> bool:
        return True

    def count(self) -> int:
        """Read everything, and give the steps in this epoch or, if endless, in one pass. The position stays."""
        return known_steps(self._chains) or count_steps(self._chains, self._position["epoch"])

    def close(self) -> None:
        """Stop all threads. The state stays, and iterating again starts new ones."""
        self._stop(patient=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._stop(patient=kind is None)

    def __repr__(self) -> str:
        return self._tree

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A loader cannot be pickled or copied: save its state_dict(), and make a loader in each process. "
            "torch.distributed.checkpoint takes one only at the top level of its dict."
        )

    def _stop(self, patient: bool) -> None:
        self._running_in = None
        _stop_threads(self._root, self._chains.pool, patient)

    def _move_to(self, position: Position, loaded: bool) -> None:
        self.close()
        self._position, self._loaded = position, loaded
        self._error: Exception | None = None
        self._ending_epoch = self._left_midway = False
        self._reader: object = None
        """Stands for the `iter()` that took the last batch."""

    def _advance(self, after: dict[str, Any]) -> None:
        self._position, self._loaded = as_position(after), False
        self._ending_epoch = self._position["epoch_row"] == 0
        self._left_midway = not self._ending_epoch
        if self._ending_epoch:
            self.close()

    def _next_batch(self, reader: object, first_of_pass: bool) -> Any:
        if self._error is not None:
            raise self._error
        if self.finite and not first_of_pass and self._reader not in (None, reader):
            raise OptionError("A newer iter() of this loader has left this one's epoch. Look with a second loader.")
        if self.finite and first_of_pass and self._left_midway:
            self.set_epoch(self._position["epoch"] + 1)
        self._reader = reader
        started = time.perf_counter()
        try:
            batch: Batch = self._next_from(self._root)
            if not isinstance(batch, Batch):
                check_item(Batch, batch, self._root)
            result = self.convert(batch) if self.convert else batch
        except BaseException as error:
            # After Ctrl-C the position still stands, so iterating may go on.
            self._error = error if isinstance(error, Exception) else None
            self._stop(patient=False)
            raise
        waited = time.perf_counter() - started
        self._waits, self._waited = self._waits + 1, self._waited + waited
        self._longest_wait = max(self._longest_wait, waited)
        self._advance(batch.info.after)
        return result

    def _next_from(self, node: BaseNode[Any]) -> Any:
        with self._ledger:
            while True:
                if self._running_in != os.getpid():
                    self._start(node)
                try:
                    return next(node)
                except StopIteration:
                    self.close()
                after = self._batcher.after_epoch()
                if not self._position["epoch_row"]:
                    raise no_rows("The data", total_counts(after["lanes"].values()))
                # With drop_last and a larger batch, a loaded epoch may have no whole step left.
                self._position = after

    def _start(self, node: BaseNode[Any]) -> None:
        if self._running_in is not None:
            raise OptionError(
                "This process was forked while the loader was running, and has neither its threads nor files of its "
                "own. Make the loader in this process, or close() it before the fork."
            )
        check_place(self.options, self.layout)
        self._batcher.start, self._running_in = self._position, os.getpid()
        node.reset()

    def _buffers_mixed_rows(self) -> bool:
        return any(isinstance(node, Window) for node in upstream(self._chains.lane(0, 0)))


class _Pass(Iterator[Any]):
    """One `iter()`. Making it changes nothing, so a trainer may make one and drop it."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._token, self._first, self._done = loader, object(), True, False

    def __next__(self) -> Any:
        loader = self._loader
        if self._done:
            loader._ending_epoch = False
            raise StopIteration
        batch = loader._next_batch(self._token, self._first)
        self._first, self._done = False, loader._ending_epoch
        return batch


def _stop_threads(root: BaseNode[Any], pool: Pool, patient: bool) -> None:
    # The prefetch thread may be waiting for a worker, so the workers are told first.
    pool.cancel()
    for node in upstream(root):
        if isinstance(node, Prefetch):
            node.close(patient)
    pool.close(patient)
