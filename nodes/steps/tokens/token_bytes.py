"""How many bytes of text each token stands for."""

import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

_ONE_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")


def bytes_by_id(backend: Any) -> NDArray[np.int64]:
    """In UTF-8, inside a text. A special token has none."""
    vocabulary, added = backend.get_vocab(), backend.get_added_tokens_decoder()
    sizes = np.zeros(max(vocabulary.values()) + 1, np.int64)
    if '"ByteLevel"' in json.dumps(json.loads(backend.to_str())["decoder"]):
        # Each of its characters spells one byte, which alone may be no text.
        sizes[list(vocabulary.values())] = list(map(len, vocabulary))
    else:
        # A decoder drops the space at a text's start, so each token follows a word.
        word = backend.encode("a", add_special_tokens=False).ids
        texts = backend.decode_batch([word, *([*word, number] for number in vocabulary.values())], False)
        before, *lengths = map(len, map(str.encode, texts))
        sizes[list(vocabulary.values())] = np.subtract(lengths, before)
        sizes[[number for token, number in vocabulary.items() if _ONE_BYTE.fullmatch(token)]] = 1
    for number, token in added.items():
        sizes[number] = 0 if token.special else len(token.content.encode())
    return sizes
