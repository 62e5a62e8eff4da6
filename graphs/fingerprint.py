"""What a state must agree on with the loader that loads it, and messages that name any difference."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from hashlib import sha256
from typing import Any

from pydantic_core import to_jsonable_python

from tokenloom.nodes.sources.indices import shards_per_group
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import FREE, Options
from tokenloom.schemas.options.parsing import marked, values_of
from tokenloom.schemas.state import Fingerprint, SourcePrint

_MOST_FILES_LISTED = 16
_LONGEST_VALUE = 200


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


def digest_of_files(files: Iterable[DataFile]) -> str:
    """By relative path and size, so that the data may move."""
    return digest(json.dumps([(file.name, file.size) for file in files]))


def fingerprint_of(
    options: Options, sources: Mapping[str, Source[Options]], encoder: Encoder | None, extra: Mapping[str, Any]
) -> Fingerprint:
    shared = _shaping(options)
    return Fingerprint(
        graph=type(options).__name__.removesuffix("Options") or "build",
        options=shared | to_jsonable_python(extra),
        tokenizer=encoder.fingerprint if encoder else None,
        sources={name: _source_print(source, shared) for name, source in sources.items()},
    )


def _shaping(options: Options) -> dict[str, Any]:
    """The options that shape the stream, as JSON. Functions are left out, and long values become digests."""
    free = marked(type(options), FREE)
    values = {name: value for name, value in values_of(options).items() if name not in free}
    plain = to_jsonable_python(values | {"lanes": options.lane_count}, fallback=lambda value: None)
    texts = {name: json.dumps(value, sort_keys=True) for name, value in plain.items()}
    return {name: plain[name] if len(text) <= _LONGEST_VALUE else f"#{digest(text)}" for name, text in texts.items()}


def _source_print(source: Source[Options], shared: Mapping[str, Any]) -> SourcePrint:
    own = {name: value for name, value in _shaping(source.options).items() if value != shared[name]}
    if source.indexed and (group := shards_per_group(source)) < len(source.index.files):
        own["shards shuffled together (all, if local and not compressed)"] = group
    if revisions := {file.meta["revision"] for file in source.files if "revision" in file.meta}:
        own["revision"] = sorted(revisions)
    few = len(source.files) <= _MOST_FILES_LISTED
    return SourcePrint(
        digest=digest_of_files(source.files),
        files=len(source.files),
        size=source.size,
        listing={file.name: file.size for file in source.files} if few else None,
        options=own,
        weight=source.weight,
    )


def differences(saved: Fingerprint, now: Fingerprint, allowed: Collection[str]) -> Iterator[str]:
    if saved.graph != now.graph:
        yield f"it was saved by another graph ({saved.graph}, not {now.graph})"
        return
    if saved.tokenizer != now.tokenizer:
        yield "the tokenizer is another: its vocabulary, its rules or its special tokens differ"
    yield from _changed_options(saved.options, now.options)
    for name in sorted(saved.sources.keys() & now.sources.keys()):
        before, after = saved.sources[name], now.sources[name]
        if before.digest != after.digest:
            yield f"the files of source {name!r} changed ({_changed_files(before, after)})"
        yield from (f"in source {name!r}, {change}" for change in _changed_options(before.options, after.options))
    yield from mix_differences(saved, now, allowed)
    if not now.options["repeat"] and _weighted(saved) != _weighted(now):
        yield "only one of the two mixes has weights, and without repeat=True their epochs are not alike"


def _weighted(fingerprint: Fingerprint) -> bool:
    return any(source.active and source.weight is not None for source in fingerprint.sources.values())


def mix_differences(saved: Fingerprint, now: Fingerprint, allowed: Collection[str]) -> Iterator[str]:
    active = [name for name, source in saved.sources.items() if source.active]
    if active != list(now.sources) and "sources" not in allowed:
        yield f'the sources were {active} and are {list(now.sources)} (to go on, add "sources" to allow_changes)'
    before, after = (
        {name: side.sources[name].weight for name in active if name in now.sources} for side in (saved, now)
    )
    if "weights" not in allowed and not all(map(math.isclose, _shares(before), _shares(after))):
        yield f'the weights were {before} and are {after} (to go on, add "weights" to allow_changes)'


def _shares(weights: Mapping[str, float | None]) -> list[float]:
    total = sum(weight or 0 for weight in weights.values()) or 1
    return [-1 if weight is None else weight / total for weight in weights.values()]


def _changed_options(saved: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(saved.keys() | now.keys()):
        if saved.get(name) != now.get(name):
            yield f"{name} was {saved.get(name)!r} and is {now.get(name)!r}"


def _changed_files(before: SourcePrint, after: SourcePrint) -> str:
    if before.listing is None or after.listing is None:
        return f"{before.files:,} files of {before.size:,} bytes then, {after.files:,} of {after.size:,} now"
    old, new = before.listing, after.listing
    changes = [f"{name} is gone" for name in old if name not in new]
    changes += [f"{name} is new" for name in new if name not in old]
    changes += [
        f"{name} had {old[name]:,} bytes and has {new[name]:,}" for name in old if old[name] != new.get(name, old[name])
    ]
    return ", ".join(changes) or "their order differs"
