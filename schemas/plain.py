"""Items and batches as lists and dicts, which `==` can compare."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tokenloom.schemas.batch import Batch
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.origins import Origins
from tokenloom.schemas.rows import Rows


def plain(value: Any) -> Any:
    if isinstance(value, Batch):
        info = value.info
        about = [info.step, info.epoch, info.num_targets, info.filler, info.global_rows, info.ids, info.metrics]
        return plain({**value, "info": [*about, info.origins]})
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, DataFile):
        return value.path
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: plain(inner) for name, inner in value.items()}
    return [plain(inner) for inner in value] if isinstance(value, list | tuple | Origins | Rows) else value


def differ(one: Any, other: Any) -> bool:
    """Objects that may have no equality of their own pass as equal, and so does NaN."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() != other.keys() or any(differ(one[key], other[key]) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) != len(other) or (repr(one) != repr(other) and any(map(differ, one, other)))
    if isinstance(one, str | bytes | int | float | None):
        return repr(one) != repr(other)
    return type(one) is not type(other)
