"""Finding the sources of a mix that train on what another keeps for validation."""

import os
from collections.abc import Iterator
from typing import Any

from tokenloom.graphs.builder.assembly import Assembly
from tokenloom.graphs.state.listings import sizes_in
from tokenloom.nodes.io.sources.index import holdout_key
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.ranges import is_local
from tokenloom.nodes.io.storage.selection import parts_of
from tokenloom.schemas.files import DataFile


def sources_that_train_on(run: Assembly, held: Source[Any]) -> Iterator[str]:
    """Those that read its files and do not leave its records out, or did so before they left the mix."""
    if run.chains.options.subset != "train":
        return
    sizes, files = {file.size for file in held.files} - {0}, {_identity(file): file for file in held.files}
    for name, source in run.chains.sources.items():
        alike = (file for file in source.files if file.size in sizes and not file.left_out)
        pairs = [(file, own) for file in alike if (own := files.get(_identity(file)))]
        if pairs and not _leaves_out(source, held, pairs):
            yield name
    for name, saved in run.lane_maker.known.items():
        if name not in run.chains.sources and saved.listing:
            options = run.fingerprint.options | saved.options
            shared = _among(held.files, sizes_in(saved.listing))
            if held.options.holdout:
                is_safe = _covers(options["holdout"], held.options.holdout)
            else:
                is_safe = options["dataset_split"] == "train" and not any(file.split for file in shared)
            if shared and not is_safe:
                yield name


def _identity(file: DataFile) -> str:
    return os.path.realpath(file.path) if is_local(file) and not file.rows else file.path


def _leaves_out(source: Source[Any], held: Source[Any], pairs: list[tuple[DataFile, DataFile]]) -> bool:
    """`pairs` has each of the source's files that `held` reads too, with that one's."""
    if not (holdout := held.options.holdout):
        return source.split_field.leaves_out_validation and not any(own.split for _, own in pairs)
    keys = ({holdout_key(file, held.geometry) for file in pair} for pair in pairs if holdout % 1)
    return _covers(source.options.holdout, holdout) and all(len(both) == 1 for both in keys)


def _covers(holdout: float, other: float) -> bool:
    return (holdout < 1) == (other < 1) and holdout >= other


def _among(files: list[DataFile], listing: dict[str, int]) -> list[DataFile]:
    """A state knows a file only by its size and the end of its path."""
    known = {(name.rpartition("../")[2], size) for name, size in listing.items() if size}

    def is_known(file: DataFile) -> bool:
        parts = parts_of(file.path)
        return any(("/".join(parts[start:]), file.size) in known for start in range(len(parts)))

    return list(filter(is_known, files))
