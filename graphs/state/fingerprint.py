"""What a state must agree on with the loader that loads it, and naming each way in which it does not."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from tokenloom.graphs.builder.blueprint import Blueprint
from tokenloom.graphs.builder.context import Context
from tokenloom.graphs.state.listings import FEW_FILES, listing_of
from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.digests import digest, digest_of_files
from tokenloom.nodes.core.step import GraphStep
from tokenloom.nodes.io.sources.indices import shards_per_group
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.stream.weights import Schedule, shares_at, turning_points
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.options.common import FREE, Options
from tokenloom.schemas.options.parsing import marked, values_of
from tokenloom.schemas.state import Fingerprint, SourcePrint

_MOST_FILES_LISTED = 4096
"""Over all sources, unless the run may gain files. Every rank's state holds the listing."""
_LONGEST_VALUE = 200


def fingerprint_of(
    blueprint: Blueprint, context: Context, weights: Mapping[str, Schedule], declared: Iterable[Declaration]
) -> Fingerprint:
    options, graph = blueprint.options, blueprint.recipe["graph"]
    shared = _shaping(options, context.geometry)
    few = sum(len(source.files) for source in context.sources.values()) <= _MOST_FILES_LISTED
    lists = few or "files" in options.allow_changes
    found = Fingerprint(
        graph=graph if graph == "build" else graph.title().replace("_", ""),
        options=shared,
        tokenizer=context.encoder.fingerprint if context.encoder else None,
        sources={name: _source_print(one, shared, weights.get(name), lists) for name, one in context.sources.items()},
    )
    for own in declared:
        found.options |= to_jsonable_python(own.fingerprint)
        for name, values in own.source_fingerprint.items():
            found.sources[name].options |= to_jsonable_python(values)
    if added := [described(step) for stage in blueprint.stages(options) for step in stage if step in options.steps]:
        found.options["steps"] = added
    return found


def _shaping(options: Options, geometry: Geometry) -> dict[str, Any]:
    """The options that shape the stream, as JSON. Functions are left out, and long values become digests."""
    free = marked(type(options), FREE)
    values = {name: value for name, value in values_of(options).items() if name not in free}
    as_json = to_jsonable_python(values | {"lanes": options.lane_count(geometry)}, fallback=lambda value: None)
    texts = {name: json.dumps(value, sort_keys=True) for name, value in as_json.items()}
    return {name: as_json[name] if len(text) <= _LONGEST_VALUE else f"#{digest(text)}" for name, text in texts.items()}


def defaults_of(options: Options) -> dict[str, Any]:
    """What a state means that lacks an option, because it is older."""
    found = {field.name: field.default for field in fields(options) if field.default is not MISSING}
    return {name: to_jsonable_python(value) for name, value in found.items() if name not in marked(type(options), FREE)}


def described(step: GraphStep) -> str:
    """Its name and keywords. The module is left out, since a script's is "__main__" only when it is run."""
    texts = {name: json.dumps(_as_json(value), sort_keys=True) for name, value in sorted(step.keywords.items())}
    keywords = [f"{name}={text if len(text) <= _LONGEST_VALUE else '#' + digest(text)}" for name, text in texts.items()]
    return f"{step.node.saved_as}({', '.join(keywords)})"


def _as_json(value: Any) -> Any:
    """The same in every process. A function counts by its name, and an object by its `fingerprint` or its class."""
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json, value), key=repr)
    if isinstance(value, Mapping):
        return {str(name): _as_json(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, partial):
        return _as_json([value.func, value.args, value.keywords])
    if hasattr(value, "__qualname__"):
        return value.__name__
    if hasattr(value, "fingerprint"):
        return _as_json(value.fingerprint)
    if is_dataclass(value):
        return _as_json({field.name: getattr(value, field.name) for field in fields(value)})
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterator):
        raise OptionError("A step's keyword cannot be an iterator, since each lane makes its own node. Pass a list.")
    return to_jsonable_python(value, bytes_mode="hex", fallback=lambda other: type(other).__name__)


def _source_print(
    source: Source[Options], shared: Mapping[str, Any], weight: Schedule | None, lists: bool
) -> SourcePrint:
    own = {name: value for name, value in _shaping(source.options, source.geometry).items() if value != shared[name]}
    if source.indexed and (group := shards_per_group(source)) < len(source.index.files):
        own["shards shuffled together (all, if local and not compressed)"] = group
    if revisions := {file.revision for file in source.files if file.revision is not None}:
        own["revision"] = sorted(revisions)
    added = list(source.selection.added)
    return SourcePrint(
        digest=digest_of_files(source.files),
        files=len(source.files),
        size=source.size,
        listing=listing_of(source.files) if lists or added or len(source.files) <= FEW_FILES else None,
        added=added,
        options=own,
        weight=weight.as_written if weight else None,
        span=source.reading.record_tokens,
        whole_folders=source.whole_folders,
    )


def differences(
    saved: Fingerprint,
    now: Fingerprint,
    allowed: Collection[str],
    defaults: Mapping[str, Any],
    tokens: int,
    files: Mapping[str, str],
) -> Iterator[str]:
    """`tokens` says how far the saved run has come, and `files` how those of some sources differ."""
    if saved.graph != now.graph:
        yield f"it was saved by another graph ({saved.graph}, not {now.graph})"
        return
    if saved.tokenizer != now.tokenizer:
        yield "the tokenizer is another: its vocabulary, its rules or its special tokens differ"
    yield from _changed_options({**defaults, **saved.options, "seq_len": now.options.get("seq_len")}, now.options)
    lengths = saved.options.get("seq_len"), now.options.get("seq_len")
    if lengths[0] != lengths[1] and not ("seq_len" in allowed and all(lengths)):
        remedy = 'with concat packing, to go on, add "seq_len" to allow_changes'
        yield f"seq_len was {lengths[0]} and is {lengths[1]} ({remedy})"
    for name in sorted(saved.sources.keys() & now.sources.keys()):
        before, after = saved.sources[name], now.sources[name]
        if before.digest != after.digest:
            yield f"the files of source {name!r} changed {files.get(name, '(one is listed twice)')}"
        yield from (f"in source {name!r}, {change}" for change in _changed_options(before.options, after.options))
    for change, leave in mix_differences(saved, now, tokens):
        if leave not in allowed:
            yield f'{change} (to go on, add "{leave}" to allow_changes)'
    if not now.options["repeat"] and _weighted(saved) != _weighted(now):
        yield "only one of the two mixes has weights, and without repeat=True their epochs are not alike"


def _weighted(fingerprint: Fingerprint) -> bool:
    return any(source.active and source.weight is not None for source in fingerprint.sources.values())


def mix_differences(saved: Fingerprint, now: Fingerprint, tokens: float) -> Iterator[tuple[str, str]]:
    """Each with the word in allow_changes that permits it. Weights count up to so many tokens."""
    active = [name for name, source in saved.sources.items() if source.active]
    if active != list(now.sources):
        yield f"the sources were {active} and are {list(now.sources)}", "sources"
    before, after = (
        {name: side.sources[name].weight for name in active if name in now.sources} for side in (saved, now)
    )
    if not _same_shares(before, after, tokens):
        yield f"the weights were {before} and are {after}", "weights"


def _same_shares(before: Mapping[str, Any], after: Mapping[str, Any], tokens: float) -> bool:
    if not before or None in [*before.values(), *after.values()]:
        return before == after
    old, new = ({name: Schedule.of(weight) for name, weight in side.items()} for side in (before, after))
    turns = turning_points([*old.values(), *new.values()])
    end = min(tokens, turns[-1] + 1)
    past = np.array([point for point in turns if point < end] + [end])
    # A share is a quotient of two lines, which three points of a stretch decide.
    places = (past, True), (past[:-1], False), ((past[:-1] + past[1:]) / 2, False)
    return all(np.allclose(shares_at(old, *at), shares_at(new, *at), rtol=1e-9, atol=0) for at in places)


def _changed_options(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(saved.keys() | now.keys()):
        if saved.get(name) != now.get(name):
            yield f"{name} was {saved.get(name)!r} and is {now.get(name)!r}"
