"""Grain, over the rows of a memory-mapped token file."""

from typing import Any

import grain
import numpy as np

from tokenloom.tools.benchmarks.measure import BATCH_SIZE, SEQ_LEN, Figures, timed_pass


def read(data: str) -> Figures:
    def make() -> Any:
        ids = np.asarray(np.memmap(data, np.uint16, "r"))
        rows = grain.MapDataset.source(ids[: len(ids) - len(ids) % SEQ_LEN].reshape(-1, SEQ_LEN)).shuffle(seed=0)
        batches = rows.batch(BATCH_SIZE).map(lambda batch: batch.astype(np.int64))
        # For data in memory its documentation advises no threads.
        return batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))

    return timed_pass(make)
