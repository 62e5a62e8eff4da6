import json

import numpy as np
import pytest

from tokenloom.nodes.steps.tokens.ready_records import ready_documents
from tokenloom.schemas import RecordError

IDS, REAL = [100, 101, 102, 103, 0, 0], [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("stored", [list, np.array, json.dumps])
@pytest.mark.parametrize(
    ("fields", "loss"),
    [
        ({}, None),
        ({"labels": [-100, -100, 102, 103, -100, -100]}, [0, 0, 1, 1]),
        ({"labels": [100, 101, 102, 103, 7, 7]}, [1, 1, 1, 1]),
        ({"completion_mask": [0, 0, 1, 1, 1, 1]}, [0, 0, 1, 1]),
        ({"assistant_masks": [False, True, False, True, False, False]}, [0, 1, 0, 1]),
        ({"completion_mask": [0, 0, 1, 1, 1, 1], "assistant_masks": [0, 1, 0, 1, 0, 0]}, [0, 0, 0, 1]),
    ],
)
def test_padding_goes_and_a_token_has_loss_if_all_masks_agree(fields, loss, stored):
    record = {name: stored(values) for name, values in {"input_ids": IDS, "attention_mask": REAL, **fields}.items()}
    ((ids, flags),) = ready_documents({"labels": None, "loss_mask": ""} | record)
    assert ids.tolist() == IDS[:4]
    assert (flags if flags is None else flags.tolist()) == loss


def test_padding_on_the_left_goes_too():
    ((ids, loss),) = ready_documents({"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "labels": [-100, -100, 6]})
    assert (ids.tolist(), loss.tolist()) == ([5, 6], [False, True])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [*IDS[1:], -100]}, "label 0 is 101.*unshifted"),
        ({"labels": IDS[:2]}, "2 values for 6 ids"),
        ({"labels": 1}, '"labels" is not a flat list'),
        ({"loss_mask": [1, 1, 2, 2, 0, 0]}, "more than 0 and 1"),
        ({"attention_mask": [1, 1, 0.5, 1, 0, 0]}, "more than 0, 1"),
        ({"position_ids": [0, 1, 2]}, "3 values for 6 ids"),
        ({"position_ids": [0, 1, 9, 10, 11, 12]}, "jumps from 1 to 9"),
        ({"seq_lengths": [4, 4]}, "does not divide the 6 ids"),
        ({"cu_seqlens": [0, 4, 2, 6]}, "does not divide the 6 ids"),
        ({"seq_lengths": [1, 2]}, "covers 3 of the 6 ids"),
        ({"input_ids": [[1], [2, 3]]}, '"input_ids" is not a flat list'),
        ({"input_ids": "1 2"}, '"input_ids" is not a flat list'),
    ],
)
def test_what_does_not_fit_the_ids_is_refused(fields, message):
    with pytest.raises(RecordError, match=message):
        ready_documents({"input_ids": IDS} | fields)
