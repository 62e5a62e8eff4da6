"""Naming each way in which a saved fingerprint differs from a loader's own."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tokenloom.schemas.state import Fingerprint, SourcePrint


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
