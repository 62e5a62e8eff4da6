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
