"""Writing one part of a prepared dataset."""

from collections.abc import Callable
from inspect import getsource
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from torchdata.nodes import BaseNode

from tokenloom.graphs.run.loader import Loader
from tokenloom.nodes.core.digests import digest
from tokenloom.nodes.core.ledger import Ledger, count
from tokenloom.nodes.core.step import GraphStep
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.formats.megatron import index_of
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.sources.records import records_of
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.tasks.context.build import window_of
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.files import Split
from tokenloom.schemas.items import Documents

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


def _steps_to_write(graph: str, loader: Loader, source: Source[Any]) -> list[GraphStep]:
    """Those that lead to what is stored. The user's own must be among them, or they would be lost."""
    route = loader.assembly.chains.routes[source.name]
    if route.record_tokens:
        raise OptionError(f"Source {source.name!r} holds windows already, which {graph} reads as they are.")
    if source.options.repeats != 1:
        raise OptionError("prepare stores each record once. Give repeats to the graph that reads the output.")
    steps = route.steps
    if graph == "pretrain":
        steps = steps[: max(place for place, step in enumerate(steps) if Documents in step.takes)]
    for step in loader.options.steps:
        if step not in steps:
            raise OptionError(
                f"{step.name} comes after what prepare stores. Give it to the graph that reads the output."
            )
    return steps


def write_part(graph: str, source: Source[Any], loader: Loader, stem: Path) -> dict[str, int]:
    """Writes files named like `stem`, unless the part gives nothing, and returns what was counted."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    with Ledger(loader.assembly.chains.policy.afresh()) as ledger:
        records, steps = records_of(source, Interleave(source)), _steps_to_write(graph, loader, source)
        WRITERS[graph](loader.assembly.chains.joined(records, steps, source), loader, stem)
    if not ledger.counts.get("records"):
        for file in stem.parent.iterdir():
            file.unlink()
    return dict(ledger.counts)


def _refuse_loss(flags: Any) -> None:
    if flags is not None and not flags.all():
        raise OptionError(
            "prepare stores ids alone, so the records' labels or masks would be lost. Read them as they are."
        )


def _write_documents(blocks: BaseNode[Any], loader: Loader, stem: Path) -> None:
    """Megatron's pair of files, whose index keeps the boundaries of documents even where one holds an EOS."""
    encoder, eos_id = loader.encoder, loader.assembly.form.eos_id
    small = encoder is not None and max(encoder.vocab_size - 1, eos_id or 0) < 2**16 and not loader.options.steps
    dtype = np.dtype("<u2" if small else "<i4")
    sizes = [np.empty(0, np.int64)]
    with stem.with_suffix(".bin").open("wb") as file:
        for documents in blocks:
            _refuse_loss(documents.loss)
            file.write(documents.ids.astype(dtype).data)
            sizes.append(np.diff(documents.offsets))
    lengths = np.concatenate(sizes)
    stem.with_suffix(".idx").write_bytes(index_of(lengths, dtype))
    count("records", len(lengths))
    count("tokens", lengths.sum())


def _write_windows(windows: BaseNode[Any], loader: Loader, stem: Path) -> None:
    names = ("prev_token_ids", "token_ids")
    schema = pa.schema([(name, pa.list_(pa.int32())) for name in names])
    with pa.ipc.new_file(stem.with_suffix(".arrow"), schema) as writer:
        while rows := list(islice(windows, _WINDOWS_IN_A_BATCH)):
            for row in rows:
                _refuse_loss(row.fields.get("loss"))
            records = [window_of(row, loader.assembly.form.seq_len or 0) for row in rows]
            writer.write(pa.record_batch([[record[name] for record in records] for name in names], schema))
            count("records", len(rows))
            count("tokens", sum(row.tokens for row in rows))


WRITERS: dict[str, Callable[[BaseNode[Any], Loader, Path], None]] = {
    "pretrain": _write_documents,
    "context": _write_windows,
}
