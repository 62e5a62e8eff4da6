"""Pickling an exception as it is: of its own class, with its notes, its causes and its traceback."""

from traceback import walk_tb
from types import FunctionType, TracebackType
from typing import Any

_Frame = tuple[str, str, int]


def reduce_error(error: BaseException) -> tuple[Any, ...]:
    kind: Any = type(error)
    make, arguments, *more = kind.__reduce__(error)
    base = next(one for one in kind.__mro__ if one.__module__ == "builtins")
    if kind.__reduce__ is base.__reduce__:
        # Pickle would call the class with `args`, which few constructors take.
        make, arguments = _bare, (kind, base, arguments)
    frames = [(frame.f_code.co_filename, frame.f_code.co_name, line) for frame, line in walk_tb(error.__traceback__)]
    chain = {"__cause__": error.__cause__, "__suppress_context__": error.__suppress_context__}
    chain["__context__"] = None if error.__suppress_context__ else error.__context__
    state = (more[0] if more else None), vars(error) | chain, frames
    return make, arguments, state, None, None, _restore


def _bare(kind: type, base: Any, arguments: tuple[Any, ...]) -> Any:
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def _restore(error: BaseException, state: tuple[Any, dict[str, Any], list[_Frame]]) -> None:
    own, attributes, frames = state
    if own:
        error.__setstate__(own)
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)
    for file, function, line in reversed(frames):
        code = _stand_in.__code__.replace(co_filename=file, co_name=function, co_qualname=function)
        frame = FunctionType(code.replace(co_firstlineno=line or 0), {})().gi_frame
        error.__traceback__ = TracebackType(error.__traceback__, frame, -1, line or 0)


def _stand_in() -> Any:
    """A generator, so that calling it makes a frame and runs nothing."""
    yield
