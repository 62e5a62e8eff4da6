"""The pinned data. Its bytes never depend on a library's version, since a state knows files by their size.

Numbers come from SHAKE. Archives are padded to a fixed size. The formats that cannot be padded were written once, and
are unpacked from tests/formats/released/data.
"""

import gzip
import json
import lzma
import struct
from hashlib import shake_128
from itertools import chain, pairwise

import numpy as np
import zstandard
from helpers import ROOT, WORDS
from writers import write_mds, write_megatron

PINS = ROOT / "tests" / "formats" / "released"
EOS = 2
TRAINING, HELD_OUT = range(2000), range(5000, 5600)
_SKIPPABLE_FRAME = 0x184D2A50


def path_of(release, name):
    return PINS / (f"streams/{name}.json" if release == 1 else f"streams-v2/{name}.json.xz")


def pinned(release, name):
    content = path_of(release, name).read_bytes()
    return json.loads(content if release == 1 else lzma.decompress(content))


def numbers(seed, count, low, high):
    return (np.frombuffer(shake_128(seed.encode()).digest(4 * count), "<u4") % (high - low) + low).tolist()


def _runs(seed, count, longest, low, high):
    edges = np.cumsum([0, *numbers(f"{seed} lengths", count, 1, longest + 1)]).tolist()
    values = numbers(seed, edges[-1], low, high)
    return [values[start:stop] for start, stop in pairwise(edges)]


def texts(seed, count, longest=24):
    return [" ".join(WORDS[word] for word in run) for run in _runs(seed, count, longest, 0, len(WORDS))]


def token_runs(seed, count, longest=90):
    return [[*run, EOS] for run in _runs(seed, count, longest, 5, 371)]


def documents(seed, count, padding=2000, longest=70):
    """The padding makes files of several MB, at little cost in tokens."""
    sizes = numbers(f"{seed} padding", count, 0, 2 * padding + 1)
    return [{"text": text, "meta": "x" * size} for text, size in zip(texts(seed, count, longest), sizes, strict=True)]


def chats(seed, count, padding=500):
    said, turns = iter(texts(seed, 4 * count, 5)), numbers(f"{seed} turns", count, 1, 3)
    return [
        {
            "id": number,
            "messages": [{"role": role, "content": next(said)} for role in ("user", "assistant") * exchanges],
            "meta": "x" * padding,
        }
        for number, exchanges in enumerate(turns)
    ]


def windows(seed, count):
    ids = np.array(numbers(seed, 40 * count, 5, 371), "<u2").reshape(count, 40)
    return [{"prev_token_ids": row[:24], "token_ids": row[24:]} for row in ids]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def zstd_of_size(data, size):
    packed = zstandard.compress(data, 1)
    room = size - len(packed) - 8
    return packed + struct.pack("<II", _SKIPPABLE_FRAME, room) + bytes(room)


def _zero_padded(packed, size):
    assert len(packed) <= size
    return packed.ljust(size, b"\0")


def _npy(array):
    header = f"{{'descr': '<u2', 'fortran_order': False, 'shape': {array.shape}, }}".ljust(117) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode() + array.tobytes()


def _table(separator, seed):
    rows = [("text", "meta"), *(record.values() for record in documents(seed, 1200))]
    return "".join(separator.join(row) + "\r\n" for row in rows).encode()


def _text_files():
    # Trailing spaces would be tokens, so these are long by their number of records.
    prose = texts("prose", 9000, 12)
    yield "lines.txt", "\n".join(prose).encode()
    yield "paragraphs.txt", "".join(f"{a}\n{b}\n\n" for a, b in zip(prose[::2], prose[1::2], strict=True)).encode()
    for number, text in enumerate(texts("files", 60, 300)):
        yield f"whole/{number}.txt", text.encode()
    yield "table.csv", _table(",", "csv")
    yield "table.tsv", _table("\t", "tsv")


def _json_files():
    yield "plain.jsonl", lines(documents("plain", 2000))
    yield "large.jsonl", lines(documents("large", 1500, 14_000))
    yield "long.jsonl", lines(documents("long", 150, 20_000, 400))
    yield "array.json", json.dumps(documents("array", 1200), indent=1).encode()
    yield "keyed.json", json.dumps({f"k{n}": one for n, one in enumerate(documents("keyed", 1200))}).encode()
    for number, count in enumerate((1300, 300, 700)):
        yield f"zst/{number}.jsonl.zst", zstd_of_size(lines(documents(f"zst{number}", count)), 150 * count)
    for number in range(48):
        yield f"many/{number}.jsonl", lines(documents(f"many{number}", 30, 500))
    yield "a.jsonl.gz", _zero_padded(gzip.compress(lines(documents("gz", 1200)), 1), 150_000)
    yield "a.jsonl.xz", _zero_padded(lzma.compress(lines(documents("xz", 1200)), preset=0), 150_000)
    yield "small.jsonl", lines(documents("small", 20, 10))


def _mixed_files():
    for kilobytes in (200, 300, 500, 700, 1500):
        yield f"sized/{kilobytes}.jsonl", lines(documents(f"sized{kilobytes}", kilobytes // 5, 4800))
    for name in ("books/new/0", "books/new/1", "books/old/0", "web/0"):
        yield f"nested/{name}.jsonl", lines(documents(name, 300, 500))


def _task_files():
    yield "chats.jsonl", lines(chats("chats", 4700))
    yield "chats.jsonl.zst", zstd_of_size(lines(chats("few", 900, 3000)), 90_000)
    said, padding = iter(texts("tasks", 20_000, 8)), {"meta": "x" * 3000}
    pairs = [{"prompt": next(said), "chosen": next(said), "rejected": next(said), **padding} for _ in range(800)]
    yield "pairs.jsonl", lines({"id": n, "consistency": n % 7 / 8 or None, **pair} for n, pair in enumerate(pairs))
    asked = texts("instructions", 800, 40)
    yield "instructions.jsonl", lines({"instruction": text, "output": next(said), **padding} for text in asked)
    sliced = chats("sliced", 800, 3000)
    for record in sliced:
        record["messages"] = [each | {"split_pos": [3 * n + 1]} for n, each in enumerate(record["messages"])]
    yield "sliced.jsonl", lines(sliced)
    clips = chats("clips", 800, 3000)
    for record in clips:
        record["messages"][0]["content"] += " <sound>"
    yield "clips.jsonl", lines(record | {"sounds": [f"{record['id']}.wav"]} for record in clips)


def marked(numbers):
    """Texts that each name their record, so that a test can tell which were trained on."""
    return [f"#{number};{text}" for number, text in zip(numbers, texts("marked", len(numbers), 4), strict=True)]


def _padded(numbers):
    return [{"text": text, "meta": "x" * 1500} for text in marked(numbers)]


def _marked_chats():
    for number, text in zip(TRAINING, marked(TRAINING), strict=True):
        history = {"history": [["stone", "maple"]]} if number % 3 == 0 else {}
        yield {"instruction": text, "output": "river", "label": number % 5 > 0, **history, "meta": "x" * 1500}


def _dirty_files():
    padded = _padded(TRAINING)
    yield "dirty/empty.jsonl", lines(one for record in padded for one in (record, {"text": ""}))
    yield "dirty/splits/train.jsonl", lines(padded)
    yield "dirty/splits/test.jsonl", lines(_padded(HELD_OUT))
    yield "dirty/rest.jsonl", lines(padded[600:])
    yield "dirty/chats.jsonl", lines(_marked_chats())
    yield "dirty/spaced.csv", "".join(["meta, text\n", *(f"{one['meta']}, {one['text']}\n" for one in padded)]).encode()
    yield "dirty/cr/mac.txt", "\r".join(marked(TRAINING[:600])).encode()
    yield "dirty/cr/unix.txt", "\n".join(marked(TRAINING[600:])).encode()


def _token_files():
    ids = np.concatenate(token_runs("flat", 3000, 700)).astype("<u2")
    yield "flat.bin", ids.tobytes()
    yield "flat.npy", _npy(ids)
    yield "rows.npy", _npy(ids[: 2000 * 500].reshape(2000, 500))


def _write_compressed_mds(folder, records, shard_rows, size):
    write_mds(folder, records, shard_rows=shard_rows)
    index = json.loads((folder / "index.json").read_text())
    for shard in index["shards"]:
        raw = folder / shard["raw_data"]["basename"]
        raw.with_name(f"{raw.name}.zstd").write_bytes(zstd_of_size(raw.read_bytes(), size))
        shard |= {"compression": "zstd", "zip_data": {"basename": f"{raw.name}.zstd", "bytes": size, "hashes": {}}}
        raw.unlink()
    (folder / "index.json").write_text(json.dumps(index))


def _write_windows(folder):
    for domain, count in (("books", 3000), ("web", 1500)):
        rows = windows(domain, count)
        write_mds(folder / "windows" / domain, rows, dict.fromkeys(rows[0], "ndarray:uint16"), shard_rows=700)
        passages = [{"retrieved_token_ids": [run, run[::-1]]} for run in token_runs(f"{domain} passages", count, 9)]
        write_mds(folder / "passages" / domain, passages, {"retrieved_token_ids": "json"}, shard_rows=1100)


def _write_large_megatron(prefix):
    """Past the size at which a .bin counts as several shards. Only each document's start is written."""
    count, length = 18_000, 2000
    columns = (
        np.full(count, length, "<i4"),
        np.arange(count, dtype="<i8") * 2 * length,
        np.arange(count + 1, dtype="<i8"),
    )
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, count + 1)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(2 * count * length)


def write_all(folder):
    for name, content in chain(
        _text_files(), _json_files(), _mixed_files(), _task_files(), _dirty_files(), _token_files()
    ):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    for path in (PINS / "data").iterdir():
        packed = path.suffix == ".xz"
        content = lzma.decompress(path.read_bytes()) if packed else path.read_bytes()
        (folder / (path.stem if packed else path.name)).write_bytes(content)
    write_mds(folder / "mds", documents("mds", 1500), shard_rows=400)
    _write_compressed_mds(folder / "mds_zstd", documents("mds_zstd", 1500), 75, 12_000)
    write_mds(folder / "dirty/indexed_splits/train", _padded(TRAINING), shard_rows=400)
    write_mds(folder / "dirty/indexed_splits/test", _padded(HELD_OUT), shard_rows=400)
    _write_windows(folder)
    write_megatron(folder / "megatron", token_runs("megatron", 5000, 400))
    _write_large_megatron(folder / "megatron_large")
    return folder
