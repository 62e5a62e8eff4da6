"""A size that changes in steps over a run, as that of a batch may."""

import math
import sys
from bisect import bisect_right
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, PositiveInt, TypeAdapter, WithJsonSchema

from tokenloom.schemas.errors import OptionError

Points = tuple[tuple[int, int], ...]
NEVER = sys.maxsize
_SIZE = TypeAdapter[int](PositiveInt)


@dataclass(frozen=True)
class Ramp:
    """Points of (tokens, size). A step has the size of the last point that the run has reached before it."""

    points: Points

    @staticmethod
    def of(given: Any, name: str = "batch_size") -> "Ramp":
        """From a number or from points, as the user gives the option of that name."""
        if not isinstance(given, list | tuple):
            if not _is_size(given):
                raise OptionError(f"{name}={given!r} should be 1 or more, or a schedule [[tokens, size], ...].")
            return Ramp(((0, int(given)),))
        try:
            return Ramp(_checked(given))
        except ValueError as error:
            raise OptionError(f"{name}={given!r}: {error}.") from None

    @property
    def constant(self) -> bool:
        return len(self.points) == 1

    @property
    def sizes(self) -> list[int]:
        return [size for _, size in self.points]

    def at(self, tokens: int) -> int:
        return self.points[self._passed(tokens) - 1][1]

    def next_change(self, tokens: int) -> int:
        passed = self._passed(tokens)
        return self.points[passed][0] if passed < len(self.points) else NEVER

    def steps_to_change(self, tokens: int, step_tokens: int) -> int:
        """How many steps of so many tokens have the present size."""
        change = self.next_change(tokens)
        return NEVER if change == NEVER else -((tokens - change) // step_tokens)

    def times(self, factor: int) -> "Ramp":
        return Ramp(tuple((tokens, size * factor) for tokens, size in self.points))

    def since(self, tokens: int) -> "Ramp":
        """One with the same sizes from there on, and no change before."""
        return Ramp(((0, self.at(tokens)), *self.points[self._passed(tokens) :]))

    def _passed(self, tokens: int) -> int:
        return bisect_right(self.points, (tokens, NEVER))


def _checked(given: list[Any] | tuple[Any, ...]) -> Points:
    if not given:
        raise ValueError("a schedule needs at least one point, as in [[0, 2], [1e9, 8]]")
    points: list[tuple[int, int]] = []
    for number, point in enumerate(given, 1):
        if fault := _fault_of(point, points[-1][0] if points else None):
            raise ValueError(f"point {number}, {point!r}, {fault}")
        points.append((math.ceil(_number(point[0])), int(point[1])))
    return tuple(point for point, before in zip(points, [(0, 0), *points], strict=False) if point[1] != before[1])


def _fault_of(point: Any, last: int | None) -> str | None:
    if not (isinstance(point, list | tuple) and len(point) == 2):
        return "should be [tokens, size], as in [[0, 2], [1e9, 8]]"
    tokens = _number(point[0])
    if not 0 <= tokens < NEVER or 0 < tokens <= 1:
        return "should stand at a number of tokens, such as 1e9" + ", and not at a fraction of the run" * (tokens > 0)
    if last is None and tokens:
        return "should stand at 0 tokens, to give the first size"
    if last is not None and math.ceil(tokens) <= last:
        return f"should stand after the point before it, which is at {last:,} tokens"
    return None if _is_size(point[1]) else "should have a whole size, 1 or more"


def _number(value: Any) -> float:
    """NaN for anything else. Plain YAML gives 1e9 as text."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        return math.nan


def _is_size(value: Any) -> bool:
    return isinstance(value, Real) and 1 <= _number(value) < NEVER and not _number(value) % 1


def _size_or_points(given: Any) -> Any:
    if isinstance(given, dict | bool):
        raise ValueError("Give a number, or a schedule as a list of points, as in [[0, 2], [1e9, 8]]")
    if not isinstance(given, list | tuple):
        return _SIZE.validate_python(given)
    points = _checked(given)
    return points if points[1:] else points[0][1]


_POINT = {"type": "array", "items": {"type": "number", "minimum": 0}, "minItems": 2, "maxItems": 2}
SizeOrPoints = Annotated[
    PositiveInt | Points,
    PlainValidator(_size_or_points),
    PlainSerializer(lambda value: value),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"type": "array", "items": _POINT}]}),
]
