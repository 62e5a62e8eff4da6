"""The graphs over what a run does not train on: each source's holdout, or else its validation split."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tokenloom.graphs.builder.assembly import Assembly, Host, assemble
from tokenloom.graphs.builder.leaks import sources_that_train_on
from tokenloom.graphs.builder.sources import unweighted
from tokenloom.graphs.builder.unused_options import unused_options
from tokenloom.nodes.core.ledger import Ledger, NoteFaults
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.split_names import VALIDATION, is_of, is_training
from tokenloom.schemas.errors import DataError, OptionError, printable
from tokenloom.schemas.options.common import ONE_PASS
from tokenloom.schemas.options.parsing import parse_options, values_of
from tokenloom.schemas.ramp import Ramp

_WINDOW_BYTES_PER_TOKEN, _LEAST_WINDOW = 4, 1 << 20


class HeldOut(NamedTuple):
    """What one validation loader reads."""

    source: str
    split: str | None = None
    """None for the source's holdout."""

    @property
    def too_small(self) -> str:
        return printable(f"Source {self.source!r} is too small for its holdout to give a row.")


class Wishes(NamedTuple):
    max_tokens: Any = None
    batch_size: Any = None


def held_out_of(run: Assembly) -> dict[str, HeldOut]:
    """By the names of their loaders. Some may turn out to hold nothing."""
    found, options = dict[str, HeldOut](), run.chains.options
    for name, source in run.chains.sources.items():
        splits: list[Any] = [None] if source.options.holdout else _validation_splits(source)
        found |= {f"{name}_{split}" if splits[1:] else name: HeldOut(name, split) for split in splits}
    if isinstance(options.data, Mapping) and is_training(options.dataset_split):
        others = (name for name in map(str, options.data) if name not in run.chains.sources)
        found |= {name: HeldOut(name, name) for name in others if is_of(name, VALIDATION)}
    return found


def basis_of(run: Assembly) -> object:
    """All that a loaded state may change about its validation."""
    return run.chains.sources, run.kept, run.lane_maker.known.keys() - run.chains.sources.keys()


def _validation_splits(source: Source[Any]) -> list[str]:
    if source.whole_folders:  # The run began by training on them.
        return []
    groups = source.file_groups
    read = {group.split for group in groups if group.is_read}
    left_out = dict.fromkeys(group.split for group in groups if group.split not in read)
    named = [split for split in left_out if split and is_of(split, VALIDATION)]
    if named or any(read):
        return named
    return [VALIDATION] if source.split_field.leaves_out_validation and source.split_field.is_in(source.files) else []


def assembly_of(run: Assembly, part: HeldOut, wishes: Wishes) -> Assembly | None:
    """None if it has no row. A holdout has the run's geometry and listing, so it picks the very same records."""
    blueprint, source, name = run.blueprint, run.chains.sources.get(part.source), part.source
    changes = ONE_PASS | {"seed": 0} | _sizes(run, wishes) | (unused_options(source) if source else {})
    if part.split:
        changes |= {"dataset_split": part.split, "holdout": 0, "repeats": 1, "subset": "train"}
    else:
        changes |= {"subset": "validation"}
    if source is None:
        entry = next(entry for key, entry in blueprint.options.data.items() if str(key) == name)
        changes["data"] = {name: unweighted(entry)}
    else:
        data = _data_with(source, part.split)
        changes["data"] = {name: data} if isinstance(blueprint.options.data, Mapping) else data
    options = source.options if source else blueprint.options
    own = replace(blueprint, recipe={**blueprint.recipe, **changes}, options=replace(options, **changes))
    if source and not part.split:
        host = Host({name: source.selection.copied()})
        held = assemble(own, run.chains.geometry, run.chains.whole_folders, run.kept.known, host)
        span = {"span": source.reading.record_tokens}
        held = held.following({name: held.fingerprint.sources[name].model_copy(update=span)}, run.kept.known)
    else:
        held = assemble(own, run.chains.geometry, (), run.kept.known)
    if not _has_rows(held, name):
        return None
    for other in sources_that_train_on(run, held.chains.sources[name]):
        remedy = "Start a run in which both have the same holdout and dataset_split, or validate on other files"
        raise OptionError(
            printable(f"Source {other!r} trains on records that {name!r} keeps for validation. {remedy}.")
        )
    return held


def _data_with(source: Source[Any], split: str | None) -> Any:
    """Its data or, where only some of its folders have that split, those."""
    folders = [group.folder for group in source.file_groups if split and group.split == split]
    is_list = isinstance(source.options.data, list | tuple) and getattr(source.options, "domains", None) is None
    lacks_it = {group.folder for group in source.file_groups} - {*folders}
    return folders if is_list and folders and lacks_it else source.options.data


def _sizes(run: Assembly, wishes: Wishes) -> dict[str, Any]:
    options, layout, row_tokens = run.chains.options, run.chains.layout, run.lane_maker.budget.row_tokens
    size = max(Ramp.of(options.batch_size).sizes) if wishes.batch_size is None else wishes.batch_size
    given = {"batch_size": size, "max_tokens": wishes.max_tokens}
    wished = parse_options(type(options), values_of(options) | given)
    if wished.max_tokens is None:
        return {"batch_size": wished.batch_size}
    if not row_tokens:
        raise OptionError("max_tokens counts rows times seq_len, and no step of this graph has a seq_len. Give it one.")
    whole_step = Ramp.of(wished.batch_size).at(0) * layout.world_size
    unit = whole_step if run.blueprint.depends_on_batch_size else layout.together
    # Filling the run's window with held-out records could take all the data.
    window = min(options.shuffle_window, max(_LEAST_WINDOW, _WINDOW_BYTES_PER_TOKEN * wished.max_tokens))
    rows = math.ceil(wished.max_tokens / row_tokens / unit) * unit
    return {"batch_size": wished.batch_size, "epoch_size": rows, "shuffle": True, "shuffle_window": window}


def _has_rows(held: Assembly, name: str) -> bool:
    source = held.chains.sources[name]
    by_field = source.options.dataset_split == VALIDATION and not any(file.split for file in source.files)
    try:
        with Ledger(faults := NoteFaults()):
            if by_field and not source.split_field.has_any():
                return False
            held.chains.ensure_rows(source)
    except DataError as error:
        return error.kind != "no_rows" or faults.count > 0  # A fault is raised when the loader comes to it.
    finally:
        held.stop()
    return True
