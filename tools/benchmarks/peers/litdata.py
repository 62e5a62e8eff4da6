"""LitData, with the TokensLoader that its README advises for LLM pre-training."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader, optimize

from tokenloom.tools.benchmarks.measure import BATCH_SIZE, SEQ_LEN, Figures, timed_pass


def _pieces(_: int, tokens: str) -> Iterator[torch.Tensor]:
    yield from torch.from_numpy(np.fromfile(tokens, np.uint16)).split(8 * SEQ_LEN)


def write(out: str, tokens: str) -> None:
    pieces = partial(_pieces, tokens=tokens)
    optimize(pieces, [0], output_dir=out, chunk_size=SEQ_LEN * 8012, item_loader=TokensLoader(), num_workers=1)


def read(data: str, workers: int = 0) -> Figures:
    def make() -> Iterator[Any]:
        dataset = StreamingDataset(data, item_loader=TokensLoader(block_size=SEQ_LEN), shuffle=True, drop_last=True)
        return _widened(StreamingDataLoader(dataset, batch_size=BATCH_SIZE, num_workers=workers))

    return timed_pass(make)


def _widened(loader: Any) -> Iterator[torch.Tensor]:
    """A loss takes int64 labels, which is what every other job gives."""
    for batch in loader:
        yield batch.long()
