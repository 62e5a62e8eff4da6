"""Checking the ids of ready rows."""

from tokenloom.nodes.tokens.documents import IdArray
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.nodes.tokens.ready_ids import MOST_IDS, check_ids

_EMBEDDING_MULTIPLE = 128


class Vocabulary:
    """The tokenizer's ids, and those up to the next multiple of 128, to which models pad their embeddings."""

    def __init__(self, encoder: Encoder | None) -> None:
        self._size = encoder.vocab_size if encoder else MOST_IDS
        self.limit = self._size + -self._size % _EMBEDDING_MULTIPLE

    def check(self, ids: IdArray, field: str) -> IdArray:
        if ids.size and (ids.max() >= self.limit or (ids.dtype.kind == "i" and ids.min() < 0)):
            check_ids(ids, self._size, field)
        return ids
