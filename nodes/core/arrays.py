"""Joining many small arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def joined(arrays: Sequence[NDArray[Any]], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """As np.concatenate, which lets go of the GIL for every array, and each time has to win it back from the others."""
    common = np.result_type(*{array.dtype for array in arrays} or [dtype or np.int32])
    buffers: list[Any] = [np.ascontiguousarray(array, common) for array in arrays]
    return np.frombuffer(bytearray().join(buffers), common).astype(dtype or common, copy=False)
