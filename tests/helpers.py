"""What the tests of every node and graph share."""

import gzip
import json
import random
from functools import cache
from itertools import islice
from pathlib import Path

import torch
import zstandard

from tokenloom import graphs
from tokenloom.graphs import testing
from tokenloom.schemas.geometry import GEOMETRY
from tokenloom.schemas.plain import plain

ROOT = Path(__file__).parent.parent
VECTORS = Path(__file__).parent / "vectors"
WORDS = ["stone", "maple", "pencil", "naïve", "1999", "42", "violet", "東京", "harbor", "the", "a", "café", "river"]


@cache
def tokenizer(name=str(VECTORS / "tokenizer")):
    """By default a byte-level BPE of 371 ids, with <s> 1, </s> 2, <pad> 3, <mask> 4 and a ChatML template."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def write_jsonl(path, records):
    """Compresses as the name says."""
    data = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
    compress = {".zst": zstandard.compress, ".gz": gzip.compress}.get(path.suffix, bytes)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compress(data))
    return path


def sentences(count, seed=0, longest=30):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=chance.randint(1, longest))) for _ in range(count)]


def unique_documents(count, first=1, seed=0, longest=12):
    """Records of ids in which no id occurs twice."""
    chance, records = random.Random(seed), []
    for _ in range(count):
        length = chance.randint(1, longest)
        records.append({"input_ids": list(range(first, first + length))})
        first += length
    return records


def change_geometry(monkeypatch, geometry=GEOMETRY, **constants):
    """By default that of new runs."""
    for name, value in constants.items():
        monkeypatch.setitem(vars(geometry), name, value)


def take(loader, steps=None):
    """The next batches, or the rest of the epoch, in plain form. It closes the loader."""
    with loader:
        return [plain(batch) for batch in islice(loader, steps)]


def ids_and_origins(batch):
    """Each row's `input_ids` without padding, and its origins."""
    ids, masks = batch["input_ids"], batch.get("attention_mask", torch.ones_like(batch["input_ids"]))
    return [
        (row[mask.bool()].tolist(), origins) for row, mask, origins in zip(ids, masks, batch.info.origins, strict=False)
    ]


check_resume = testing.check_resume


def run_ranks(make, world_size, batch_size, steps, state=None, rows_of=ids_and_origins):
    return testing.run_ranks(make, world_size, batch_size, steps, state, rows_of)


def check_layouts(make, *arguments, rows_of=ids_and_origins, **keywords):
    return testing.check_layouts(make, *arguments, rows_of=rows_of, **keywords)


def vector_cases(*prefixes):
    return sorted(path.stem for path in (VECTORS / "cases").glob("*.json") if path.stem.startswith(prefixes))


def check_vector(name):
    """Compares a graph's batches with those that the paper's own loader gave."""
    case = json.loads((VECTORS / "cases" / f"{name}.json").read_text())
    options = {key: VECTORS / v if key in ("retrieval", "distill") else v for key, v in case["options"].items()}
    with getattr(graphs, case["graph"])(VECTORS / case["data"], tokenizer=VECTORS / "tokenizer", **options) as loader:
        batches = list(islice(loader, len(case["batches"]) + case["complete"]))
    assert len(batches) == len(case["batches"])
    for batch, expected in zip(batches, case["batches"], strict=True):
        _assert_close({key: plain(batch[key]) for key in expected}, expected)
    if "metrics" in case:
        _assert_close([batch.info.metrics for batch in batches], case["metrics"])
    if "ids" in case:
        assert [batch.info.ids for batch in batches] == case["ids"]


def _assert_close(found, expected, where=()):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys(), where
        for key, inner in expected.items():
            _assert_close(found[key], inner, (*where, key))
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, inner in enumerate(expected):
            _assert_close(found[index], inner, (*where, index))
    else:
        assert found == expected or abs(found - expected) <= 1e-6, where
