"""The graphs over what a run does not train on: each source's holdout, or else its validation split."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tokenloom.graphs.builder.assembly import Assembly, Host, assemble
from tokenloom.graphs.builder.sources import unweighted
from tokenloom.graphs.builder.unused_options import unused_options
from tokenloom.nodes.core.ledger import uncounted
from tokenloom.nodes.io.sources.index import holdout_key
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


class Wishes(NamedTuple):
    max_tokens: Any = None
    batch_size: Any = None


_ALL = Wishes()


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


def assembly_of(run: Assembly, part: HeldOut, wishes: Wishes = _ALL) -> Assembly | None:
    """None if it has no row. A holdout has the run's geometry and listing, so it picks the very same records."""
    blueprint, source, name = run.blueprint, run.chains.sources.get(part.source), part.source
    changes = ONE_PASS | _sizes(run, wishes) | (unused_options(source) if source else {})
    if part.split:
        changes |= {"dataset_split": part.split, "holdout": 0, "repeats": 1, "subset": "train"}
    else:
        changes |= {"subset": "validation"}
    if source is None:
        entry = next(entry for key, entry in blueprint.options.data.items() if str(key) == name)
        changes["data"] = {name: unweighted(entry)}
    else:
        changes["data"] = (
            {name: source.options.data} if isinstance(blueprint.options.data, Mapping) else source.options.data
        )
    options = source.options if source else blueprint.options
    own = replace(blueprint, recipe={**blueprint.recipe, **changes}, options=replace(options, **changes))
    if source and not part.split:
        host, whole = Host({name: source.selection.copied()}), [name] * source.whole_folders
        held = assemble(own, run.chains.geometry, whole, run.kept.known, host)
        span = {"span": source.reading.record_tokens}
        held = held.following({name: held.fingerprint.sources[name].model_copy(update=span)}, run.kept.known)
    else:
        held = assemble(own, run.chains.geometry, (), run.kept.known)
    if not _has_rows(held, name):
        return None
    for other in _trained_on_by(run, held.chains.sources[name], part):
        remedy = "Give both the same holdout and dataset_split, in a new run" if not part.split else "Give it one split"
        raise OptionError(
            printable(f"Source {other!r} trains on records that {name!r} keeps for validation. {remedy}.")
        )
    return held


def _sizes(run: Assembly, wishes: Wishes) -> dict[str, Any]:
    options, layout, row_tokens = run.chains.options, run.chains.layout, run.lane_maker.budget.row_tokens
    given = {"batch_size": wishes.batch_size or max(Ramp.of(options.batch_size).sizes), "max_tokens": wishes.max_tokens}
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
    return {"batch_size": wished.batch_size, "epoch_size": rows, "shuffle_window": window}


def _has_rows(held: Assembly, name: str) -> bool:
    source = held.chains.sources[name]
    by_field = source.options.dataset_split == VALIDATION and not any(file.split for file in source.files)
    try:
        with uncounted(silent=True):
            if by_field and not source.split_field.has_any():
                return False
            held.chains.ensure_rows(source)
    except DataError as error:
        return error.kind != "no_rows"  # Any other is raised when the loader comes to it.
    finally:
        held.stop()
    return True


def _trained_on_by(run: Assembly, held: Source[Any], part: HeldOut) -> Iterator[str]:
    """The sources, also those that have left the mix, that read the same files and do not leave those records out."""
    files, holdout, geometry = {file.path: file for file in held.files}, held.options.holdout, held.geometry

    def leaves_out(other: float) -> bool:
        return bool((other < 1) == (holdout < 1) and other >= holdout)

    for name, source in run.chains.sources.items():
        shared = [file for file in source.files if file.path in files and not file.left_out]
        if not shared or source.options.subset != "train":
            continue
        same_keys = all(holdout_key(file, geometry) == holdout_key(files[file.path], geometry) for file in shared)
        by_field = source.split_field.leaves_out_validation and not any(files[file.path].split for file in shared)
        if not (by_field if part.split else leaves_out(source.options.holdout) and same_keys):
            yield name
    for name, saved in () if part.split else run.lane_maker.known.items():
        is_same = name not in run.chains.sources and saved.digest == run.fingerprint.sources[part.source].digest
        if is_same and not leaves_out((run.fingerprint.options | saved.options)["holdout"]):
            yield name
