"""The nodes of graphs.prompts."""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.steps.batch.collate import Collate
from tokenloom.nodes.steps.batch.padded import padded_inputs
from tokenloom.nodes.steps.chat.encode import Encode, RowFields, as_documents
from tokenloom.nodes.steps.chat.reader import Reading, Task
from tokenloom.nodes.steps.chat.span_tokenizer import Example, Examples
from tokenloom.nodes.tasks.prompts.reading import prompt_in
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.columns import Columns, Integers
from tokenloom.schemas.errors import RecordError
from tokenloom.schemas.form import Form
from tokenloom.schemas.items import Documents, Records
from tokenloom.schemas.rows import Rows, Step


class EncodePrompts(Encode[Documents]):
    """Each record becomes a document that ends in the generation prompt. Its "prompt" holds what comes beside it."""

    gives = Documents
    task = Task("prompts", prompt_in)

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Records],
        *arguments: Any,
        overlong: Literal["drop", "error"] = "drop",
        train_on: None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(source, *arguments, overlong=overlong, **keywords)

    @classmethod
    def declare(cls) -> Declaration:  # type: ignore[override]
        return Declaration(same_each_epoch=True)

    def notes_of(self, reading: Reading) -> Sequence[RowFields]:
        fields, ((chat,), (answer,), *_) = reading.fields, reading.normal
        asked = chat.messages[0]["content"] if fields.conventions.joined else chat.messages
        return [{"prompt": pickle.dumps((asked, answer, fields.record, chat.tools, chat.variables))}]

    def is_sound(self, examples: Examples) -> NDArray[np.bool_]:
        lengths = np.diff(examples.offsets)
        return (lengths >= max(1, self.limits.min_length)) & (lengths <= self.limits.seq_len)

    def settled(self, sides: Sequence[Example], cut_at: int | None) -> Sequence[Example]:
        length, (seq_len, overlong, _) = len(sides[0].ids), self.limits
        if length <= seq_len:
            count("dropped/too_short")
        elif overlong == "error":
            problem = f"{length:,} tokens are more than seq_len={seq_len}"
            raise RecordError(
                problem, 'A prompt is never cut. Raise seq_len, or pass overlong="drop".', kind="too_long"
            )
        else:
            count("dropped/too_long")
        return ()

    def apply(self, item: Records) -> Documents:
        return replace(as_documents(*self.encoded(item)), loss=None)


class PadPrompts(Collate):
    """Gives `input_ids`, `attention_mask` and `position_ids`, padded on the left, and `info.prompts`."""

    reads = frozenset({"input_ids", "id", "prompt"})

    @checks_keywords
    def __init__(self, source: BaseNode[Step], pad_id: int, *, pad_to_multiple_of: PositiveInt | None = None) -> None:
        super().__init__(source)
        self._pad_id, self._multiple = pad_id, pad_to_multiple_of or 1

    @classmethod
    def declare(cls, pad_to_multiple_of: PositiveInt | None) -> Declaration:
        return Declaration(form=Form(rows_are="prompts", pads_left=True, width_multiple=pad_to_multiple_of or 1))

    def arrays(self, rows: Rows) -> dict[str, Any]:
        return padded_inputs(rows.views("input_ids"), self._pad_id, self._multiple, left=True)

    def targets_in(self, rows: Columns) -> Integers:
        return np.zeros(len(rows), np.int64)

    def count_targets(self, arrays: dict[str, Any]) -> int:
        return 0

    def mask_fillers(self, arrays: dict[str, Any], fillers: list[int]) -> None:
        """A filler stays a real prompt, since all ranks may have to generate."""

    def apply(self, item: Step) -> Batch:
        batch = super().apply(item)
        batch.info.sealed_prompts = item.rows.views("prompt")
        return batch
