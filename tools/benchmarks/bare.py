"""The least that the work can cost: no shuffle, no checks, no labels, no state and no threads."""

import time
from collections.abc import Iterator
from pathlib import Path

import gigatoken
import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.read.codecs import zstd
from tokenloom.schemas.options.common import Options
from tokenloom.tools.benchmarks.inputs import files_of
from tokenloom.tools.benchmarks.measure import BATCH_SIZE, SEQ_LEN, Figures, timed_pass

_RECORDS_AT_ONCE = 256


class _Record(msgspec.Struct):
    text: str


def _ids(corpus: str, tokenizer: str) -> Iterator[NDArray[np.uint32]]:
    """Builds the engine at once, and reads when iterated."""
    engine = gigatoken.Tokenizer.from_json(Path(tokenizer, "tokenizer.json").read_text())
    eos = engine.encode(msgspec.json.decode(Path(tokenizer, "tokenizer_config.json").read_bytes())["eos_token"])
    engine.encode_batch(["a"], parallel=False)  # The first call makes an import, which is no part of a pass.

    def blocks() -> Iterator[NDArray[np.uint32]]:
        for file in files_of(corpus):
            records = msgspec.json.Decoder(_Record).decode_lines(zstd.decompress(file.read_bytes()))
            for start in range(0, len(records), _RECORDS_AT_ONCE):
                texts = [record.text for record in records[start : start + _RECORDS_AT_ONCE]]
                layout = engine.encode_batch(texts, parallel=False).layout
                yield np.insert(np.asarray(layout.content.data), np.asarray(layout.offsets.data)[1:], eos)

    return blocks()


def _batches(blocks: Iterator[NDArray[np.uint32]]) -> Iterator[NDArray[np.int64]]:
    rest = np.empty(0, np.int64)
    for block in blocks:
        ids = np.concatenate([rest, block])
        whole = len(ids) - len(ids) % (BATCH_SIZE * SEQ_LEN)
        yield from ids[:whole].reshape(-1, BATCH_SIZE, SEQ_LEN)
        rest = ids[whole:]


def loop(corpus: str, tokenizer: str) -> Figures:
    return timed_pass(lambda: _batches(_ids(corpus, tokenizer)))


def read_window(corpus: str) -> Figures:
    """The time to read and decompress as much as the default shuffle window holds."""
    started, left = time.perf_counter(), Options.shuffle_window
    for file in sorted(Path(corpus).rglob("*.jsonl.zst")):
        with zstd.open(file) as stream:
            left -= len(stream.read(left))
    return {"wall_seconds": time.perf_counter() - started}


def write_tokens(out: str, corpus: str, tokenizer: str) -> None:
    """The flat uint16 file from which every library's ready tokens come."""
    Path(out).mkdir()
    with Path(out, "ids.bin").open("wb") as file:
        for block in _ids(corpus, tokenizer):
            if block.max() >= 1 << 16:
                raise ValueError("The token files hold uint16. Use a tokenizer with at most 65,536 ids.")
            file.write(block.astype(np.uint16).tobytes())
