"""Types for the fields of records."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, AliasPath, PlainValidator, WithJsonSchema


def dotted(name: str) -> AliasChoices:
    """A field by its name or, where the name has dots, by that path through nested objects and lists."""
    first, *rest = name.split(".")
    return AliasChoices(name, AliasPath(first, *(int(part) if part.isdecimal() else part for part in rest)))


def top_level(*names: str) -> tuple[str, ...]:
    """The top-level fields in which these possibly dotted names may be found."""
    return tuple(dict.fromkeys(field for name in names for field in (name, name.split(".")[0])))


def _as_ids(value: Any) -> NDArray[np.integer[Any]]:
    try:
        ids = np.asarray(value)
    except ValueError:
        ids = np.asarray(None)
    if ids.ndim != 1 or (ids.dtype.kind not in "iu" and len(ids)):
        raise ValueError("it should be a flat list of whole numbers")
    return ids if len(ids) else ids.astype(np.int32)


TokenIds = Annotated[
    NDArray[np.integer[Any]], PlainValidator(_as_ids), WithJsonSchema({"type": "array", "items": {"type": "integer"}})
]
