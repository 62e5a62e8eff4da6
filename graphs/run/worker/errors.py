"""Pickling an exception as it is: of its own class, with its notes, its causes and its traceback."""

import ast
from traceback import FrameSummary, extract_tb
from types import TracebackType
from typing import Any


def reduce_error(error: BaseException) -> tuple[Any, ...]:
    kind: Any = type(error)
    make, arguments, *more = kind.__reduce__(error)
    base = next(one for one in kind.__mro__ if one.__module__ == "builtins")
    if kind.__reduce__ is base.__reduce__:
        # Pickle would call the class with `args`, which few constructors take.
        make, arguments = _bare, (kind, base, arguments)
    chain = {"__cause__": error.__cause__, "__suppress_context__": error.__suppress_context__}
    chain["__context__"] = None if error.__suppress_context__ else error.__context__
    state = (more[0] if more else None), vars(error) | chain, list(extract_tb(error.__traceback__))
    return make, arguments, state, None, None, _restore


def _bare(kind: type, base: Any, arguments: tuple[Any, ...]) -> Any:
    error = base.__new__(kind, *arguments)
    base.__init__(error, *arguments)
    return error


def _restore(error: BaseException, state: tuple[Any, dict[str, Any], list[FrameSummary]]) -> None:
    own, attributes, frames = state
    if own:
        error.__setstate__(own)
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)
    for frame in reversed(frames):
        entry = _raised_at(frame)
        entry.tb_next, error.__traceback__ = error.__traceback__, entry


def _raised_at(frame: FrameSummary) -> TracebackType:
    """Code that does nothing but raise at that place. IPython and debuggers need a frame that has really run."""
    line = frame.lineno or 1
    place = {"lineno": line, "end_lineno": frame.end_lineno or line}
    place |= {"col_offset": frame.colno or 0, "end_col_offset": frame.end_colno or 0}
    tree = ast.Module([ast.Raise(ast.Name("Exception", ast.Load(), **place), None, **place)], [])
    try:
        exec(compile(tree, frame.filename, "exec").replace(co_name=frame.name, co_qualname=frame.name), {})
    except Exception as raised:
        here: Any = raised.__traceback__
    return TracebackType(None, here.tb_next.tb_frame, here.tb_next.tb_lasti, line)
