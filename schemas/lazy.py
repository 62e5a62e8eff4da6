"""A batch's part of something that its whole run shares."""

from collections.abc import Callable, Collection
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Lazy(Generic[T]):
    """Few batches are ever asked for it, so it is worked out then, from values that no longer change.

    `work_out` is the same object for all the batches of a run, and can be pickled: a worker sends it once.
    """

    __slots__ = ("_argument", "_keys", "_value", "_work_out")

    def __init__(self, work_out: Callable[[Any], T], argument: Any, keys: Collection[int]) -> None:
        self._work_out, self._argument, self._keys = work_out, argument, keys
        self._value: T | None = None

    def parts(self) -> tuple[Any, ...]:
        """Its constructor's arguments."""
        return self._work_out, self._argument, self._keys

    @property
    def value(self) -> T:
        if self._value is None:
            self._value = self._work_out(self._argument)
        return self._value

    def __len__(self) -> int:
        return len(self._keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.value), (self.value,)

    def __repr__(self) -> str:
        return repr(self.value)


def always(value: T, *_: object) -> T:
    """With `partial`, a constant function that can be pickled."""
    return value
