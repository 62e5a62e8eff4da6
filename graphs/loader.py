"""The loader: epochs, state and threads around a graph's last node."""

import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from numbers import Integral
from typing import Any, Generic, NoReturn, Self

import torch
from torch.utils.data import get_worker_info
from torchdata.nodes import BaseNode
from typing_extensions import TypeVar

from tokenloom.graphs.assembly import Assembly, assemble
from tokenloom.graphs.blueprint import Blueprint
from tokenloom.graphs.first_records import check_first_records
from tokenloom.graphs.held_out import held_out_parts
from tokenloom.graphs.length import count_steps, known_steps
from tokenloom.graphs.model_check import check_model
from tokenloom.graphs.plan.course import check_max_epochs
from tokenloom.graphs.plan.report import plan_of
from tokenloom.graphs.ranks import check_rank
from tokenloom.graphs.state.resume import resumed
from tokenloom.graphs.state.saved import write_state
from tokenloom.graphs.state.stats import stats_of
from tokenloom.graphs.tree import tree_of
from tokenloom.nodes.core.causes import no_rows
from tokenloom.nodes.core.ledger import Ledger
from tokenloom.nodes.core.node import State
from tokenloom.nodes.stream.lane import total_counts
from tokenloom.nodes.stream.progress import Progress, as_progress, no_progress, start_of_epoch
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.checks import check_item
from tokenloom.schemas.errors import OptionError, StateError
from tokenloom.schemas.items import Step
from tokenloom.schemas.options.chat import SftOptions
from tokenloom.schemas.options.pretrain import PretrainOptions
from tokenloom.schemas.state import Fingerprint, SourcePrint

BatchT = TypeVar("BatchT", default=Batch, covariant=True)
_NO_BATCH = object()


class Loader(Generic[BatchT]):
    """Yields batches. Each `iter()` of a finite loader is one epoch; an endless one goes on where it was.

    Make one with a prebuilt graph or `graphs.build`. Its position is always that after the last batch handed out.
    """

    def __init__(self, blueprint: Blueprint, assembly: Assembly | None = None) -> None:
        self.blueprint, self.encoder = blueprint, blueprint.encoder
        self.convert: Callable[[Batch], Any] | None = None
        """Applied to each batch on its way out, as a preset does to give a paper's structure."""
        self._retired: dict[str, Any] = {}
        self._waits = self._waited = self._longest_wait = 0.0
        self._progress: Progress
        self._pass_is_empty: bool
        """Whether `set_epoch` has named an epoch that the loaded position has finished."""
        self._running_in: int | None = None
        """The process that holds its threads and open files."""
        self._finalizer: weakref.finalize[Any, Any] | None = None
        """Only while it runs. It holds the nodes, whose stored errors lead back here through their frames."""
        self._checked_limits = self._half_loaded = False
        self._adopt(assembly or assemble(blueprint))
        self.rewind()

    def _adopt(self, assembly: Assembly) -> None:
        self.assembly, self._batcher, self._chains = assembly, assembly.batcher, assembly.chains
        self.options, self.sources, self.layout = self._chains.options, self._chains.sources, self._chains.layout
        self.finite = self._chains.epochs.finite
        self._tree = tree_of(assembly.root, assembly.lane_maker.rough().only_lane())
        self._ledger = Ledger(self._chains.policy)

    def __iter__(self) -> Iterator[BatchT]:
        self._ending_epoch = False
        return _Pass(self)

    @property
    def epoch(self) -> int:
        """The epoch under way or, between epochs, the next."""
        return self._progress["epoch"] - self._ending_epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter()` that epoch. A loaded position wins in its own, and leaves earlier ones empty."""
        if not isinstance(epoch, Integral) or epoch < 0:
            raise OptionError(f"epoch={epoch!r} should be a whole number, 0 or more.")
        if self.finite and not (self._loaded and epoch <= self._progress["epoch"]):
            self._move_to(start_of_epoch(self._progress, int(epoch), self._chains.epochs.rewind), loaded=False)
        self._pass_is_empty = self.finite and epoch < self._progress["epoch"]

    @property
    def progress(self) -> Progress:
        return self._progress

    def start_of_pass(self) -> Progress:
        """Move to where a new `iter()` begins, which after a `break` is a finite loader's next epoch."""
        if self.finite and self._left_midway:
            self.set_epoch(self._progress["epoch"] + 1)
        return self._progress

    @contextmanager
    def ending_at(self, tokens: int) -> Iterator[None]:
        """Lower `max_tokens` for a while, as for a run's short last step."""
        budget = self._batcher.budget
        self.close()
        self._batcher.budget = replace(budget, max_tokens=min(tokens, budget.max_tokens or tokens))
        try:
            yield
        finally:
            self.close()
            self._batcher.budget = budget

    def twin(self, **changes: Any) -> "Loader[BatchT]":
        """Another loader of this graph, at its first batch, with which to look at the data without moving on."""
        blueprint = self.blueprint
        twin = Loader[BatchT](replace(blueprint, options=replace(self.options, **changes), kept=dict(blueprint.kept)))
        twin.convert = self.convert
        return twin

    def first_batches(self) -> Iterator[BatchT]:
        """For a trial, so the user's function hears of a bad record only when the run comes to it."""
        on_error = (lambda error: None) if callable(self.options.on_error) else self.options.on_error
        with self.twin(prefetch=0, workers=0, device=None, skip_steps=(), on_error=on_error) as twin:
            yield from twin

    def rewind(self) -> None:
        """Go back to the first batch of the first epoch."""
        self._restart(self.assembly, no_progress(self.layout.own_lanes), {}, {}, loaded=False)

    def state_dict(self) -> dict[str, str]:
        """The position after the last batch handed out, for this rank's lanes."""
        self._refuse_if_half_loaded()
        geometry, kept = self._chains.geometry, self.blueprint.kept
        fingerprint = self._fingerprint(self.assembly.sources_as_cut())
        return write_state(self._progress, self.layout.lanes, fingerprint, kept, geometry, self.layout.global_batch)

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        """Go on from a state of this rank, or from a merged one. A state of another stream is refused."""
        self._restart(*resumed(self.blueprint, self.assembly, state_dict), loaded=True)

    def verify(self) -> None:
        """Rebuild every cursor of a loaded position now, and raise a StateError if the data there has changed."""
        self._refuse_if_half_loaded()
        self.close()
        try:
            self._batcher.start = self._progress
            with self._ledger:
                self._batcher.reset()
                self._batcher.start_cursors()
        finally:
            self.close()

    def check(self, model: torch.nn.Module, *, loss: bool = True) -> list[str]:
        """Try the model on a few short rows in this layout, and raise an OptionError if it would train wrongly.

        It gives the names of the checks that applied, of "ids", "positions", "isolation", "loss" and "side inputs".
        With a loss of your own, pass `loss=False`. All ranks of a sharded model must call it.
        """
        return check_model(self.assembly, model, self.first_batches, loss=loss)

    def skip(self, steps: int) -> None:
        """Pass over the next steps without making their batches. All ranks must skip the same number."""
        self._refuse_if_half_loaded()
        self._move_to(self._progress, loaded=True)
        try:
            for _ in range(steps):
                if self.is_spent():
                    raise OptionError("There are no more steps to skip: the run has reached max_tokens.")
                step: Step = self._next_from(self._batcher)
                self._progress = as_progress(step.after)
                if not self._progress["epoch_row"]:
                    self.close()
        finally:
            self._running_in = None  # Before any call, at which Ctrl-C could arrive.
            self.close()

    def stats(self) -> dict[str, Any]:
        """Counts up to the last batch handed out, over this rank's lanes."""
        stats = stats_of(self._progress, self._fingerprint(self.assembly.fingerprint.sources), self._ledger.counts)
        stats["wait_seconds"] = {"mean": self._waited / max(1, self._waits), "max": self._longest_wait}
        if self.encoder:
            stats |= {"engine": self.encoder.engine, "engine_reason": self.encoder.engine_reason}
        return stats

    def __len__(self) -> int:
        """Steps in an epoch or, with `max_tokens` and no epochs, in the run, where known without reading the data."""
        steps = known_steps(self.assembly.lane_maker, self._progress)
        if steps is None:
            remedy = "count() reads the data and gives it" if self.finite else "it is endless without max_tokens"
            raise TypeError(f"This loader has no known length: {remedy}.")
        return steps

    def __bool__(self) -> bool:
        return True

    def count(self) -> int:
        """Read everything, and give the steps in this epoch or, if endless, in one pass. The position stays."""
        maker = self.assembly.lane_maker
        return known_steps(maker, self._progress) or count_steps(maker, self._progress["epoch"])

    def plan(self) -> dict[str, Any]:
        """What the whole run will read and cost on this many ranks, from a sample of the data. The position stays."""
        check_first_records(self.blueprint, self._chains)
        return plan_of(self.assembly.lane_maker)

    def validation(self) -> dict[str, "Loader[BatchT]"]:
        """For each source with a holdout, one pass over what this run holds out. Load a state before calling it."""
        parts = held_out_parts(self.blueprint, self._chains)
        loaders = {name: Loader[BatchT](*part) for name, part in parts.items()}
        for loader in loaders.values():
            loader.convert = self.convert
        return loaders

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

    def _fingerprint(self, sources: Mapping[str, SourcePrint]) -> Fingerprint:
        return self.assembly.fingerprint.model_copy(update={"sources": {**sources, **self._retired}})

    def _stop(self, patient: bool) -> None:
        self._running_in = None
        self.assembly.stop(patient)
        if self._finalizer:
            self._finalizer.detach()

    def _restart(
        self, assembly: Assembly, progress: Progress, saved: Mapping[str, SourcePrint], kept: State, loaded: bool
    ) -> None:
        self._half_loaded = True
        self._move_to(progress, loaded)
        if assembly is not self.assembly:
            self._adopt(assembly)
        assembly.cut_sources_as(saved)
        self.blueprint.kept.update(kept)
        gone = (name for name in sorted(saved) if name not in self.sources)
        self._retired = {name: saved[name].model_copy(update={"active": False}) for name in gone}
        self._checked_limits = self._half_loaded = False

    def _refuse_if_half_loaded(self) -> None:
        if self._half_loaded:
            raise StateError("load_state_dict() or rewind() was cut short, so the position is unknown. Call it again.")

    def _move_to(self, progress: Progress, loaded: bool) -> None:
        self.close()
        self._progress, self._loaded = progress, loaded
        self._error: Exception | None = None
        self._ending_epoch = self._left_midway = self._pass_is_empty = False
        self._reader: object = None
        """Stands for the `iter()` that took the last batch."""

    def _advance(self, after: dict[str, Any]) -> None:
        self._progress, self._loaded = as_progress(after), False
        self._ending_epoch = self._progress["epoch_row"] == 0
        self._left_midway = not self._ending_epoch
        if self._ending_epoch or self.is_spent():
            self.close()

    def is_spent(self) -> bool:
        return self._batcher.is_spent(self._progress)

    def _next_batch(self, reader: object, first_of_pass: bool) -> Any:
        if self._error is not None:
            raise self._error
        if self.finite and not first_of_pass and self._reader not in (None, reader):
            raise OptionError("A newer iter() of this loader has left this one's epoch. Look with a second loader.")
        if first_of_pass:
            self.start_of_pass()
        self._reader = reader
        started, before = time.perf_counter(), (self._progress, self._loaded, self._ending_epoch, self._left_midway)
        try:
            self._leave_out_steps()
            if self.is_spent():
                return _NO_BATCH
            batch: Batch = self._next_from(self.assembly.root)
            if not isinstance(batch, Batch):
                check_item(Batch, batch, self.assembly.root)
            result = self.convert(batch) if self.convert else batch
            self._advance(batch.info.after)
            self._leave_out_steps()  # At once, so that a pass knows its last batch.
            waited = time.perf_counter() - started
            self._longest_wait = max(self._longest_wait, waited)
        except BaseException as error:
            # After Ctrl-C the position still stands, so iterating may go on.
            self._progress, self._loaded, self._ending_epoch, self._left_midway = before
            self._running_in = None  # Before any call, at which a second one could arrive.
            self._error = error if isinstance(error, Exception) else None
            self._stop(patient=False)
            raise
        self._waits, self._waited = self._waits + 1, self._waited + waited
        return result

    def _leave_out_steps(self) -> None:
        """Those of `skip_steps` that come next. If they pass an epoch's end, it counts as reached."""
        ended, first = self._ending_epoch, self._progress["step"]
        while self.options.skipped(step := self._progress["step"], step + 1) and not self.is_spent():
            self._advance(self._next_from(self.assembly.root).info.after)
            ended |= self._ending_epoch
        if self._progress["step"] > first:
            self._ending_epoch, self._left_midway = ended, not ended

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
                if not self._progress["epoch_row"]:
                    raise no_rows("The data", total_counts(after["lanes"].values()))
                # With drop_last and a larger batch, a loaded epoch may have no whole step left.
                self._progress = after

    def _start(self, node: BaseNode[Any]) -> None:
        if get_worker_info():
            raise OptionError(
                "This loader runs in a DataLoader's worker. Each worker would give the same batches in every epoch, "
                "and no state would know of them. Iterate the loader itself: it has workers and prefetch of its own."
            )
        if self._running_in is not None:
            raise OptionError(
                "This process was forked while the loader was running, and has neither its threads nor files of its "
                "own. Make the loader in this process, or close() it before the fork."
            )
        self.close()  # Ctrl-C may have cut the last one short.
        check_rank(self.options, self.layout)
        if not self._checked_limits:
            check_first_records(self.blueprint, self._chains)
            self.assembly.sources_as_cut()  # Here, so that no two threads take the samples.
            epochs = {name: source["epochs"] for name, source in self.stats()["sources"].items()}
            check_max_epochs(self.assembly.lane_maker, self._progress["tokens"], epochs)
            self._checked_limits = True
        self._batcher.start, self._running_in = self._progress, os.getpid()
        self._finalizer = weakref.finalize(self, self.assembly.stop, False)
        node.reset()


def _fixed(name: str) -> property:
    """Without it, Python would take `loader.batch_size = 4` for a new attribute."""

    def refuse(*_: object) -> NoReturn:
        raise AttributeError(
            f"{name} is fixed when a loader is made. Read it as loader.options.{name}. To change it, make another "
            "loader, and load this one's state_dict()."
        )

    return property(refuse, refuse)


for _option in {one.name for graph in (PretrainOptions, SftOptions) for one in fields(graph)}:
    setattr(Loader, _option, _fixed(_option))


class _Pass(Iterator[Any]):
    """One `iter()`. Making it changes nothing, so a trainer may make one and drop it."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader, self._token, self._first, self._done = loader, object(), True, False

    def __next__(self) -> Any:
        loader = self._loader
        loader._refuse_if_half_loaded()
        if self._first and not self._done:
            self._done, loader._pass_is_empty = loader._pass_is_empty, False
        if self._done or loader.is_spent():
            loader._ending_epoch = False
            raise StopIteration
        batch = loader._next_batch(self._token, self._first)
        self._first, self._done = False, loader._ending_epoch
        return next(self) if batch is _NO_BATCH else batch
