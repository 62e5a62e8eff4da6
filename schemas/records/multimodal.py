"""What `multimodal` expects of a record, besides a chat and its items."""

from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator
from typing_extensions import TypedDict


def _not_null(value: Any) -> Any:
    if value is None:
        raise ValueError("it should hold a label")
    return value


@cache
def task_record(tasks: tuple[str, ...]) -> Any:
    """The schema of a record that has a label, or the name of its file, in each of these columns."""
    label = Annotated[Any, AfterValidator(_not_null)]
    return TypedDict("TaskRecord", dict.fromkeys(tasks, label))  # type: ignore[operator]
