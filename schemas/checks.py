"""Schemas are plain dataclasses, which are cheap to make. Pydantic checks them on request."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, PlainValidator, TypeAdapter, ValidationError

from tokenloom.schemas.errors import SchemaError

CHECK_INSTANCES = ConfigDict(revalidate_instances="always", arbitrary_types_allowed=True, strict=True)


def _vector_of(dtype: type[np.generic]) -> PlainValidator:
    def check(value: object) -> object:
        if not isinstance(value, np.ndarray) or value.dtype != dtype or value.ndim != 1:
            found = f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else type(value).__name__
            raise ValueError(f"must be a flat {dtype.__name__} array, not {found}")
        return value

    return PlainValidator(check)


Ids = Annotated[NDArray[np.int32], _vector_of(np.int32)]
Offsets = Annotated[NDArray[np.int64], _vector_of(np.int64)]
Flags = Annotated[NDArray[np.bool_], _vector_of(np.bool_)]


@cache
def _validator(schema: Any) -> Callable[[object], object]:
    return TypeAdapter(schema).validator.validate_python


def check_item(schema: type, item: object, giver: object) -> None:
    """Raise a SchemaError that names the node `giver` unless `item` fits `schema`."""
    try:
        _validator(schema)(item)
    except ValidationError as error:
        faults = "; ".join(" ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
        raise SchemaError(
            f"{type(giver).__name__} gave a {type(item).__name__} that is not a valid {schema.__name__}: {faults}"
        ) from None
