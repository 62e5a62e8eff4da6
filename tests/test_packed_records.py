"""Blocks of records that are one buffer mean what their records mean one by one."""

import json
import random

import numpy as np
import pytest
import zstandard
from helpers import plain
from reading import source_of

from tokenloom import graphs, nodes
from tokenloom.nodes.io.read.lines import OneBlock
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.nodes.io.storage.names import natural_order
from tokenloom.schemas import RecordError


@pytest.mark.parametrize(
    "lines",
    [
        '{"text": "a"}{"text": "b"}\n',
        '{"text":\n"a"}\n',
        '{"text": "a"} {"text": "b"}\n{"text": "c", "x": {}\n}\n',
        '{"text": "a"} {"text": "b"}\n{"text": "c", "x":\n{}}\n',
        '{"text": "a"} {"text": "b"}\n{"text": "c", "x": "}\n{"}\n',
    ],
)
def test_a_line_holds_one_value(tmp_path, lines):
    (path := tmp_path / "a.jsonl").write_text('{"text": "good"}\n' + lines)
    with pytest.raises(RecordError, match="line 2: broken JSON"):
        list(nodes.Parse(nodes.Lines(nodes.Read(path)), ["text"]))


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst"])
def test_a_small_file_gives_the_blocks_and_states_of_a_large_one(tmp_path, monkeypatch, name):
    def run():
        node = Interleave(source_of(path))
        return [(plain(block), json.dumps(node.state_dict())) for block in node]

    data, path = b'{"text": "a"}\r\n{"text": "bb"}', tmp_path / name
    path.write_bytes(zstandard.compress(data) if name.endswith("zst") else data)
    quick = run()
    monkeypatch.setattr(OneBlock, "of", lambda text: None)
    assert quick == run() != []


@pytest.mark.parametrize("dtype", ["<u2", ">i4"])
def test_a_users_function_gets_the_records_of_a_token_file_as_dicts(tmp_path, dtype):
    def ids(**options):
        with graphs.pretrain(path, seq_len=4, batch_size=3, repeat=False, **options) as loader:
            return sorted(row for batch in loader for row in batch["input_ids"].tolist())

    np.save(path := tmp_path / "a.npy", np.arange(24).astype(dtype))
    rows = np.arange(24).reshape(-1, 4).tolist()
    assert ids() == rows
    assert ids(filter=lambda record: type(record) is dict and record["input_ids"][0] >= 12) == rows[3:]


def test_names_sort_by_their_numbers():
    names = ["0", "00", "01", "1", "1/a", "1a", "2", "10", "a", "a/z", "a1", "a2b", "a10", "a-1", "ab"]
    assert sorted(random.Random(0).sample(names, len(names)), key=natural_order) == names
