"""A document for pretraining: text, or ids already."""

from functools import cache
from typing import Annotated, Any

from pydantic import Field, StrictStr
from typing_extensions import TypedDict

from tokenloom.schemas.records.fields import TokenIds, dotted


class IdsRecord(TypedDict):
    input_ids: TokenIds


@cache
def text_record(text_field: str) -> Any:
    """The schema of a record that has its text under that name, and gives it as "text"."""
    text = Annotated[StrictStr, Field(validation_alias=dotted(text_field))]
    return TypedDict("TextRecord", {"text": text})  # type: ignore[operator]
