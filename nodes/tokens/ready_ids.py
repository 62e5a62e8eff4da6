"""Checking ids that come with the data."""

from tokenloom.nodes.tokens.documents import IdArray
from tokenloom.schemas.errors import RecordError

MOST_IDS = 2**31


def in_range(ids: IdArray, vocab_size: int | None) -> bool:
    return not ids.size or bool(ids.max() < (vocab_size or MOST_IDS) and (ids.dtype.kind == "u" or ids.min() >= 0))


def check_ids(ids: IdArray, vocab_size: int | None, field: str = "input_ids") -> IdArray:
    """Raise a RecordError if an id is negative or beyond the vocabulary."""
    limit = vocab_size or MOST_IDS
    if not in_range(ids, vocab_size):
        bad = ids[(ids < 0) | (ids >= limit)].flat[0]
        raise RecordError(
            f"the token id {bad} is outside the vocabulary of {limit:,}",
            "Pass the tokenizer that made these ids and, for a flat file, its token_dtype.",
            kind="id_out_of_range",
            field=field,
        )
    return ids
