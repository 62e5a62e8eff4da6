"""Joining many small arrays."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def joined(arrays: Sequence[NDArray[Any]], dtype: DTypeLike | None = None) -> NDArray[Any]:
    """As np.concatenate, which lets go of the GIL for every array, and each time has to win it back from the others."""
    kinds = set(map(attrgetter("dtype"), arrays))
    common = np.result_type(*kinds or [dtype or np.int32])
    # `common` has this machine's byte order, which even a single kind may lack.
    buffers: Any = map(np.ascontiguousarray, arrays) if kinds == {common} else [one.astype(common) for one in arrays]
    return np.frombuffer(bytearray().join(buffers), common).astype(dtype or common, copy=False)
