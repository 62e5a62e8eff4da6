"""The encoder for chat_template=False."""

from collections.abc import Collection
from itertools import accumulate, pairwise

import numpy as np

from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.steps.chat.span_tokenizer import Example, Rendered, SpanTokenizer
from tokenloom.nodes.steps.chat.spelling import Spellings
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.records.chat import Chat


class JoinedEncoder:
    """Joins texts with nothing between. It starts them as the tokenizer starts any text, and ends them with EOS."""

    def __init__(self, encoder: Encoder, train_on: str, special_tokens: str, placeholders: Collection[str]) -> None:
        self.encoder, self._eos = encoder, encoder.need("eos")
        self.train_on, self._escapes = train_on, special_tokens == "text"
        self.stop_tokens = () if self._escapes else (encoder.tokenizer.eos_token,)
        self._spellings = Spellings(encoder, encoder.special.values(), placeholders)
        self.tokenize = SpanTokenizer(encoder, self._spellings if self._escapes else None).tokenize

    def render(self, chat: Chat) -> Rendered:
        texts = [message["content"] for message in chat.messages]
        text, places = "".join(texts), pairwise(accumulate(map(len, texts), initial=0))
        spans = [span for span, message in zip(places, chat.messages, strict=True) if message["role"] == "assistant"]
        if self._spellings.occur_in(text):
            count("parsed/special_token_in_chat", not self._escapes)
            text = self._spellings.disguised(text) if self._escapes else text
        return Rendered(text, {"all": [(0, len(text))], "assistant": spans}.get(self.train_on, spans[-1:]))

    def started(self, example: Example) -> Example:
        ids, prefix = example.ids, self.encoder.prefix
        if ids[: len(prefix)].tolist() == prefix:
            return example
        loss = np.full(len(prefix), self.train_on == "all")
        return Example(np.concatenate([np.array(prefix, np.int32), ids]), np.concatenate([loss, example.loss]))

    def ended(self, example: Example, last: Rendered) -> Example:
        """EOS has loss if the end of the text has, even where that is an empty answer."""
        if example.ids[-1:].tolist() == [self._eos]:
            return example
        has_loss = bool(last.spans) and last.spans[-1][1] == len(last.text)
        return Example(np.append(example.ids, np.int32(self._eos)), np.append(example.loss, has_loss))
