"""Ready windows and their side datasets, in which every row can be told by its ids."""

import numpy as np
from helpers import write_jsonl
from writers import write_arrow, write_mds, write_parquet

SIZES = {"book": 9, "arxiv": 5}
FIRSTS = {"book": 100, "arxiv": 200}


def window(name):
    return {"prev_token_ids": np.array([*range(10, 21), name]), "token_ids": np.array([name, *range(30, 37)])}


def passages(name):
    return {
        "retrieved_token_ids": [np.array([name, 40]), np.arange(50, 56), np.array([60])],
        "retrieved_neighbor_token_ids": [np.array([70]), np.arange(80, 86), np.arange(90, 94)],
        "retrieval_scores": np.array([name, 2, 1], np.float32),
    }


def teacher(name, positions=8, top=2):
    return {"target_index": np.full((positions, top), name), "target_prob": np.full((positions, top + 1), 0.25)}


def write_rows(folder, records, form="mds", per_file=4):
    if form == "mds":
        write_mds(folder, records, shard_rows=per_file)
        return folder
    records = [{key: _lists(value) for key, value in record.items()} for record in records]
    write = {"parquet": write_parquet, "arrow": write_arrow, "jsonl": write_jsonl}[form]
    for start in range(0, len(records), per_file):
        write(folder / f"part-{start}.{form}", records[start : start + per_file])
    return folder


def write_domains(root, record_of=window, form="mds", per_file=4, sizes=SIZES, shift=0):
    for domain, size in sizes.items():
        write_rows(root / domain, [record_of(FIRSTS[domain] + shift + i) for i in range(size)], form, per_file)
    return root


def whole_rows(batch):
    """Everything that a batch holds about each row."""
    arrays = [value for value in batch.values() if not isinstance(value, int)]
    return list(zip(*arrays, batch.info.origins, strict=True))


def _lists(value):
    return [_lists(inner) for inner in value] if isinstance(value, list) else np.asarray(value).tolist()
