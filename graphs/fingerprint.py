"""What a state must agree on with the loader that loads it."""

import json
from collections.abc import Iterable, Mapping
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
