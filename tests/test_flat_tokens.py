"""The type of a flat token file's ids, and where its documents start."""

import struct
from functools import partial
from itertools import chain, permutations

import numpy as np
import pytest
from helpers import change_geometry, check_resume, sentences, take, tokenizer
from reading import read, read_skipping, source_of
from writers import npy, write_bytes

from tokenloom import graphs
from tokenloom.nodes.io.formats.token_header import other_width
from tokenloom.nodes.io.formats.tokens import Tokens
from tokenloom.nodes.io.sources.interleave import Interleave
from tokenloom.schemas import OptionError
from tokenloom.schemas.errors import IdleOptionError
from tokenloom.schemas.reading import Boundaries, Reading

CHANCE = np.random.default_rng(0)
TEXT = np.frombuffer(" ".join(sentences(200)).encode(), np.uint8)
BODIES = [list(range(10 + n, 11 + n + n % 9)) for n in range(60)]


def zipf(vocabulary, count=8000):
    return (vocabulary ** CHANCE.random(count)).astype(np.int64)


def llm_c(ids, llama=True):
    header = struct.pack("<3i1012x", *((20240801, 7) if llama else (20240520, 1)), len(ids))
    return header + np.array(ids, "<u4" if llama else "<u2").tobytes()


def pretrain(data, **options):
    return graphs.pretrain(data, **{"seq_len": 8, "batch_size": 1, "shuffle": False, "repeat": False} | options)


def documents(path, reading, **options):
    return [record["input_ids"] for record in read(path, reading, **options)]


@pytest.mark.parametrize(
    "ids", [TEXT, zipf(371), zipf(50257), CHANCE.integers(50257, size=32000), zipf(262144)], ids=lambda ids: ids.max()
)
def test_every_wrong_width_is_told(ids):
    widths = [width for width in (1, 2, 4, 8) if ids.max() < 256.0**width]
    for stored, given in permutations((1, 2, 4, 8), 2):
        if stored in widths:
            assert other_width(ids.astype(f"<u{stored}").tobytes(), given) == stored, (stored, given)
    assert not any(other_width(ids.astype(f"<u{width}").tobytes(), width) for width in widths)


@pytest.mark.parametrize(
    "ids",
    [
        np.pad(zipf(50257).reshape(-1, 5), ((0, 0), (0, 507))),
        np.pad(zipf(250).reshape(-1, 2), ((0, 0), (0, 1))),
        np.stack([zipf(250), np.full(8000, 2)], 1),
        np.arange(8000) % 2 * 1024 + CHANCE.integers(1024, size=8000),
        np.frombuffer(b"".join(b"%02d+%02d=%03d\n" % (a, b, a + b) for a in range(40) for b in range(99)), np.uint8),
        CHANCE.integers(4, size=8000),
        CHANCE.integers(256, size=8000),
        CHANCE.integers(65536, size=8000),
        zipf(10**7),
        np.arange(9000),
        np.zeros(100, int),
        np.array([5, 6, 0, 7, 0, 0]),
    ],
    ids=lambda ids: "",
)
def test_ordinary_ids_are_never_refused(ids):
    for width in (width for width in (1, 2, 4, 8) if ids.max() < 256.0**width):
        assert other_width(ids.astype(f"<u{width}").tobytes(), width) is None


def test_a_wrong_token_dtype_is_refused_and_both_remedies_work(tmp_path):
    ids = np.arange(10, 18, dtype="<u4")
    path = write_bytes(tmp_path / "a.bin", ids.tobytes())
    with pytest.raises(OptionError, match=r'a\.bin: its ids look 32 bits wide.*token_dtype="uint32".*numpy\.save'):
        pretrain(path, token_dtype="uint16")
    with pytest.raises(OptionError, match=r"a\.bin has no \.idx and no header.* Pass token_dtype"):
        pretrain(path)
    assert take(pretrain(path, token_dtype="uint32"))[0]["input_ids"] == [ids.tolist()]
    saved = write_bytes(tmp_path / "a.npy", npy(ids.view("<u2")))
    assert take(pretrain(saved))[0]["input_ids"] == [ids.view("<u2")[:8].tolist()]
    for with_header in (saved, write_bytes(tmp_path / "llm" / "c.bin", llm_c([1, 2], llama=False))):
        with pytest.raises(IdleOptionError, match="header says that its ids are uint16"):
            pretrain(with_header, token_dtype="uint32")
    assert len(take(pretrain({"bare": path, "saved": saved}, token_dtype="uint32"))) == 3


@pytest.mark.parametrize("eos_id", [None, 128000, 128001])
@pytest.mark.parametrize("name", ["a.bin", "a.bin.zst"])
def test_llama_3s_documents_start_with_their_delimiter(tmp_path, name, eos_id):
    # A shard starts with the rest of the document that filled the one before.
    expected = [[7, 8], *([128000, *body] for body in BODIES), [128000, 128001, 9], [128000]]
    path, reading = write_bytes(tmp_path / name, llm_c(list(chain(*expected)))), Reading(eos_id=eos_id)
    assert documents(path, reading) == expected
    source = source_of(path, reading, block_bytes=10)
    for size in (3, 16, 50):
        splits = Tokens().cut(source.files[0], size, source.reading)
        blocks = chain.from_iterable(Tokens().stream(split, source.reading) for split in splits)
        assert [record["input_ids"].tolist() for block in blocks for record in block.values] == expected


def test_leading_delimiters_across_chunks_and_resumes(tmp_path, monkeypatch):
    expected = [[128000, *body] for body in BODIES]
    path = write_bytes(tmp_path / "a.bin", llm_c(list(chain(*expected))))
    check_resume(lambda: Interleave(source_of(path, block_bytes=100)), 10)
    for size in (4, 7, 12):
        monkeypatch.setattr("tokenloom.nodes.io.read.read._LOCAL_CHUNK", size)
        records, _ = read_skipping(path, block_bytes=1, max_record_bytes=24)
        assert [record["input_ids"] for record in records] == [one for one in expected if len(one) <= 6]


@pytest.mark.parametrize("eos_id", [None, 50256])
def test_gpt_2s_delimiter_is_its_eos_and_so_ends_documents(tmp_path, eos_id):
    path = write_bytes(tmp_path / "a.bin", llm_c([50256, 5, 6, 50256, 7, 50256, 8, 9], llama=False))
    (batch,) = take(pretrain(path, eos_id=eos_id))
    assert batch["labels"] == [[-100, -100, 6, 50256, -100, 50256, -100, 9]]


def test_a_run_that_began_in_whole_rows_goes_on_in_them(tmp_path, monkeypatch):
    path = write_bytes(tmp_path / "a.bin", llm_c([token for body in BODIES for token in (50256, *body)], llama=False))
    make = partial(pretrain, path, token_dtype="uint16", shuffle=True)
    with monkeypatch.context() as patch:
        change_geometry(patch, cuts_by_token_header=False)
        take(old := make(), 2)
        state, rest = old.state_dict(), take(make())[2:]
    (new := make()).load_state_dict(state)
    assert take(new) == rest != take(make())[2:]


def test_a_file_without_the_eos_is_never_one_document(tmp_path):
    def file_of(*parts):
        return write_bytes(tmp_path / "a.npy", npy(np.concatenate(parts).astype("u2")))

    reading, stream = Reading(eos_id=2, span=8, boundaries=Boundaries(bos_id=1)), np.arange(80_000) % 300 + 10
    assert documents(file_of(*([1, *body] for body in BODIES)), reading) == [[1, *body] for body in BODIES]
    assert documents(file_of(*([1, *body, 2] for body in BODIES)), reading) == [[1, *body, 2] for body in BODIES]
    assert list(map(len, documents(file_of(stream, [2, 5]), reading))) == [80_001, 1]
    assert documents(file_of(stream[:80]), reading) == stream[:80].reshape(-1, 8).tolist()

    make = partial(pretrain, tmp_path / "a.npy", tokenizer=tokenizer())
    for seq_len in (4, 8):
        held_out = take(make(holdout=0.25, subset="validation", seq_len=seq_len), 1)
        assert held_out[0]["input_ids"] == [stream[:seq_len].tolist()]
    file_of(stream)
    with pytest.raises(OptionError, match="leave out add_bos and add_eos"):
        take(make(add_eos=True), 1)
    file_of(*([*body, 4] for body in BODIES))
    with pytest.raises(OptionError, match=r"pass eos_id=4\. To read whole rows, leave the tokenizer out"):
        take(make(), 1)
    assert take(make(eos_id=4), 1)[0]["position_ids"] == [[0, 1, 0, 1, 2, 0, 1, 2]]
    assert take(make(tokenizer=None), 1)[0]["position_ids"] == [list(range(8))]


def test_a_delimiter_that_also_stands_for_unknown_text_is_noticed(tmp_path):
    path = write_bytes(tmp_path / "a.npy", npy(np.array([one for body in BODIES for one in (*body, 0)], "<u2")))
    with pytest.raises(OptionError, match="eos_id=0"):
        take(pretrain(path, tokenizer=tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), engine="reference"))
