"""What a state must agree on with the loader that loads it."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import partial
from typing import Any

from pydantic_core import to_jsonable_python

from tokenloom.nodes.core.digests import digest, digest_of_files
from tokenloom.nodes.core.graph_step import GraphStep
from tokenloom.nodes.io.sources.indices import shards_per_group
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.geometry import Geometry
from tokenloom.schemas.options.common import FREE, Options
from tokenloom.schemas.options.parsing import marked, values_of
from tokenloom.schemas.state import Fingerprint, SourcePrint

_MOST_FILES_LISTED = 16
_LONGEST_VALUE = 200


def fingerprint_of(
    options: Options,
    geometry: Geometry,
    sources: Mapping[str, Source[Options]],
    encoder: Encoder | None,
    extra: Mapping[str, Any],
) -> Fingerprint:
    shared = _shaping(options, geometry)
    return Fingerprint(
        graph=type(options).__name__.removesuffix("Options") or "build",
        options=shared | to_jsonable_python(extra),
        tokenizer=encoder.fingerprint if encoder else None,
        sources={name: _source_print(source, shared) for name, source in sources.items()},
    )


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
    """Its class and keywords. The module is left out, since a script's is "__main__" only when it is run."""
    texts = {name: json.dumps(_as_json(value), sort_keys=True) for name, value in sorted(step.keywords.items())}
    keywords = [f"{name}={text if len(text) <= _LONGEST_VALUE else '#' + digest(text)}" for name, text in texts.items()]
    return f"{step.name}({', '.join(keywords)})"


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


def _source_print(source: Source[Options], shared: Mapping[str, Any]) -> SourcePrint:
    own = {name: value for name, value in _shaping(source.options, source.geometry).items() if value != shared[name]}
    if source.indexed and (group := shards_per_group(source)) < len(source.index.files):
        own["shards shuffled together (all, if local and not compressed)"] = group
    if revisions := {file.revision for file in source.files if file.revision is not None}:
        own["revision"] = sorted(revisions)
    few = len(source.files) <= _MOST_FILES_LISTED
    return SourcePrint(
        digest=digest_of_files(source.files),
        files=len(source.files),
        size=source.size,
        listing={file.name: file.size for file in source.files} if few else None,
        options=own,
        weight=source.weight,
        whole_folders=source.whole_folders,
    )
