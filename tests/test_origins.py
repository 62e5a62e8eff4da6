"""Origins against the list of pairs that it stands for, and what a shuffle window's checksum covers."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from helpers import plain, tokenizer, write_jsonl
from torchdata.nodes import IterableWrapper

from tokenloom import graphs, nodes
from tokenloom.nodes.core.keys import keyed
from tokenloom.schemas import Documents, Origins, RawRecords, Records, Row, StateError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.items import Places


def file_named(name, folder="here"):
    return DataFile(None, f"{folder}/{name}", f"{folder}/{name}", 1, "jsonl", name=name)


A, B, C = map(file_named, "abc")
PAIRS = [(A, 1), (B, 1 << 40), (A, 3), (C, 0), (B, 7)]
BOUNDS = [None, -9, -2, 0, 1, 3, 9]


@pytest.mark.parametrize("span", [slice(None), slice(1, 4), slice(3, 1)])
def test_it_reads_as_its_list(span):
    pairs, origins = PAIRS[span], Origins.from_pairs(PAIRS)[span]
    assert (len(origins), bool(origins), list(origins)) == (len(pairs), bool(pairs), pairs)
    assert [origins[i] for i in range(-len(pairs), len(pairs))] == pairs * 2
    assert all(type(origins[i][1]) is type(position) is int for i, (_, position) in enumerate(origins))
    assert [list(one) for one in origins.singly()] == [[pair] for pair in pairs]
    assert list(origins.take(range(len(pairs))[::-1])) == pairs[::-1]
    assert plain(origins) == plain(pairs)
    for key in (slice(start, stop, step) for start in BOUNDS for stop in BOUNDS for step in (None, 2, -1)):
        assert list(origins[key]) == pairs[key]
    with pytest.raises(IndexError):
        origins[len(pairs)]
    with pytest.raises(IndexError):
        origins.take([len(pairs)])


def test_it_compares_and_adds_with_lists_and_across_tables():
    origins = Origins.from_pairs(PAIRS)
    assert origins == PAIRS == Origins.from_pairs(PAIRS[::-1])[::-1]
    assert origins[:1] == Origins.of(A, range(1, 2))
    assert Origins.of(B, [1]) != origins[:1] != Origins.of(A, [2])
    assert origins[:2] + origins[2:] == origins[:2] + PAIRS[2:] == PAIRS[:2] + origins[2:] == PAIRS
    gathered = []
    gathered += origins
    assert (type(gathered), gathered) == (list, PAIRS)


def test_it_cannot_be_changed():
    origins = Origins.from_pairs(PAIRS)
    for array in origins.numbers, origins[1:].positions, origins.take([0]).positions:
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2


def test_a_large_table_is_shared_and_never_copied():
    files = tuple(file_named(str(number)) for number in range(50_000))
    origins = Origins(files, np.arange(50_000), np.arange(50_000))
    assert Origins.join([origins[:2], Origins.of(A, []), origins.take([9])]).files is files
    mixed = Origins.join([origins[7:9], Origins.of(A, [5]), Origins.of(files[7], [6])])
    assert mixed.files == (files[7], files[8], A)
    assert mixed == [(files[7], 7), (files[8], 8), (A, 5), (files[7], 6)]
    asked = []
    keys, _ = keyed(origins.take([4, 2, 4]), lambda file: asked.append(file) or int(file.name))
    assert (keys.tolist(), len(asked)) == ([4, 2, 4], 2)
    assert len(data := pickle.dumps(origins[7:9])) < 2000
    assert plain(pickle.loads(data)) == plain(origins[7:9])


def test_items_take_a_list_of_pairs():
    documents = Documents(np.arange(5, dtype=np.int32), np.arange(6), PAIRS)
    for item in Places(PAIRS), RawRecords([0] * 5, PAIRS, [1] * 5), Records([0] * 5, PAIRS), documents, Row({}, PAIRS):
        for one, pairs in (item, PAIRS), (replace(item, origins=PAIRS[:1]), PAIRS[:1]):
            assert (type(one.origins), one.origins) == (Origins, pairs)


def shuffle_of(file=A, values=(b"1", b"2"), positions=(1, 2), sizes=(1, 1)):
    return nodes.Shuffle(IterableWrapper([RawRecords(list(values), Origins.of(file, positions), list(sizes))]), 1000)


@pytest.mark.parametrize("first", [b"1", {"a": 1}])
@pytest.mark.parametrize("change", [{"file": B}, {"positions": (1, 3)}, {"sizes": (1, 2)}, {"last": b"3"}])
def test_a_window_knows_its_records_wherever_they_lie(first, change):
    def make(last=b"2", **changes):
        return shuffle_of(values=(first, last), **changes)

    next(saved := make())
    make(file=file_named("a", "elsewhere")).reset(saved.state_dict())
    with pytest.raises(StateError, match="not what it was"):
        make(**change).reset(saved.state_dict())


@pytest.mark.parametrize("changed", [0, 3000, 5999])
def test_a_change_of_the_same_size_in_the_saved_window_is_refused(tmp_path, changed):
    def make():
        return graphs.pretrain(path, tokenizer=tokenizer(), seq_len=32, batch_size=2, lanes=1, prefetch=0)

    records = [{"text": f"stone {number} " * 40} for number in range(6000)]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    with make() as loader:
        loader.skip(9000)  # Up to its third block, the packer's checksum covers all that was served.
        state = loader.state_dict()
    records[changed]["text"] = records[changed]["text"].replace("stone", "maple", 1)
    write_jsonl(path, records)
    with make() as loader, pytest.raises(StateError, match="not what it was"):
        loader.load_state_dict(state)
        next(iter(loader))
