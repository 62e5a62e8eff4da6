"""Finding every damaged file of a source that is read by index, where a loader stops at the first."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from itertools import accumulate
from typing import Any

from tokenloom.graphs.builder.sources import entry_of
from tokenloom.nodes.io.formats import FORMATS
from tokenloom.nodes.io.storage.listing import find_files
from tokenloom.schemas.errors import FileError
from tokenloom.schemas.options.common import ReadOptions
from tokenloom.schemas.options.parsing import parse_options
from tokenloom.schemas.reading import Reading


def damaged_shards(recipe: Mapping[str, Any]) -> Iterator[FileError]:
    """Opens each shard of each source, and reads its first row."""
    data = recipe["data"]
    for entry in data.values() if isinstance(data, Mapping) else [data]:
        own = {**recipe, **entry_of(entry)}
        options = parse_options(
            ReadOptions, {one.name: own[one.name] for one in fields(ReadOptions) if one.name in own}
        )
        try:
            files = find_files(own["data"], options)
        except FileError as error:
            yield error
            continue
        for file in (file for file in files if FORMATS[file.format].has_table):
            try:
                table = FORMATS[file.format].table(file, Reading(options))
                sizes = [shard.rows for shard in table.shards if shard.rows]
                table.fetch(list(accumulate(sizes, initial=0))[:-1])
            except FileError as error:
                # The graph may not need that column.
                if error.kind != "unknown_encoding":
                    yield error.at(file)
