"""Joining the tensors of single items to those of a batch, as a processor does."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tokenloom.nodes.core.tensors import new_tensor

Slices = dict[str, tuple[slice, ...]]


def join(lines: Sequence[Sequence[Mapping[str, Any]]], by_line: bool) -> tuple[dict[str, Any], list[Slices]]:
    """The tensors, padded with zeros, and where each item lies in them.

    Items follow one another along the first axis or, `by_line`, along the second, the first being the lines.
    """
    items = [item for line in lines for item in line]
    tensors, slices = {}, [Slices() for _ in items]
    for name in items[0] if items else ():
        parts, places, at = [item[name] for item in items], [], 0
        for number, line in enumerate(lines):
            at = 0 if by_line else at
            for item in line:
                length, *others = item[name].shape[by_line:]
                own_line = [slice(number, number + 1)] * by_line
                places.append((*own_line, slice(at, at := at + length), *map(slice, others)))
        shape = [max(one.stop for one in axis) for axis in zip(*places, strict=True)]
        tensors[name] = _filled([len(lines), *shape[1:]] if by_line else shape, places, parts)
        for own, place in zip(slices, places, strict=True):
            own[name] = place
    return tensors, slices


def _filled(shape: list[int], places: list[tuple[slice, ...]], parts: list[torch.Tensor]) -> torch.Tensor:
    if list(parts[0].shape) == shape and len(parts) == 1:
        return parts[0]
    has_gaps = math.prod(shape) > sum(part.numel() for part in parts)
    whole = new_tensor(shape, parts[0].dtype, zeroed=has_gaps) if parts[0].is_cpu else parts[0].new_zeros(shape)
    for place, part in zip(places, parts, strict=True):
        whole[place] = part
    return whole
