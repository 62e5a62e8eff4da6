"""The loader: epochs and state around a graph's batches."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from numbers import Integral
from typing import Any, Generic, NamedTuple, NoReturn, Self
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import get_worker_info
from typing_extensions import TypeVar

from tokenloom.graphs.builder.assembly import Assembly, assemble
from tokenloom.graphs.builder.first_records import check_first_records
from tokenloom.graphs.builder.ranks import check_rank
from tokenloom.graphs.builder.validation import Wishes, assembly_of, basis_of, held_out_of
from tokenloom.graphs.model_check import check_model
from tokenloom.graphs.plan.course import check_max_epochs
from tokenloom.graphs.plan.report import plan_of
from tokenloom.graphs.run.length import known_rows, known_steps, steps_in_epoch
from tokenloom.graphs.run.producer import Items, Producer, steps_of
from tokenloom.graphs.run.standing import Standing
from tokenloom.graphs.run.stats import stats_of
from tokenloom.graphs.state.resume import resumed
from tokenloom.graphs.state.saved import write_state
from tokenloom.nodes.core.ledger import Ledger, log
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.stream.layout import Budget, Layout
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.chat import SftOptions
from tokenloom.schemas.options.pretrain import PretrainOptions
from tokenloom.schemas.position import Position
from tokenloom.schemas.ramp import Ramp

BatchT = TypeVar("BatchT", default=Batch, covariant=True)
_NO_BATCH: Any = object()


class _Running(NamedTuple):
    items: Items
    process: int


class Loader(Generic[BatchT]):
    """Yields batches. Each `iter()` of a finite loader is one epoch; an endless one goes on where it was.

    Make one with a prebuilt graph or `graphs.build`. Its position is always that after the last batch handed out, so
    `state_dict()` may be called at any instant, from a signal handler or from another thread too.
    """

    def __init__(self, assembly: Assembly, like: Producer | None = None) -> None:
        self.blueprint, self.encoder, chains = assembly.blueprint, assembly.blueprint.encoder, assembly.chains
        self.options, self.finite = chains.options, chains.epochs.finite
        self.convert: Callable[[Batch], Any] | None = None
        """Applied to each batch on its way out, as a preset does to give a paper's structure."""
        self._at = Standing.at(assembly)
        self._checked: Assembly | None = None
        self._waits = self._waited = self._longest_wait = 0.0
        self._is_busy = self._is_closing = False
        self._producer = Producer(assembly, like)
        self._running: _Running | None = None
        self._followers = WeakKeyDictionary["_Validation[Any]", Callable[[Assembly], Assembly | None]]()

    @property
    def assembly(self) -> Assembly:
        return self._at.assembly

    @property
    def position(self) -> Position:
        return self._at.position

    @property
    def budget(self) -> Budget:
        return self._at.budget

    @property
    def layout(self) -> Layout:
        """With the batch size of the next step."""
        return self._at.assembly.chains.layout.at(self._at.position.tokens)

    @property
    def sources(self) -> Mapping[str, Source[Any]]:
        return self._at.assembly.chains.sources

    @property
    def epoch(self) -> int:
        """The epoch under way or, between epochs, the next."""
        at = self._at
        return at.position.epoch - (at.phase == "ending")

    def is_spent(self) -> bool:
        return self._at.is_spent

    def __iter__(self) -> Iterator[BatchT]:
        self._end_pass()
        return _Pass(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter()` that epoch. A loaded position wins in its own, and leaves earlier ones empty."""
        if not isinstance(epoch, Integral) or epoch < 0:
            raise OptionError(f"epoch={epoch!r} should be a whole number, 0 or more.")
        if self.finite:
            self._move_to(self._at.at_epoch(int(epoch)))

    def start_of_pass(self) -> Position:
        """Move to where a new `iter()` begins, which after a `break` is a finite loader's next epoch."""
        if self._at.phase == "midway":
            self.set_epoch(self.position.epoch + 1)
        return self.position

    @contextmanager
    def ending_at(self, tokens: int) -> Iterator[None]:
        """Lower `max_tokens` for a while, as for a run's short last step."""
        budget = self.budget
        lower = replace(budget, max_tokens=min(tokens, budget.max_tokens or tokens))
        try:
            self._move_to(self._at._replace(budget=lower))
            yield
        finally:
            self._move_to(self._at._replace(budget=budget))

    def twin(self, **changes: Any) -> "Loader[BatchT]":
        """Another loader of this graph, at its first batch, with which to look at the data without moving on."""
        blueprint = replace(self.blueprint, options=replace(self.options, **changes))
        other = Loader[BatchT](assemble(blueprint, kept=self.assembly.kept.known), self._producer)
        other.convert = self.convert
        return other

    def first_batches(self) -> Iterator[BatchT]:
        """For a trial, so the user's function hears of a bad record only when the run comes to it."""
        on_error = (lambda error: None) if callable(self.options.on_error) else self.options.on_error
        with self.twin(prefetch=0, workers=0, device=None, skip_steps=(), on_error=on_error) as twin:
            yield from twin

    def rewind(self) -> None:
        """Go back to the first batch of the first epoch."""
        self._move_to(Standing.at(self.assembly.following({}, {})))

    def state_dict(self) -> dict[str, str]:
        """The position after the last batch handed out, for this rank's lanes."""
        assembly, position, *_ = self._at
        fingerprint, layout = assembly.fingerprint_of_run(with_cuts=True), assembly.chains.layout
        about = fingerprint, assembly.kept.known, assembly.chains.geometry
        return write_state(position, layout.lanes, *about, layout.global_sizes, layout.rank)

    def load_state_dict(self, state_dict: Mapping[str, str]) -> None:
        """Go on from a state of this rank, or from a merged one. A state of another stream is refused."""
        self._load(state_dict, adds_files=True)

    def load_own_files(self, state_dict: Mapping[str, str]) -> None:
        """The same, but files that were added since stay out of this loader. It is for looking at a run as it was."""
        self._load(state_dict, adds_files=False)

    def _load(self, state: Mapping[str, str], adds_files: bool) -> None:
        self._stop_between_steps()
        before, at = self.assembly, Standing.at(*resumed(self.assembly, state, adds_files))
        is_same = basis_of(before) == basis_of(at.assembly)
        followers = {loader: remake(at.assembly) for loader, remake in self._followers.items() if not is_same}
        self._move_to(at)
        for loader, assembly in followers.items():
            loader.start_anew(assembly)

    def verify(self) -> None:
        """Rebuild every cursor of a loaded position now, and raise a StateError if the data there has changed."""
        self._stop_between_steps()
        batcher = self.assembly.batcher
        try:
            self.assembly.start_at(self.position, self.budget)
            with Ledger(self.assembly.chains.policy):
                batcher.reset()
                batcher.start_cursors()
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
        self._move_to(Standing(self.assembly, self.position, self.budget, "loaded"))
        try:
            self._is_busy = True
            for _ in range(steps):
                if self.is_spent():
                    raise OptionError(f"The run has reached max_tokens, after {self.position.step:,} steps.")
                self._at = self._take(steps_of, self._at)[1]._replace(phase="loaded")
        finally:
            # No call comes first, at which Ctrl-C could arrive and leave these steps to pass for batches.
            running, self._running, self._is_busy = self._running, None, False
            if running:
                running.items.close()
            self.close()

    def stats(self) -> dict[str, Any]:
        """Counts up to the last batch handed out, over this rank's lanes."""
        assembly, position, *_ = self._at
        stats = stats_of(position, assembly.fingerprint_of_run(with_cuts=False))
        stats["wait_seconds"] = {"mean": self._waited / max(1, self._waits), "max": self._longest_wait}
        if self.encoder:
            stats |= {"engine": self.encoder.engine, "engine_reason": self.encoder.engine_reason}
        return stats

    def __len__(self) -> int:
        """Steps in an epoch or, with `max_tokens` and no epochs, in the run, where known without reading the data."""
        steps = known_steps(self.assembly.lane_maker, self.position)
        if steps is None:
            remedy = "count() reads the data and gives it" if self.finite else "it is endless without max_tokens"
            raise TypeError(f"This loader has no known length: {remedy}.")
        return steps

    def __bool__(self) -> bool:
        return True

    def count(self) -> int:
        """Read everything, and give the steps in this epoch or, if endless, in one pass. The position stays."""
        maker, position = self.assembly.lane_maker, self.position
        return known_steps(maker, position) or steps_in_epoch(maker, position, self.count_rows(position.epoch))

    def count_rows(self, epoch: int) -> int:
        """Over all ranks. It reads everything, unless their number is known."""
        return known_rows(self.assembly.lane_maker) or self._producer.count_rows(self.assembly, epoch)

    def plan(self, accumulate: Any = 1) -> dict[str, Any]:
        """What the whole run will read and cost on this many ranks, from a sample of the data. The position stays.

        `accumulate` is as for `optimizer_steps`.
        """
        check_first_records(self.blueprint, self.assembly.chains)
        return plan_of(self.assembly, Ramp.of(accumulate, "accumulate"))

    def validation(self, max_tokens: float | None = None, batch_size: int | None = None) -> dict[str, "Loader[BatchT]"]:
        """By source, a loader of what the run holds out of it or, without a holdout, of its validation split.

        Each `iter()` gives the same batches: all, or a shuffled part of `max_tokens` over all ranks. The loaders follow
        any state that this one loads, also later. `batch_size` is by default the run's largest.
        """
        loaders, wishes, too_small = dict[str, Loader[BatchT]](), Wishes(max_tokens, batch_size), []
        for name, part in held_out_of(self.assembly).items():
            if assembly := assembly_of(self.assembly, part, wishes):
                loaders[name] = loader = _Validation[BatchT](assembly, self._producer)
                loader.convert, self._followers[loader] = self.convert, partial(assembly_of, part=part, wishes=wishes)
            elif not part.split:
                too_small.append(part.too_small)
        if too_small and not loaders:
            raise OptionError(f"{too_small[0]} Start the run with a larger one, or with a number such as holdout=10.")
        if not loaders:
            raise OptionError(
                "No source holds anything out, or has a validation split. Start the run with a holdout, such as "
                "holdout=0.001. A folder that was prepared with one has only one side: prepare the other with "
                'subset="validation".'
            )
        for warning in too_small:
            log.warning("%s", warning)
        return loaders

    def close(self) -> None:
        """Stop the worker, and free what has been read. The state stays, and iterating again starts another."""
        # A step that is under way, in another thread or below a signal handler, needs them until it ends.
        self._is_closing = self._is_busy
        if not self._is_busy:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "Worker -> Batch\n" * self._producer.has_worker + self.assembly.tree

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A loader cannot be pickled or copied: save its state_dict(), and make a loader in each process. "
            "torch.distributed.checkpoint takes one only at the top level of its dict."
        )

    def _refuse_if_busy(self) -> None:
        if self._is_busy:
            raise OptionError(
                "This loader is in the middle of a step, for another thread or for the code that a signal has "
                "interrupted. Meanwhile only state_dict(), stats() and close() may be called. Use it from one thread."
            )

    def _stop(self) -> None:
        running, self._running = self._running, None
        if running:
            running.items.close()
        self.assembly.stop()

    def _stop_between_steps(self) -> None:
        self._refuse_if_busy()
        self._stop()

    def _move_to(self, at: Standing) -> None:
        self._stop_between_steps()
        self._at = at

    def _end_pass(self) -> None:
        if self._at.phase == "ending":
            self._at = self._at._replace(phase="start")

    def _next_batch(self, reader: object, first_of_pass: bool) -> Any:
        """Python runs signal handlers only at calls, so none may follow the line that moves the position on."""
        if self._at.error is not None:
            raise self._at.error
        if self.finite and not first_of_pass and self._at.reader not in (None, reader):
            raise OptionError("A newer iter() of this loader has left this one's epoch. Look with a second loader.")
        if first_of_pass:
            self.start_of_pass()
        started = time.perf_counter()
        self._refuse_if_busy()
        try:
            self._is_busy = True
            at, result = self._past_skipped_steps(self._at), _NO_BATCH
            if not at.is_spent:
                batch, at = self._take(self._producer.batches, at)
                result = self.convert(batch) if self.convert else batch
                at = self._past_skipped_steps(at)  # At once, so that a pass knows its last batch.
                waited = time.perf_counter() - started
                self._waits, self._waited = self._waits + 1, self._waited + waited
                self._longest_wait = max(self._longest_wait, waited)
            at = at if at.reader is reader else at._replace(reader=reader)
            if self._is_closing:
                self._stop()
            self._at, self._is_closing = at, False
        except BaseException as error:
            self._running = None  # Before any call, at which a second Ctrl-C could arrive.
            # After Ctrl-C the position still stands, so iterating may go on.
            if isinstance(error, Exception):
                self._at = self._at._replace(error=error)
            self._stop()
            raise
        finally:
            self._is_busy = False
        return result

    def _past_skipped_steps(self, at: Standing) -> Standing:
        """Those of `skip_steps` that come next. If they pass an epoch's end, it counts as reached."""
        options = self.options
        while options.skip_steps and options.skipped(at.position.step, at.position.step + 1) and not at.is_spent:
            after = self._take(self._producer.batches, at)[1]
            at = after._replace(phase="ending") if at.phase == "ending" else after
        return at

    def _take(self, start: Callable[[Assembly, Position, Budget], Items], at: Standing) -> tuple[Any, Standing]:
        """The next item, and where the loader stands once that is handed out."""
        if self._running is None or self._running.process != os.getpid():
            self._prepare(at)
            self._running = _Running(start(at.assembly, at.position, at.budget), os.getpid())
        item, after = next(self._running.items)
        at = at.after(after)
        if at.phase == "ending" or at.is_spent:
            self._stop()
        return item, at

    def _prepare(self, at: Standing) -> None:
        if get_worker_info():
            raise OptionError(
                "This loader runs in a DataLoader's worker. Each worker would give the same batches in every epoch, "
                "and no state would know of them. Iterate the loader itself: it has workers and prefetch of its own."
            )
        if self._running is not None:
            raise OptionError(
                "This process was forked while the loader was running, and has neither its worker nor files of its "
                "own. Make the loader in this process, or close() it before the fork."
            )
        assembly = at.assembly
        check_rank(self.options, self.layout)
        if self._checked is not assembly:
            check_first_records(self.blueprint, assembly.chains)
            # The samples and the kept values are made here, since a state holds them.
            sources = stats_of(at.position, assembly.fingerprint_of_run(with_cuts=True))["sources"]
            assembly.kept.work_out()
            epochs = {name: source["epochs"] for name, source in sources.items()}
            check_max_epochs(assembly.lane_maker, at.position.tokens, epochs)
            self._checked = assembly


class _Validation(Loader[BatchT]):
    """Each pass is the first, so that scores compare."""

    def __init__(self, assembly: Assembly, like: Producer) -> None:
        super().__init__(assembly, like)
        self._start = self._at

    def __iter__(self) -> Iterator[BatchT]:
        if self._at.phase != "loaded" or not self.position.epoch_row:
            self.rewind()
        return super().__iter__()

    def rewind(self) -> None:
        self._move_to(self._start)

    def start_anew(self, assembly: Assembly | None) -> None:
        """With what the run holds out under a state that it has loaded."""
        gone = OptionError("Under the loaded state this source holds nothing out. Call validation() again.")
        self._start = Standing.at(assembly) if assembly else self._start._replace(error=gone)
        self.rewind()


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
        if self._first and loader._at.phase == "behind":
            self._done, loader._at = True, loader._at._replace(phase="loaded")
        if self._done or loader.is_spent():
            loader._end_pass()
            raise StopIteration
        batch = loader._next_batch(self._token, self._first)
        self._first, self._done = False, loader._at.phase == "ending"
        return next(self) if batch is _NO_BATCH else batch
