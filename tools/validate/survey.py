"""One pass over each source of a recipe, through its real graph."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenloom.schemas.errors import DataError, FileError
from tokenloom.schemas.options.common import MIB
from tokenloom.tools.common.loaders import loader_to_view
from tokenloom.tools.common.sequences import sequences_of
from tokenloom.tools.common.totals import BatchCounter, Bin, SourceTotals, histogram, losses_of
from tokenloom.tools.validate.contents import Contents, contents_of
from tokenloom.tools.validate.faults import Fault, Faults, TooManyFaults
from tokenloom.tools.validate.mistakes import Mistake, Watch, repeated_sources

if TYPE_CHECKING:
    from tokenloom.graphs import Loader

_ONE_PASS = {
    "repeat": False,
    "epoch_size": None,
    "max_tokens": None,
    "max_epochs": None,
    "drop_last": False,
    "lanes": None,
    "rank": 0,
    "world_size": 1,
}


@dataclass
class Report:
    faults: list[Fault]
    sources: dict[str, SourceTotals]
    losses: dict[str, int]
    """What was dropped, cut or repaired, by reason."""
    lengths: list[Bin]
    batch_size: int | None
    """None, with no figures at all, if a damaged index kept the loader from being made."""
    world_size: int | None
    steps_per_epoch: int | None
    """For an endless loader, the steps that hold as many rows as the data. None if some of it was not read."""
    warnings: list[Mistake]
    contents: dict[str, Contents] = field(default_factory=dict)
    """Each source's files and fields."""


def survey(recipe: Mapping[str, Any], sample: int | None, max_faults: int, advance: Callable[[int], None]) -> Report:
    faults = Faults(max_faults)
    try:
        ready = _Survey(recipe, sample, faults)
    except FileError as error:
        _add_damage(faults, error, recipe)
        return Report(faults.listed(), {}, {}, [], None, None, None, [])
    return ready.run(advance)


def _add_damage(faults: Faults, first: FileError, recipe: Mapping[str, Any]) -> None:
    from tokenloom.tools.validate.shards import damaged_shards

    for error in (first, *(other for other in damaged_shards(recipe) if other.file != first.file)):
        faults.add(error)


class _Survey:
    def __init__(self, recipe: Mapping[str, Any], sample: int | None, faults: Faults) -> None:
        self._recipe, self._sample, self._faults = recipe, sample, faults
        self._whole = loader_to_view(recipe, on_error=self._faults.add, prefetch=0)
        self._watch = Watch(self._whole)
        self._lengths: Counter[int] = Counter()
        self._losses: Counter[str] = Counter()
        self._stream_rows = 0
        """Fillers included, since they take a place in a step."""

    def run(self, advance: Callable[[int], None]) -> Report:
        sources = {name: self._read(name, advance) for name in self._whole.sources}
        layout = self._whole.layout
        return Report(
            self._faults.listed(),
            sources,
            dict(sorted(self._losses.items())),
            histogram(self._lengths),
            layout.batch_size,
            layout.world_size,
            self._steps(list(sources.values())),
            [*self._watch.mistakes(), *repeated_sources(sources)],
            {name: contents_of(self._whole, name, self._sample) for name in sources},
        )

    def _read(self, name: str, advance: Callable[[int], None]) -> SourceTotals:
        source = self._whole.sources[name]
        totals = SourceTotals(len(source.files), source.weight)
        counter = BatchCounter(totals)
        self._faults.start_source()
        with self._one_pass(name) as loader:
            try:
                for batch in loader:
                    if self._sample is not None and totals.rows >= self._sample:
                        break
                    sequences = sequences_of(batch, loader)
                    counter.add(batch, sequences)
                    self._watch.add(batch, sequences)
                    self._lengths.update(sequences.lengths().tolist())
                    self._stream_rows += len(batch.info.filler)
                    advance(len(batch.info.filler))
                else:
                    totals.complete = True
            except TooManyFaults:
                pass
            except FileError as error:
                _add_damage(self._faults, error, {**self._recipe, "data": self._data_of(name)})
            except DataError as error:
                totals.complete = error.kind == "no_rows"
                # Where faults are why no row is left, they say more.
                if not (totals.complete and self._faults.any_in_source):
                    self._faults.add(error)
            self._losses.update(losses_of(loader))
        return totals

    def _data_of(self, name: str) -> Any:
        from tokenloom.graphs.builder.sources import unweighted

        data = self._recipe["data"]
        if isinstance(data, Mapping):
            entry = next(entry for key, entry in data.items() if str(key) == name)
            data = {name: unweighted(entry)}
        return data

    def _one_pass(self, name: str) -> "Loader":
        from tokenloom.graphs.builder.unused_options import unused_options

        # A sample is shuffled, so that it draws on many files, but through a window that fills at once.
        order = {"shuffle": self._sample is not None, "shuffle_window": MIB}
        own = {"data": self._data_of(name), "tokenizer": self._whole.encoder, "on_error": self._faults}
        # In a mix, an option may be meant for another source alone.
        own |= unused_options(self._whole.sources[name])
        if self._whole.blueprint.depends_on_batch_size:
            own["batch_size"] = self._whole.layout.global_batch
        return loader_to_view(self._recipe, **_ONE_PASS, **order, **own)

    def _steps(self, sources: list[SourceTotals]) -> int | None:
        from tokenloom.graphs.plan.stepping import Stepping

        options, rows = self._whole.options, self._stream_rows
        if options.epoch_size and (options.repeat or any(source.weight for source in sources)):
            rows = options.epoch_size
        elif not all(source.complete for source in sources):
            return None
        return Stepping.of(self._whole.assembly.lane_maker).batches(self._whole.assembly.chains.epochs.cut(rows))
