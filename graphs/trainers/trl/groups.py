"""One rank's prompts of an optimizer step, as the groups of completions that GRPO asks for."""

from collections.abc import Collection, Sequence
from copy import deepcopy
from itertools import compress
from typing import Any

from tokenloom.graphs.trainers.trl.reward_fields import TRLS_OWN
from tokenloom.nodes.steps.media.processor import with_tensors
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.media import BatchItem


class Groups(list[dict[str, Any]]):
    """TRL's generation batch: each prompt as often as it gets completions.

    TRL needs as many on each rank and in each of the step's `batches`, so in an epoch's short last step fillers follow
    the `real` ones. `scale` makes up for those in the loss.
    """

    def __init__(self, batches: Sequence[Batch], real_of_ranks: list[int], copies: int, names: Collection[str]) -> None:
        rows = [
            (prompt, batch["input_ids"][row][batch["attention_mask"][row].bool()].tolist(), _items_of(batch, row))
            for batch in batches
            for row, prompt in enumerate(batch.info.prompts)
        ]
        real = list(compress(rows, [not filler for batch in batches for filler in batch.info.filler]))
        size = -(-max(real_of_ranks) // len(batches)) * len(batches)
        lines = [row for row in real + rows[:1] * (size - len(real)) for _ in range(copies)]
        super().__init__({"prompt": deepcopy(prompt.messages)} for prompt, *_ in lines)
        self.batches, self.real = len(batches), len(real) * copies
        self.scale = size * len(real_of_ranks) / sum(real_of_ranks)
        self.ids = [list(ids) for _, ids, _ in lines]
        self.items = [items for *_, items in lines]
        columns = {*names, *(name for prompt, *_ in rows for name in prompt.fields)} - TRLS_OWN
        keywords = sorted(name for name in columns if isinstance(name, str))
        self.fields = [
            deepcopy({name: prompt.fields.get(name) for name in keywords} | {"answer": prompt.answer})
            for prompt, *_ in lines
        ]


def _items_of(batch: Batch, row: int) -> list[BatchItem]:
    return [with_tensors(item, batch) for item in batch.info.items_of(row)]
