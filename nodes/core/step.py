"""A step of a graph: a node that lacks only its source."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from inspect import Parameter, isfunction
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args

from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keywords import checked_call, keywords_of
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.form import Form
from tokenloom.schemas.options.parsing import unknown
from tokenloom.schemas.reading import Reading

if TYPE_CHECKING:
    from tokenloom.nodes.core.node import Node

Offer = Mapping[str, Any]
"""What the builder can supply, by name."""
_NEEDS = {"reading", "rows_together", "weighs_tokens", "fingerprint", "source_fingerprint"}


@dataclass(frozen=True, eq=False, repr=False)
class GraphStep:
    """Make one with `Node.step(**keywords)`. The builder makes a node of it for each lane and source."""

    node: "type[Node[Any]]"
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in sorted(self.keywords.keys() - self.parameters.keys()):
            if not self.parameters:
                raise OptionError(f"{self.name} takes no keywords, but its step has {name}.")
            raise OptionError(unknown(f"keyword of {self.name}", name, self.parameters))

    @property
    def name(self) -> str:
        return self.node.__name__

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return keywords_of(self.node)

    @property
    def takes(self) -> tuple[type, ...]:
        return self.node.schemas_taken()

    @property
    def gives(self) -> type | None:
        return self.node.gives

    def declaration(self, offer: Offer) -> Declaration:
        """It makes no node. A `seq_len` or a `pad_id` that the constructor gets needs no declaring."""
        arguments = self._arguments(offer, needed=_declared_by(self.node))
        by_name = Form(seq_len=arguments.get("seq_len"), pad_id=arguments.get("pad_id"))
        return Declaration(form=by_name) | self._declare(self._for_declaring(arguments, offer))

    def make(self, source: BaseNode[Any], offer: Offer) -> "Node[Any]":
        arguments, node = self._arguments(offer, needed=self.parameters), self.node.__new__(self.node)
        node.offered = _for_bases(offer)
        self.node.__init__(node, source, **arguments)  # type: ignore[call-arg]
        del node.offered
        self._refuse_undeclared(node, self._for_declaring(arguments, offer))
        return node

    def _declare(self, arguments: Mapping[str, Any]) -> Declaration:
        """Each class adds to what its bases have declared."""
        declared = Declaration()
        for kind in _classes_of(self.node):
            own = None
            if "declare" in vars(kind):
                named = {name: arguments[name] for name in keywords_of(kind, "declare")}
                own = checked_call(self.node, vars(kind)["declare"].__get__(None, self.node), **named)
            # Methods of its own may work by the epoch and, unless it lists its fields, look at any.
            if declared.same_each_epoch and _has_methods(kind):
                declared = replace(declared, same_each_epoch=None)
            if declared.reading and _has_methods(kind) and not (own and own.reading):
                declared |= Declaration(reading=Reading(main=()))
            declared = declared | own if own else declared
        return declared

    def _arguments(self, offer: Offer, needed: Collection[str]) -> dict[str, Any]:
        """For each parameter its own keyword, or else what is on offer, or else its default."""
        found = {name: one.default if offer.get(name) is None else offer[name] for name, one in self.parameters.items()}
        found |= self.keywords
        for name in (name for name in needed if found.get(name) is Parameter.empty):
            if name in offer and NoneType in get_args(self.parameters[name].annotation):
                found[name] = None
            elif name in ("encoder", "tokenizer"):
                raise OptionError(f"{self.name} needs a tokenizer. Pass a hub name, a folder or a loaded tokenizer.")
            else:
                raise OptionError(f"{self.name} needs {name}. Write {self.name}.step({name}=...).")
        return {name: value for name, value in found.items() if value is not Parameter.empty}

    def _for_declaring(self, arguments: Mapping[str, Any], offer: Offer) -> dict[str, Any]:
        known = {**_for_bases(offer), **arguments}
        return {name: known.get(name, default) for name, default in _declared_by(self.node).items()}

    def _refuse_undeclared(self, node: "Node[Any]", assumed: Mapping[str, Any]) -> None:
        """The builder has acted on the declaration by now, so a node that needs something else would go wrong."""
        for name in sorted(_NEEDS & set(vars(node)).union(*map(vars, _classes_of(self.node)))):
            raise OptionError(
                f"{self.name} sets {name}, where the builder does not look. Return it in a nodes.Declaration from the "
                "class method `declare` or, if it means something else, rename it."
            )
        for name in sorted(assumed.keys() & node.arguments.keys()):
            value = node.arguments[name]
            if value is assumed[name] or value == assumed[name]:
                continue
            if self._declare({**assumed, name: value}) != self._declare(assumed):
                raise OptionError(
                    f"{self.name} passes {name}={value!r:.80} to its base, where the builder cannot see it. Give its "
                    f"constructor the parameter {name}, pass that on as it is, and write {self.name}.step({name}=...)."
                )

    def __repr__(self) -> str:
        return f"{self.name}.step({', '.join(f'{name}={value!r}' for name, value in self.keywords.items())})"


def _classes_of(node: type) -> tuple[type, ...]:
    """From the first base to itself."""
    return node.__mro__[-2::-1]


def _has_methods(kind: type) -> bool:
    return any(isfunction(value) for name, value in vars(kind).items() if name not in ("__init__", "declare"))


@cache
def _declared_by(node: type) -> Mapping[str, Any]:
    """The arguments that its declaration depends on, with their defaults in its constructors."""
    parameters = (one for kind in _classes_of(node) for one in keywords_of(kind).values())
    defaults = {one.name: one.default for one in parameters if one.default is not Parameter.empty}
    return {name: defaults.get(name) for kind in _classes_of(node) for name in keywords_of(kind, "declare")}


def _for_bases(offer: Offer) -> Offer:
    """What a base gets where its subclass passes nothing. A key would reorder rows, which no checksum shows."""
    return {name: value for name, value in offer.items() if value is not None and name != "key"}
