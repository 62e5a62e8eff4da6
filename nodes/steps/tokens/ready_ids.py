"""Checking ids that come with the data."""

from tokenloom.nodes.steps.tokens.documents import IdArray
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import RecordError

_MOST_IDS = 2**31
_EMBEDDING_MULTIPLE = 128


def in_range(ids: IdArray, vocab_size: int | None) -> bool:
    limit, is_signed = vocab_size or _MOST_IDS, ids.dtype.kind != "u"
    if not ids.size or (not is_signed and 256**ids.itemsize <= limit):
        return True
    return bool(ids.max() < limit and (not is_signed or ids.min() >= 0))


def check_ids(ids: IdArray, vocab_size: int | None, field: str = "input_ids") -> IdArray:
    """Raise a RecordError if an id is negative or beyond the vocabulary."""
    limit = vocab_size or _MOST_IDS
    if not in_range(ids, vocab_size):
        bad = ids[(ids < 0) | (ids >= limit)].flat[0]
        raise RecordError(
            f"the token id {bad} is outside the vocabulary of {limit:,}",
            "Pass the tokenizer that made these ids and, for a flat file, its token_dtype.",
            kind="id_out_of_range",
            field=field,
        )
    return ids


class Vocabulary:
    """The tokenizer's ids, and those up to the next multiple of 128, to which models pad their embeddings."""

    def __init__(self, encoder: Encoder | None) -> None:
        self._size = encoder.vocab_size if encoder else _MOST_IDS
        self.limit = self._size + -self._size % _EMBEDDING_MULTIPLE

    def check(self, ids: IdArray, field: str) -> IdArray:
        if not in_range(ids, self.limit):
            check_ids(ids, self._size, field)
        return ids
