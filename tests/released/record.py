"""How the pins were made: `python -m released.record` in tests/, once with each release installed.

Use tests/ as it stood in the commit that added a pin, since later helpers import names that the releases lack.
It writes only what is missing, and refuses later code: a pin that is made again no longer says what users have stored.
"""

import inspect
import json
import lzma
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch.distributed.checkpoint as dcp
from torchdata.nodes import Mapper
from writers import write_arrow, write_bytes, write_parquet

from released.cases import CASES, DIRTY, IDLE, OF_BOTH_RELEASES, new_encoders
from released.data import PINS, chats, path_of, texts, token_runs, write_all
from released.runs import GLOBAL_BATCH, SAVED_ON, Trained, after_resuming, digest_of, on_ranks
from tokenloom import graphs, nodes
from tokenloom.schemas.state import STATE_VERSION


def write_library_formats(scratch):
    sliced = [one | {"messages": [said | {"split_pos": [1]} for said in one["messages"]]} for one in chats("s", 700)]
    masks = [{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in token_runs("masks", 1200, 60)]
    repeats = [{"text": text, "meta": "x" * 100_000} for text in texts("repeats", 1500, 4)]
    labelled = pa.schema({"text": pa.string(), "meta": pa.dictionary(pa.int8(), pa.string())})
    plain = {"compression": "none", "write_statistics": False}
    for path in (
        write_parquet(scratch / "sliced.parquet", sliced, 100, use_dictionary=False, **plain),
        write_parquet(scratch / "masks.parquet", masks, 100, use_dictionary=False, **plain),
        write_parquet(scratch / "repeats.parquet", repeats, **plain),
        write_arrow(scratch / "repeats.arrow", [one | {"meta": "x" * 2000} for one in repeats], schema=labelled),
    ):
        if not (packed := PINS / "data" / f"{path.name}.xz").exists():
            packed.write_bytes(lzma.compress(path.read_bytes()))


def as_released(name, encoder):
    """A case in the words that only the releases take."""
    case = CASES[name]
    if name.startswith("first_version"):
        return case._replace(options=case.options | {"stream_version": 1})
    if not name.startswith("hooks"):
        return case
    seq_len = case.options["seq_len"]
    hooks = {"batches": lambda steps: nodes.LabelPacked(steps, seq_len, 3)}
    if name == "hooks":
        hooks |= {
            "fingerprint": {"seq_len": 32},
            "source_fingerprint": {"data": {"edition": 2}},
            "kept": {"answer": 42},
            "rows": lambda records, source: nodes.BestFitPack(
                nodes.Tokenize(records, encoder), 32, source.shuffle_key("a")
            ),
            "lane": lambda rows, lane: nodes.ShuffleRows(rows, 50, lane.number + lane.of),
        }
    elif name == "hooks_plain":
        hooks["rows"] = lambda records, source: nodes.ConcatPack(nodes.Tokenize(records, encoder), seq_len)
    elif name == "hooks_with_a_mapper":
        hooks["rows"] = lambda records, source: nodes.ConcatPack(
            Mapper(nodes.Tokenize(records, encoder), lambda item: item), seq_len
        )
    else:
        hooks |= {"steps": [nodes.Tokenize.step(), nodes.ConcatPack.step()], "seq_len": seq_len}
    options = {name: value for name, value in case.options.items() if name not in ("steps", "seq_len")}
    return case._replace(options=options | hooks)


def pin(make, steps):
    ranks, resumes, done = on_ranks(make, SAVED_ON), [], 0
    for step in (steps * 3 // 10, steps * 9 // 10):
        for loader in ranks:
            digest_of(loader, step - done)
        state, done = graphs.merge_states(loader.state_dict() for loader in ranks), step
        resumes.append({"state": state, "batches": after_resuming(make, state)})
    return {"run": digest_of(make(batch_size=GLOBAL_BATCH), steps), "resumes": resumes}


def pin_dirty(make, case):
    """States from the first epoch, each with the records that had been trained on."""
    trained, pins = Trained(case.graph == "focused"), []
    with make(batch_size=GLOBAL_BATCH) as loader:
        for step, batch in zip(range(1, case.steps), loader, strict=False):
            trained.add(batch)
            if step in (case.steps * 3 // 10, case.steps * 6 // 10, case.steps * 9 // 10):
                seen = f"{sum(1 << number for number in set(trained.numbers)):x}"
                pins.append({"state": loader.state_dict(), "seen": seen, "ends": dict(trained.ends)})
    return pins


def pin_idle_options(folder, encoders):
    """A state from each of some calls that only the first release took."""
    pins = {}
    for name, (case, idle) in IDLE.items():
        make = partial(case._replace(options=case.options | idle).loader, folder, encoders)
        pins[name] = pin(make, case.steps)["resumes"][0]
    return pins


def write_missing(path, make):
    if not path.exists():
        write_bytes(path, (json.dumps(make(), indent=1) + "\n").encode())


def main():
    if "rows" not in inspect.signature(graphs.build).parameters:
        sys.exit("This is not a released code.")
    first = STATE_VERSION == 1
    with tempfile.TemporaryDirectory() as scratch:
        write_library_formats(Path(scratch))
        folder, encoders = write_all(Path(scratch, "data")), new_encoders()
        for name in OF_BOTH_RELEASES if first else CASES:
            case = as_released(name, encoders["text"])
            write_missing(
                path_of(STATE_VERSION, name), partial(pin, partial(case.loader, folder, encoders), case.steps)
            )
        if first:
            for name, case in DIRTY.items():
                make = partial(pin_dirty, partial(case.loader, folder, encoders), case)
                write_missing(PINS / "dirty" / f"{name}.json", make)
            write_missing(PINS / "idle_options.json", partial(pin_idle_options, folder, encoders))
        elif not (PINS / "distributed-v2").exists():
            loader = CASES["mix"].loader(folder, encoders, batch_size=GLOBAL_BATCH)
            loader.skip(CASES["mix"].steps * 9 // 10)
            with chdir(PINS):  # The checkpoint's index stores its path as given.
                dcp.save({"loader": loader}, checkpoint_id="distributed-v2")


if __name__ == "__main__":
    main()
