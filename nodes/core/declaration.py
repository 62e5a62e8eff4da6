"""What a step tells the builder, and the two things that it may ask of it besides plain values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

from pydantic import JsonValue

from tokenloom.nodes.core.ledger import uncounted
from tokenloom.schemas.form import Form
from tokenloom.schemas.reading import Reading

if TYPE_CHECKING:
    from tokenloom.nodes.core.step import GraphStep

P = ParamSpec("P")
T = TypeVar("T")


class Shortcut(NamedTuple):
    """For a source whose records are rows of so many tokens already. `step` makes the rows of them."""

    step: "GraphStep"
    tokens: int


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """What a step needs and offers, as its class's `declare` gives it. The defaults suit most steps."""

    reading: Reading | None = None
    """The fields that it needs of a record, so that others are not decoded."""
    rows_together: int = 1
    """How many of its consecutive rows must stay on one rank."""
    weighs_tokens: bool | None = None
    """Whether a mix's weights are to be shares of tokens, because the rows before it are of unequal length."""
    fingerprint: Mapping[str, Any] = field(default_factory=dict)
    """JSON values, besides its keywords, that a loaded state must agree on."""
    source_fingerprint: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The same for single sources, by name."""
    keeps: Mapping[str, Callable[..., JsonValue]] = field(default_factory=dict, compare=False)
    """Values that a run works out once and its states save. Each function is given `sources` and `records_of`."""

    form: Form = field(default_factory=Form)
    """What it decides about the batches."""
    by_record: bool | None = None
    """Whether what it gives for a record depends on no other, as with any Map. One can then be made again alone."""
    same_each_epoch: bool | None = None
    """Whether it gives the same for a record in every epoch, so that a small source's results can be kept in memory."""
    cuts_a_stream: bool | None = None
    """Whether its rows are cut from one stream of tokens, so that the tokens alone tell their number."""
    changes_length: bool | None = None
    """Whether a run can go on with another `seq_len`."""
    held_tokens: int = field(default=0, compare=False)
    """How many it buffers, if that is worth planning memory for."""
    shortcut: Callable[[Any], Shortcut | None] | None = field(default=None, compare=False)
    """If set, the step only marks a place. A source for which this gives a shortcut joins the graph there."""

    def __or__(self, later: "Declaration") -> "Declaration":
        """Readings, mappings and forms are joined. Of the rest, what the later one sets wins."""
        changes = {}
        for one in fields(self):
            before, value = getattr(self, one.name), getattr(later, one.name)
            if value != one.default:
                changes[one.name] = before | value if isinstance(before, Reading | Form | dict) else value
        return replace(self, **changes)


class Kept:
    """The values that the steps declared as `keeps`: a loaded state's, or else worked out when first wanted."""

    def __init__(self, makers: Mapping[str, Callable[[], JsonValue]], known: Mapping[str, JsonValue]) -> None:
        self._makers, self.known = makers, known

    def get(self, name: str) -> Any:
        """None if no step and no state has it."""
        if name not in self.known and name in self._makers:
            with uncounted(silent=True):
                value = self._makers[name]()
            self.known = {**self.known, name: value}
        return self.known.get(name)

    def work_out(self) -> None:
        for name in self._makers:
            self.get(name)

    def but(self, saved: Mapping[str, JsonValue]) -> "Kept":
        return Kept(self._makers, {**self.known, **saved})


class Once:
    """`once(make, *arguments)` is `make(*arguments)`, but equal calls from all the nodes of a loader share a result."""

    def __init__(self) -> None:
        self._made: list[tuple[object, Any]] = []

    def __call__(self, make: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        call = make, arguments, keywords
        for earlier, result in self._made:
            if earlier == call:
                return result  # type: ignore[no-any-return]
        self._made.append((call, result := make(*arguments, **keywords)))
        return result
