"""An instruction and its answer."""

from typing import Any, NotRequired

from pydantic import StrictStr
from typing_extensions import TypedDict


class InstructionRecord(TypedDict):
    instruction: StrictStr
    output: StrictStr
    id: NotRequired[Any]
    input: NotRequired[Any]
    """Alpaca's second part of a question. It is left out, and counted."""
