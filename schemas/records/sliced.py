"""A chat whose slices are marked already."""

from typing import Annotated, Any, NotRequired

from pydantic import Field, StrictStr
from typing_extensions import TypedDict


class SlicedMessage(TypedDict):
    role: StrictStr
    content: StrictStr
    split_pos: list[Annotated[int, Field(strict=True, ge=-1, lt=1 << 63)]]
    """Token positions in the whole conversation."""


class SlicedChat(TypedDict):
    messages: list[SlicedMessage]
    id: NotRequired[Any]
