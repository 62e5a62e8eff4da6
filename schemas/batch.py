"""What a loader yields."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

from tokenloom.schemas.files import Origin, Place

IGNORE_INDEX = -100


@dataclass(slots=True)
class BatchInfo:
    """What a batch holds besides the model's arguments. Lists have one entry per row."""

    step: int
    """How many batches came before this one, over all epochs."""
    epoch: int
    num_targets: int
    """The tokens with loss on this rank."""
    filler: list[bool]
    global_rows: list[int]
    """Each row's number in the stream, or -1 for a filler that has none."""
    ids: list[Any]
    """The records' own ids, where they have them."""
    metrics: dict[str, float] = field(default_factory=dict)
    places: list[list[Place]] = field(default_factory=list, repr=False)
    after: dict[str, Any] = field(default_factory=dict, repr=False)

    @property
    def origins(self) -> list[list[Origin]]:
        """The source, file and position of each record in each row."""
        return [[Origin(file.source, file.url, position, file.unit) for file, position in row] for row in self.places]


class Batch(dict[str, Any]):
    """A dict for `model(**batch)`, with `info` beside it."""

    info: BatchInfo

    @classmethod
    def of(cls, values: dict[str, Any], info: BatchInfo) -> "Batch":
        batch = cls(values)
        batch.info = info
        return batch

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls._check, core_schema.is_instance_schema(cls))

    def _check(self) -> "Batch":
        if not hasattr(self, "info"):
            raise ValueError("has no info: make it with Batch.of(values, info)")
        ids = self.get("input_ids")
        if ids is None:
            return self
        shape, dtype = ids.shape, ids.dtype
        if str(dtype) != "torch.int64":
            raise ValueError(f"input_ids must be an int64 tensor, not {dtype}")
        for name in ("labels", "position_ids", "attention_mask"):
            value = self.get(name)
            if value is not None and (value.shape != shape or value.dtype != dtype):
                raise ValueError(f"{name} is {value.dtype}{list(value.shape)}, but input_ids is {dtype}{list(shape)}")
        return self
