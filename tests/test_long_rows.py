"""The windows that are counted in rows stay bounded in tokens where rows are long."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import change_geometry, check_resume, sentences, take, tokenizer
from torchdata.nodes import IterableWrapper

from tokenloom import graphs
from tokenloom.nodes.steps.pack.shuffle_rows import GroupByLength
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.geometry import GEOMETRY, NO_LIMIT, Geometry
from tokenloom.schemas.rows import Row


@pytest.mark.parametrize(("seq_len", "rows"), [(2048, 384), (16_384, 384), (131_072, 48), (1 << 20, 16)])
def test_the_window_of_best_fit(seq_len, rows):
    assert GEOMETRY.best_fit_tokens(seq_len) == rows * seq_len
    assert Geometry().best_fit_tokens(seq_len) == 384 * seq_len


def test_a_state_from_before_the_bound_keeps_its_window(monkeypatch):
    def make():
        return graphs.pretrain(records, seq_len=16, batch_size=4, packing="best_fit", tokenizer=tokenizer(), lanes=1)

    records = [{"text": text} for text in sentences(600, longest=4)]
    change_geometry(monkeypatch, long_row_tokens=NO_LIMIT, indices_at_once=16)
    expected = take(make(), 6)
    take(loader := make(), 3)
    state = loader.state_dict()
    change_geometry(monkeypatch, long_row_tokens=2)
    assert take(make(), 6) != expected
    (resumed := make()).load_state_dict(state)
    assert take(resumed, 3) == expected[3:]


def test_long_rows_close_a_window_of_lengths_early_and_at_the_edge_of_a_chunk():
    file, lengths = (
        DataFile("a", "a", "a", 1, "jsonl"),
        np.random.default_rng(0).permutation(np.arange(1, 101)).tolist(),
    )
    rows = [Row({}, [(file, number)], length) for number, length in enumerate(lengths)]
    geometry = replace(GEOMETRY, long_row_tokens=10, length_window_rows=64, length_chunk_rows=4)

    def make():
        return GroupByLength(IterableWrapper(rows), geometry=geometry)

    next(node := make())
    assert sum(row.tokens for _, row, _ in node._held) + sum(row.tokens for row in node._outputs) < 640 + 100
    given = [row.tokens for row in make()]
    assert sorted(given) == sorted(lengths)
    assert all(given[at : at + 4] == sorted(given[at : at + 4], reverse=True) for at in range(0, 100, 4))
    check_resume(make)
