"""Applying a function to each record of a block, with any fault blamed on its record."""

from collections.abc import Callable
from itertools import compress, repeat
from operator import is_, is_not
from typing import Any

import numpy as np

from tokenloom.nodes.core.ledger import reject
from tokenloom.schemas.errors import RecordError, printable
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import RawRecords, Records

DROP = object()
"""What such a function returns to remove its record. It counts the reason itself."""


def each_record(block: Records | RawRecords, function: Callable[[Any], Any]) -> Records:
    """The function's results. It raises a RecordError, which need not say where, for a bad record."""
    results: list[Any] = []
    values, origins = iter(block.values), block.origins
    while len(results) < len(origins):
        try:
            # The loop runs in C, and keeps the results from before a fault.
            results.extend(map(function, values))
            if len(results) < len(origins):
                raise StopIteration  # The function's own, which ended the loop.
        except Exception as error:
            blame(error, origins[len(results)])
            results.append(DROP)
    if any(map(is_, results, repeat(DROP))):
        kept = list(map(is_not, results, repeat(DROP)))
        results, origins = list(compress(results, kept)), origins.take(np.flatnonzero(kept))
    return Records(results, origins, block.epoch)


def blame(error: Exception, place: Place) -> None:
    """Return if the error is a bad record that the loader skips. Otherwise raise it, as itself, with its place."""
    file, position = place
    if isinstance(error, RecordError):
        reject(error.at(file, position))
        return
    error.add_note(printable(f"The record is at {file.describe(position)}."))
    raise error
