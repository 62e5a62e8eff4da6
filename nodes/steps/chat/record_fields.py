"""Taking a record's values, with a note of which fields were used."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tokenloom.nodes.io.records.unused import is_empty
from tokenloom.nodes.steps.chat.cells import as_words, truth_of
from tokenloom.nodes.steps.chat.known_forms import PAIRED, Names, fields_by_part
from tokenloom.nodes.steps.chat.marks import RECORD_MARKS, verdict_of
from tokenloom.nodes.steps.chat.roles import Roles
from tokenloom.schemas.form import Kind
from tokenloom.schemas.records.chat import Chat

_FOUND_AS = frozenset(spelling for name in RECORD_MARKS for spelling in (name, name.title(), name.upper()))


class Conventions(NamedTuple):
    """What the user has said of the records."""

    named: Names = ()
    """The fields that `columns` gives."""
    ignored: Names = ()
    roles: Roles = Roles()
    joined: bool = False
    """Whether they are texts to be joined without a template."""
    markers: Mapping[str, re.Pattern[str]] = {}
    """By each kind of item that the processor takes, what stands for one in a text."""


class Normal(NamedTuple):
    """What a graph makes of a record."""

    chats: list[Chat]
    """Row after row."""
    notes: Sequence[Any] = ()
    """What else each row is to have."""
    why_none: str = "dropped/marked_bad"
    may_be_silent: bool = False
    """Whether a blank answer stays. Silence is a fair one to reject."""


def id_of(record: Any) -> Any:
    if not isinstance(record, dict):
        return None
    return record.get("uuid") if record.get("id") is None else record["id"]


@lru_cache(maxsize=256)
def _among(wanted: Names, present: Names, named: Names, ignored: Names) -> Names:
    found = (name for one in wanted for name in present if str(name).lower() == one and name not in ignored)
    return tuple(sorted(found, key=lambda name: name not in named))


class Fields:
    """A record's values by their parts in its form. It notes which are taken."""

    __slots__ = ("beside", "conventions", "kind", "names", "record", "used")

    def __init__(self, record: dict[str, Any], kind: Kind = "chats", conventions: Conventions = Conventions()) -> None:  # noqa: B008
        self.record, self.kind, self.conventions = record, kind, conventions
        self.names = fields_by_part(record, kind, conventions.named, conventions.ignored)
        self.used: set[str] = set()
        self.beside: Collection[str] = ()
        """Those of the used that only go on as they are."""

    def peek(self, part: str) -> Any:
        return self.record[self.names[part]] if part in self.names else None

    def take(self, part: str) -> Any:
        self.used.add(name := self.names[part])
        return self.record[name]

    def among(self, names: Names) -> Names:
        """The record's fields of those names, in any case, but for the ignored. Those that `columns` gives go first."""
        return _among(names, tuple(self.record), self.conventions.named, self.conventions.ignored)

    def named(self, names: Names) -> str | None:
        """The first of them that holds something."""
        for name in self.among(names):
            if not is_empty(self.record[name]):
                return name
        return None

    def is_pair(self) -> bool:
        """A false label beside an answer that is not called chosen is its verdict, as in ms-swift's KTO."""
        if "rejected" not in self.names or self.names["answer"].lower() in PAIRED:
            return "rejected" in self.names
        return not ((label := self.named(("label",))) and truth_of(self.record[label]) is False)

    def is_marked_bad(self) -> bool:
        """By the marks that have not been used otherwise."""
        if (found := _FOUND_AS.intersection(record := self.record)) <= self.used:
            return False
        verdicts = []
        marks = [name for name in record if name in found and not is_empty(record[name])]
        for name in marks:
            # The sides of a pair, or a "kto_tag", are the verdict.
            is_idle = name.lower() == "label" and (self.is_pair() or "kto_tag" in marks)
            if not (is_idle or name in self.conventions.ignored or name in self.used):
                verdicts.append(verdict_of(record, name, self.conventions.roles))
                self.used.update([name] if verdicts[-1] is not None else ())
        return False in verdicts

    def question(self) -> str:
        """The prompt as words, with the further text that belongs to it."""
        names = self.names
        if "input" not in names and "context" not in names:
            return as_words(self.take("prompt"), names["prompt"])
        parts = [as_words(self.take(part), names[part]) for part in ("prompt", "input", "context") if part in names]
        return "\n\n".join(filter(None, parts))
