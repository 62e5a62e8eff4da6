"""Where the ids of a .bin or .npy file start, and what they look like."""

import io
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.io.read.content import head_of
from tokenloom.nodes.io.read.faults import damaged
from tokenloom.schemas.errors import FileError, OptionError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import ReadOptions

GPT2_EOS, _LLAMA_3_BOS = 50256, 128000
# The files of llm.c and modded-nanogpt start with 256 int32: a magic number, a version, and the number of ids.
_LLM_C = {struct.pack("<2i", 20240520, 1): ("<u2", GPT2_EOS), struct.pack("<2i", 20240801, 7): ("<u4", _LLAMA_3_BOS)}
_TYPES = {1: '"uint8"', 2: '"uint16"', 4: '"uint32"', 8: '"int64"'}

_WIDTHS = (8, 4, 2)


class Header(NamedTuple):
    size: int
    dtype: np.dtype[Any]
    ids: int | None = None
    """How many ids follow, if it says."""
    row_length: int | None = None
    """The length of a 2-D array's rows."""
    first_id: int | None = None
    """What its format puts before each document."""


def header_of(file: DataFile, options: ReadOptions) -> Header:
    return file.learn(_header_of, options)


def _header_of(file: DataFile, options: ReadOptions) -> Header:
    header = _parse(file, head_of(file, options)[0], options)
    if not file.compression:
        check_length(file, header, file.size)
    return header


def check_length(file: DataFile, header: Header, size: int) -> None:
    ids, extra = divmod(size - header.size, header.dtype.itemsize)
    if header.ids is not None and (ids != header.ids or extra):
        raise damaged(file, f"it holds {ids:,} ids, and its header says {header.ids:,}")
    if extra:
        raise damaged(file, f"{size:,} bytes are no whole number of ids of token_dtype {header.dtype}")


def _parse(file: DataFile, head: bytes, options: ReadOptions) -> Header:
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _parse_npy(file, io.BytesIO(head))
    if head[:8] in _LLM_C:
        dtype, first_id = _LLM_C[head[:8]]
        return Header(1024, np.dtype(dtype), int.from_bytes(head[8:12], "little"), first_id=first_id)
    if options.token_dtype is None and file.format == "bin":
        problem = f"{file.url} has no .idx and no header to tell the type of its ids"
        raise OptionError(f'{problem}. Pass token_dtype, such as "uint16".')
    if options.token_dtype is None:
        remedy = 'If it holds bare ids, pass token_dtype, such as "uint16".'
        raise FileError("the file has no .npy header", remedy, kind="damaged_file").at(file)
    given = np.dtype(options.token_dtype).newbyteorder("<")
    if width := other_width(head, given.itemsize):
        raise OptionError(
            f'{file.url}: its ids look {width * 8} bits wide, and token_dtype="{given.name}" would garble them. '
            f"Pass token_dtype={_TYPES[width]}. If they are {given.name} after all, save them with numpy.save."
        )
    return Header(0, given)


def _parse_npy(file: DataFile, head: io.BytesIO) -> Header:
    npy = np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(head)
    except Exception as error:  # numpy passes on whatever Python's own parser raises.
        raise damaged(file, error) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0 or (by_column and len(shape) == 2):
        problem = f"the array is of {dtype} and shape {shape}{', stored by column' * by_column}"
        remedy = "Save token ids as a C-ordered array of integers with one or two dimensions."
        raise FileError(problem, remedy, kind="not_token_ids").at(file)
    return Header(head.tell(), dtype, shape[0] * shape[-1] if shape[1:] else shape[0], shape[1] if shape[1:] else None)


def other_width(data: bytes, width: int) -> int | None:
    """The bytes in each id, if they are plainly not `width`."""
    if wider := next((one for one in _WIDTHS if one > width and _are_whole_ids(*_halves(data, one))), None):
        return wider
    found = width
    while found > 1 and _are_two_ids(*_halves(data, found)):
        found //= 2
    return None if found == width else found


def _halves(data: bytes, width: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The low and the high half of each id. Those with equal halves, such as padding, tell nothing."""
    low, high = np.frombuffer(data, f"<u{width // 2}", len(data) // width * 2).reshape(-1, 2).T
    return low[low != high], high[low != high]


def _are_whole_ids(low: NDArray[Any], high: NDArray[Any]) -> bool:
    if not len(low) or high.min():
        return False
    values = np.unique(low)
    if len(values) >= 4 * (int(high.max()) + 1):
        return True
    # A large vocabulary fills both bytes, but in other proportions. Text in a single byte is mostly ASCII.
    return low.itemsize == 1 and len(values[values > 127]) >= 32 and _apart(low, high) > 0.1 + _noise(low)


def _are_two_ids(low: NDArray[Any], high: NDArray[Any]) -> bool:
    if low.itemsize > 1:
        # No vocabulary is so large that its high halves could rival the low.
        return len(np.unique(high)) >= 3 and bool(4 * high.mean() > low.mean())
    if len(low) < 256 or len(np.unique(high)) < 3:
        return False
    return _apart(low, high) < min(0.25, 0.05 + _noise(low)) and _apart(low, np.arange(256)) > 0.5


def _apart(one: NDArray[Any], other: NDArray[Any]) -> float:
    """How much the frequencies of their bytes differ, from 0 to 1."""
    shares = [np.bincount(own, minlength=256) / len(own) for own in (one, other)]
    return float(np.abs(shares[0] - shares[1]).sum() / 2)


def _noise(sample: NDArray[Any]) -> float:
    """More than two samples of one source are apart by chance."""
    return float(0.8 * np.sqrt(len(np.unique(sample)) / len(sample)))
