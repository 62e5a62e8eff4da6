"""Applying a function to each record of a block, with any fault blamed on its record."""

from collections.abc import Callable
from typing import Any

from tokenloom.nodes.core.ledger import reject
from tokenloom.schemas.errors import RecordError, printable
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import RawRecords, Records

DROP = object()
"""What such a function returns to remove its record. It counts the reason itself."""


def each_record(block: Records | RawRecords, function: Callable[[Any], Any]) -> Records:
    """The function's results. It raises a RecordError, which need not say where, for a bad record."""
    results = Records([], [], block.epoch)
    for value, place in zip(block.values, block.origins, strict=True):
        try:
            result = function(value)
        except Exception as error:
            blame(error, place)
        else:
            if result is not DROP:
                results.values.append(result)
                results.origins.append(place)
    return results


def blame(error: Exception, place: Place) -> None:
    """Return if the error is a bad record that the loader skips. Otherwise raise it, as itself, with its place."""
    file, position = place
    if isinstance(error, RecordError):
        reject(error.at(file, position))
        return
    error.add_note(printable(f"The record is at {file.describe(position)}."))
    raise error
