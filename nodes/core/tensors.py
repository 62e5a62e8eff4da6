"""Memory for large tensors."""

import math
from collections.abc import Sequence

import numpy as np
import torch

_LARGE = 4 << 20


def new_tensor(shape: Sequence[int], dtype: torch.dtype, *, zeroed: bool = False) -> torch.Tensor:
    """NumPy asks Linux for huge pages, and torch does not. Small ones take longer to get than to fill with pixels."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE:
        return (torch.zeros if zeroed else torch.empty)(tuple(shape), dtype=dtype, device="cpu")
    return torch.from_numpy((np.zeros if zeroed else np.empty)(size, np.uint8)).view(dtype).view(*shape)
