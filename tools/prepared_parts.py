"""Writing one part of a prepared dataset."""

from collections.abc import Callable
from inspect import getsource
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.graphs.chains import records_of
from tokenloom.graphs.fingerprint import digest
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.prebuilt.context import text_windows
from tokenloom.graphs.prebuilt.pretrain import tokenized
from tokenloom.nodes.core.ledger import Ledger, Policy, count
from tokenloom.nodes.formats import FORMATS
from tokenloom.nodes.formats.megatron import index_of
from tokenloom.nodes.sources.interleave import Interleave
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.files import Split

_WINDOWS_IN_A_BATCH = 256


def parts_of(loader: Loader, part_bytes: int) -> list[Source[Any]]:
    """The data in order, cut where its formats allow. The cuts don't depend on who writes the parts."""
    return [
        source.part(split)
        for source in loader.sources.values()
        for file in source.files
        if file.size
        for split in (
            FORMATS[file.format].cut(file, part_bytes, source.reading)
            if file.size > part_bytes
            else [Split(file, 0, file.size)]
        )
    ]


def versions_of(loader: Loader) -> dict[str, str]:
    """What a state's fingerprint leaves to its checksums, which finished parts don't have."""
    sources = loader.sources.values()
    functions = [_code(one) for own in sources for one in (own.options.filter, own.options.transform) if one]
    stamps = [file.stamp for own in sources for file in own.files]
    return {"file_times": digest(repr(stamps)), "functions": digest(repr(functions))}


def _code(function: Any) -> str:
    try:
        return getsource(function)
    except (OSError, TypeError):
        return str(getattr(function, "__qualname__", type(function).__qualname__))


def write_part(graph: str, source: Source[Any], encoder: Encoder | None, stem: Path) -> dict[str, int]:
    """Writes files named like `stem`, unless the part gives nothing, and returns what was counted."""
    stem.parent.mkdir(exist_ok=True)
    with Ledger(Policy(source.options.on_error, source.options.max_errors)) as ledger:
        WRITERS[graph](source, encoder, stem)
    if not ledger.counts.get("records"):
        for file in stem.parent.iterdir():
            file.unlink()
    return dict(ledger.counts)


def _write_documents(source: Source[Any], encoder: Encoder | None, stem: Path) -> None:
    """Megatron's pair of files, whose index keeps the boundaries of documents even where one holds an EOS."""
    small = encoder is not None and max(encoder.vocab_size - 1, source.options.eos_id or 0) < 2**16
    dtype = np.dtype("<u2" if small else "<i4")
    blocks = [np.empty(0, np.int64)]
    with stem.with_suffix(".bin").open("wb") as file:
        for documents in tokenized(records_of(source, Interleave(source)), source.options, encoder):
            file.write(documents.ids.astype(dtype).data)
            blocks.append(np.diff(documents.offsets))
    lengths = np.concatenate(blocks)
    stem.with_suffix(".idx").write_bytes(index_of(lengths, dtype))
    count("records", len(lengths))
    count("tokens", lengths.sum())


def _write_windows(source: Source[Any], encoder: Encoder | None, stem: Path) -> None:
    names = ("prev_token_ids", "token_ids")
    schema = pa.schema([(name, pa.list_(pa.int32())) for name in names])
    windows = text_windows(records_of(source, Interleave(source)), source, encoder)
    with pa.ipc.new_file(stem.with_suffix(".arrow"), schema) as writer:
        while rows := list(islice(windows, _WINDOWS_IN_A_BATCH)):
            writer.write(pa.record_batch([[row.fields["record"][name] for row in rows] for name in names], schema))
            count("records", len(rows))
            count("tokens", sum(row.tokens for row in rows))


WRITERS: dict[str, Callable[[Source[Any], Encoder | None, Path], None]] = {
    "pretrain": _write_documents,
    "context": _write_windows,
}
