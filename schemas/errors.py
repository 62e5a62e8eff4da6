"""Every error that tokenloom raises on purpose."""

from typing import Self

from tokenloom.schemas.files import DataFile


def printable(text: str) -> str:
    """Spell out control characters, so that text from the data cannot drive a terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


class TokenloomError(Exception):
    """The base of all the errors below."""


class OptionError(TokenloomError, ValueError):
    """The call is wrong: an option, a path or a tokenizer."""


class IdleOptionError(OptionError):
    """An option has no effect. So a state that was saved with it loads without it."""


class WriteError(TokenloomError, OSError):
    """An output cannot be written."""


class SchemaError(TokenloomError, TypeError):
    """Two nodes don't fit, or a node gave an item that breaks its schema."""


class StateError(TokenloomError, ValueError):
    """A saved state does not belong to this loader."""


class ReadError(TokenloomError, OSError):
    """Storage kept failing, or a file changed during the run. It is never skipped."""


class WorkerError(TokenloomError, RuntimeError):
    """The process that ran the graph has died. The loader's state is still valid."""


class DataError(TokenloomError, ValueError):
    """A fault in the data. `kind` is a short name for it, by which faults are counted and grouped."""

    def __init__(self, problem: str, remedy: str = "", *, kind: str = "bad_data", field: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.remedy, self.kind, self.field = problem, remedy, kind, field
        self.file: str | None = None
        self.position: int | None = None
        self.unit = "line"

    def at(self, file: DataFile, position: int | None = None) -> Self:
        """Say where the fault is. The first place given stands, since it is the most exact."""
        if self.file is None:
            self.file = file.url
        if self.position is None and position is not None:
            self.unit, self.position = file.locate(position)
        return self

    def __str__(self) -> str:
        place = self.file if self.position is None else f"{self.file}, {self.unit} {self.position:,}"
        message = f"{self.problem}. {self.remedy}".rstrip()
        return printable(f"{place}: {message}" if place else message)


class RecordError(DataError):
    """One record is bad. `on_error="skip"` passes over it."""


class FileError(DataError):
    """A file is damaged, so an unknown number of records is out of reach. `on_error="skip"` does not pass over it."""
