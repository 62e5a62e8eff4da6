"""The ready rows of `context` and `mlm`, and those of the datasets beside them."""

from typing import Annotated, Any, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainValidator, WithJsonSchema
from typing_extensions import TypedDict

from tokenloom.schemas.records.fields import TokenIds


def _numbers(depth: int, kinds: str, expected: str) -> PlainValidator:
    def check(value: Any) -> NDArray[Any]:
        try:
            # Arrow gives nested lists as an array of arrays.
            array = np.asarray(list(value) if getattr(value, "dtype", None) == np.object_ else value)
        except ValueError:
            array = np.asarray(None)
        if array.ndim != depth or array.dtype.kind not in kinds:
            raise ValueError(f"it should be {expected}")
        return array

    return PlainValidator(check)


def _array_of(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


Scores = Annotated[NDArray[Any], _numbers(1, "fiu", "a list of numbers"), WithJsonSchema(_array_of({"type": "number"}))]
Probabilities = Annotated[
    NDArray[Any],
    _numbers(2, "fiu", "lists of numbers, all of one length"),
    WithJsonSchema(_array_of(_array_of({"type": "number"}))),
]
IdTable = Annotated[
    NDArray[Any],
    _numbers(2, "iu", "lists of whole numbers, all of one length"),
    WithJsonSchema(_array_of(_array_of({"type": "integer"}))),
]


class TokensRecord(TypedDict):
    token_ids: TokenIds


class WindowRecord(TokensRecord):
    prev_token_ids: NotRequired[TokenIds | None]
    context_scores: NotRequired[Scores | None]


class RetrievalRecord(TypedDict):
    """Best first. A passage's neighbour is the text that follows it."""

    retrieved_token_ids: list[TokenIds]
    retrieved_neighbor_token_ids: NotRequired[list[TokenIds]]
    retrieval_scores: NotRequired[Scores]


class DistillRecord(TypedDict):
    """For each position: the teacher's likeliest ids, their probabilities, and last the probability of all others."""

    target_index: IdTable
    target_prob: Probabilities
