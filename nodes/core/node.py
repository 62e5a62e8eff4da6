"""The base of all nodes, and of those that keep no state."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Generic, Protocol, TypeVar

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.ledger import among, uncounted
from tokenloom.nodes.core.step import GraphStep
from tokenloom.schemas.checks import check_item
from tokenloom.schemas.errors import SchemaError
from tokenloom.schemas.files import Place
from tokenloom.schemas.items import Records

In = TypeVar("In")
Out = TypeVar("Out")
State = dict[str, Any]


class Node(BaseNode[Out]):
    """A torchdata node that declares its items' schemas. Its state is JSON, and is never changed once given out."""

    takes: type | tuple[type, ...] | None = None
    """The schema or schemas that it accepts. None means any."""
    gives: type | None = None
    """The schema of its items. None means that it passes on whatever it takes."""
    validate = True
    offered: Mapping[str, Any] = {}
    """What the builder has for its constructors, while they run."""
    arguments: Mapping[str, Any] = {}
    """What they were given. Both serve only those that are marked `checks_keywords`."""

    # What holds whatever its arguments are. `declare` tells the rest.
    after_mix = False
    """Whether it takes a lane's rows once the sources are mixed, and not each source's."""
    key_purpose: str | None = None
    """If set, the builder supplies `key`, made of the seed, this word and the source's name."""
    prints_special_tokens = False
    """Whether the encoder must parse them, as for a chat template."""
    hides_tokens = False
    """Whether it masks ids, and gives each row the "labels" that hold them."""
    stands_for_batcher = False
    """Whether the builder puts its own batcher in its place."""
    saved_as: str
    """Its name in a state: that of the class, unless the class sets another, as after it has been renamed."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.saved_as = vars(cls).get("saved_as", cls.__name__)

    @classmethod
    def declare(cls, *_: Any, **named: Any) -> Declaration:
        """What this class adds to its bases' needs and offers. It names the constructor's arguments that it uses."""
        return Declaration()

    @classmethod
    def schemas_taken(cls) -> tuple[type, ...]:
        return cls.takes if isinstance(cls.takes, tuple) else (cls.takes,) if cls.takes else ()

    @classmethod
    def step(cls, **keywords: Any) -> GraphStep:
        """This node as an entry of a graph's `steps`.

        The builder supplies what the constructor names and `keywords` leave out: `encoder`, `seed`, `seq_len`,
        `pad_id` and the graph's other options, as the node's source has them.
        """
        return GraphStep(cls, keywords)

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def checked(self, item: Out) -> Out:
        if self.validate and self.gives is not None:
            check_item(self.gives, item, self)
        return item

    def can_pass(self, most: int) -> int:
        """How many of its next `most` rows, or tokens if it gives documents, it can pass over without making them."""
        return 0

    def pass_over(self, amount: int) -> None:
        """That many, as `can_pass` gave it. Once it has given its next item, its state is as if it had made them."""
        raise NotImplementedError


class FirstRecords(Protocol):
    """Of one source. Every rank has the same, and none is read unless a node asks."""

    source: str
    given: Collection[str]
    """The options that the user has passed."""

    def answers(self, ask: Callable[[Any], Any]) -> list[tuple[Any, Place]]:
        """What `ask` says of each record, with its place. "" is no answer."""


class Stage(Node[Out], Generic[In, Out]):
    """A node that draws on one other. Unless a subclass adds to it, its state is its source's."""

    def __init__(self, source: BaseNode[In]) -> None:
        super().__init__()
        self.source = source
        offered = getattr(source, "gives", None)
        self._accepts = self.schemas_taken()
        if offered and self._accepts and not issubclass(offered, self._accepts):
            raise SchemaError(
                f"{type(self).__name__} takes {' or '.join(schema.__name__ for schema in self._accepts)}, but "
                f"{type(source).__name__} gives {offered.__name__}. Put a node between them that converts it."
            )
        self.gives = self.gives or offered
        self._source_is_unchecked = offered is None and bool(self._accepts)

    def pull(self) -> In:
        """The source's next item."""
        item: In = next(self.source)
        if self._source_is_unchecked and self.validate:
            schema = next((schema for schema in self._accepts if isinstance(item, schema)), self._accepts[0])
            check_item(schema, item, self.source)
        return item

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        source_state = self.restore(initial_state)  # It may replace the source.
        self.source.reset(source_state)

    def restore(self, state: State | None) -> State | None:
        """Set this node's own fields from a state, or to their start for None, and return its source's state."""
        return state

    def get_state(self) -> State:
        state: State = self.source.state_dict()
        return state

    def fields_used(self, record: Any) -> Collection[str] | None:
        """For a node that takes records: which of this one's fields it reads. None leaves that to its declaration."""
        return None

    def check_first(self, first: FirstRecords) -> None:
        """For a node that takes records: raise an OptionError if a source's first ones can mean two things."""


class Map(Stage[In, Out]):
    """A node that turns each item into one other. `apply` keeps nothing between calls, so workers can run it."""

    costly = True
    """Whether it is worth a trip to a worker thread."""
    _records_seen = 0
    """Only for a warning's share, so a count that threads lose does no harm."""

    def apply(self, item: In) -> Out:
        raise NotImplementedError

    def run(self, item: In) -> Out:
        try:
            if not isinstance(item, Records):
                return self.checked(self.apply(item))
            self._records_seen += len(item.values)
            with among(self._records_seen):
                return self.checked(self.apply(item))
        except StopIteration as error:
            # Left alone it would pass for the end of the data.
            raise RuntimeError(f"A function in {type(self).__name__} raised StopIteration.") from error

    def next(self) -> Out:
        return self.run(self.pull())


def inherits(node: object, base: type, *methods: str) -> bool:
    """Whether the node has these methods as that class wrote them, so that a short cut past them is safe."""
    return all(getattr(type(node), name, None) is getattr(base, name) for name in methods)


def restore(node: BaseNode[Any], state: State | None) -> None:
    """Resets a chain. What that reads again was counted the first time."""
    with uncounted():
        node.reset(state)


def upstream(node: BaseNode[Any] | None) -> Iterator[BaseNode[Any]]:
    """A node and those that it draws on, from last to first."""
    while isinstance(node, BaseNode):
        yield node
        node = getattr(node, "source", None)
