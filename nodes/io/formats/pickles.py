"""Reading a pickle of arrays, lists and numbers without running it.

No name in a pickle reaches the real object. Even numpy's own would do harm: `memmap` writes files, and `ndarray` with
an object dtype follows pointers taken from the data.
"""

import io
import pickle
import pickletools
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tokenloom.schemas.errors import RecordError

_MOST_WRAPPERS = 1024
_LONGEST_WRAPPER = 512


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: Any) -> None:
        self.order = state[1]


@lru_cache(256)
def _plain_dtype(order: str, code: str) -> np.dtype[Any]:
    if not re.fullmatch(r"[<>=|][biufUS][0-9]+", order + code):
        raise ValueError(f"an array of type {code!r}")
    return np.dtype(order + code)


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any = "C") -> Any:
    return np.frombuffer(bytes(memoryview(data)), _plain_dtype(dtype.order, dtype.code)).reshape(shape, order=order)


class _Array:
    """Stands in for an array until the pickle gives its content."""

    def __init__(self, *_: Any) -> None:
        self.value: Any = None

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, fortran, data = state
        if dtype.code in ("O4", "O8"):
            self.value = np.fromiter(map(_built, data), object).reshape(shape).tolist()
        else:
            self.value = _from_buffer(data, dtype, shape, "F" if fortran else "C")


_STAND_INS: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.memmap": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, ()).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
    "__builtin__.bytes": lambda: b"",
}


class _Unpickler(pickle.Unpickler):
    used_names = False

    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get(f"{module}.{name}".replace("numpy._core.", "numpy.core."))
        if stand_in is None:
            problem = f"the pickle asks for {module:.80}.{name:.80}, and only arrays, lists and numbers are read"
            raise RecordError(problem, "Write the column as arrays or JSON.", kind="forbidden_pickle")
        self.used_names = True
        return lambda *arguments: stand_in(*arguments)  # A new object, since a pickle can set attributes on it.


def unpickle(data: bytes) -> Any:
    try:
        _check_lengths(data)
        unpickler = _Unpickler(io.BytesIO(data))
        value = unpickler.load()
        return _built(value) if unpickler.used_names else value
    except RecordError:
        raise
    except Exception as error:
        raise ValueError(f"a broken pickle: {error}") from None


def _built(value: Any, seen: dict[int, Any] | None = None) -> Any:
    if isinstance(value, _Array):
        if value.value is None:
            raise ValueError("it holds an array without content")
        return value.value
    if isinstance(value, _Dtype) or callable(value):
        raise ValueError("it holds a type, not a value")
    if not isinstance(value, list | tuple | dict):
        return value
    seen = {} if seen is None else seen
    if id(value) not in seen:
        if isinstance(value, dict):
            seen[id(value)] = {key: _built(inner, seen) for key, inner in value.items()}
        else:
            seen[id(value)] = [_built(inner, seen) for inner in value]
    return seen[id(value)]


def _codes(argument_size: int) -> bytes:
    """The opcodes whose argument is of that size, as pickletools counts it."""
    fitting = [op for op in pickletools.opcodes if (op.arg.n if op.arg else 0) == argument_size]
    names = ("STOP", "PUT", "LONG_BINPUT", "FRAME", "GLOBAL", "INST", "EXT1", "EXT2", "EXT4")
    return "".join(op.code for op in fitting if op.name not in names).encode("latin-1")


_HARMLESS_RUN = re.compile(
    b"(?:%b)*+"
    % b"|".join(
        [
            *(b"[%b].{%d}" % (re.escape(_codes(size)), size) for size in (0, 1, 2, 4, 8)),
            b"\x8c(?:%b)" % b"|".join(b"\\x%02x.{%d}" % (size, size) for size in range(24)),
            b"[%b][^\n]*\n" % re.escape(_codes(pickletools.UP_TO_NEWLINE)),
            rb"[ci][^\n]*\n[^\n]*\n|p[0-9]{1,6}\n|r..[\x00-\x0f]\x00|\x95.{4}\x00{4}",
        ]
    ),
    re.DOTALL,
)
_LENGTH_BYTES = {code: width for kind, width in ((-2, 1), (-3, 4), (-4, 4), (-5, 8)) for code in _codes(kind)}


def _check_lengths(data: bytes) -> None:
    """The unpickler allocates whatever a length or a memo slot asks for, so one wrong byte could take all memory."""
    at = 0
    while (at := _HARMLESS_RUN.match(data, at).end()) < len(data) and data[at] in _LENGTH_BYTES:  # type: ignore[union-attr]
        start = at + 1 + _LENGTH_BYTES[data[at]]
        at = min(len(data), start + int.from_bytes(data[at + 1 : start], "little"))
    if data[at:] != pickle.STOP:
        raise ValueError(f"unexpected content at byte {at}")


class _Wrapper(NamedTuple):
    """The bytes around an array's content, in a pickle that was read in full."""

    before: bytes
    after: bytes
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


_by_length: dict[int, _Wrapper] = {}


def unpickle_column(data: bytes) -> Any:
    """As `unpickle`, and several times faster for an array like one seen before."""
    known = _by_length.get(len(data))
    if known and data.startswith(known.before) and data.endswith(known.after):
        return np.ndarray(known.shape, known.dtype, data[len(known.before) : -len(known.after)])
    value = unpickle(data)
    if isinstance(value, np.ndarray) and (wrapper := _wrapper_of(value, data)):
        if len(_by_length) >= _MOST_WRAPPERS:
            _by_length.clear()
        _by_length[len(data)] = wrapper
    return value


def _wrapper_of(array: Any, data: bytes) -> _Wrapper | None:
    """Content that is longer than all the rest, and follows its own length, is the argument of a bytes opcode."""
    size = array.nbytes
    if not (array.flags.c_contiguous and len(data) - size <= _LONGEST_WRAPPER < size):
        return None
    for opcode in (b"B" + size.to_bytes(4, "little"), b"\x96" + size.to_bytes(8, "little")):
        before, found, _ = data[:_LONGEST_WRAPPER].partition(opcode)
        start = len(before) + len(opcode)
        if found and data[start : start + size] == array.tobytes():
            return _Wrapper(data[:start], data[start + size :], array.dtype, array.shape)
    return None
