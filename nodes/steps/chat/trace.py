"""Rendering marks while noting all that the template asks about them.

Words that give the same answers take the same way through the template, so their rendering is that of the marks with
the words filled in. Whatever could look at a mark unnoticed makes the template `Untraceable`.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import repeat
from types import GeneratorType
from typing import Any, NamedTuple

from jinja2 import Environment, Undefined, nodes
from jinja2.runtime import Macro
from jinja2.sandbox import safe_range
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from tokenloom.nodes.steps.chat.skeleton import MARK, SPARE_MARK, mark_of

Columns = Sequence[Sequence[str]]
"""For each mark, what it stands for in each of some chats."""
TRACE = "tokenloom_trace"

_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "gt")},
    "lteq": operator.le,
    "gteq": operator.ge,
}
_TESTS_OF_TYPE = {"defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "true", "false"}
_FILTERS_OF_STRUCTURE = {"length", "count", "first", "last", "list", "reverse", "items"}
# These only pass values on or test their truth, and words are as true as marks.
_BLIND = (
    *(nodes.Template, nodes.If, nodes.Break, nodes.Continue, nodes.With, nodes.Macro, nodes.CallBlock),
    *(nodes.Assign, nodes.AssignBlock, nodes.Name, nodes.NSRef, nodes.Getattr, nodes.Slice, nodes.Keyword),
    *(nodes.Const, nodes.TemplateData, nodes.List, nodes.Dict, nodes.Operand, nodes.ExtensionAttribute),
    *(nodes.And, nodes.Or, nodes.CondExpr, nodes.UnaryExpr),
)


class Untraceable(Exception):
    pass


class Question(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    answer: Any

    def holds_for(self, columns: Columns) -> Iterator[bool]:
        answers = map(self.function, *(filled(each, columns) for each in self.arguments))
        return map(operator.eq, answers, filled(self.answer, columns))


def filled(value: Any, columns: Columns) -> Iterable[Any]:
    """The value for each chat, with its words in place of the marks."""
    if _is_fixed(value):
        return repeat(value)
    if type(value) is str:
        pieces = enumerate(MARK.split(value))
        parts = [columns[int(piece, 16)] if n % 2 else repeat(piece) for n, piece in pieces if piece]
        return parts[0] if len(parts) == 1 else map("".join, zip(*parts, strict=False))
    inner = value.items() if type(value) is dict else value
    return map(type(value), zip(*(filled(each, columns) for each in inner), strict=False))


def _is_data(value: Any, allows_marks: bool = True) -> bool:
    if type(value) is str:
        return allows_marks or not MARK.search(value)
    if type(value) in (list, tuple, dict):
        return all(_is_data(each, allows_marks) for each in (value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, range, Undefined)


_is_fixed = partial(_is_data, allows_marks=False)


class Trace:
    """What a `traced` template calls. Mark n stands for words that are not blank, and n + `size` for those trimmed."""

    def __init__(self, environment: Environment, size: int) -> None:
        self._environment, self._size = environment, size
        self.questions: dict[str, Question] = {}

    def fixed(self, value: Any) -> Any:
        return _given(_is_fixed(value), value)

    def printed(self, value: Any) -> Any:
        return value if type(value) is str else self.fixed(value)

    def added(self, value: Any) -> Any:
        return value if type(value) is list else self.printed(value)

    def opened(self, value: Any) -> Any:
        return self.fixed(value) if isinstance(value, str) else value

    def called(self, function: Any) -> Any:
        owner, name = getattr(function, "__self__", None), getattr(function, "__name__", None)
        if type(owner) is str and name and "format" not in name:
            return partial(self._ask, name, getattr(str, name), owner)
        if type(owner) is dict and name == "get":
            return lambda key, *default: function(self.fixed(key), *default)
        if isinstance(function, type) and issubclass(function, Namespace):
            return lambda **values: function(**values)
        is_view = type(owner) is dict and name in ("keys", "values", "items")
        return _given(is_view or isinstance(function, Macro) or function is safe_range, function)

    def refused(self) -> None:
        raise Untraceable

    def compare(self, name: str, left: Any, right: Any) -> Any:
        if name not in ("in", "notin"):
            return self._ask(name, _COMPARISONS[name], left, right)
        found = self._ask("in", operator.contains, list(right) if type(right) is dict else right, left)
        return found == (name == "in")

    def compare_length(self, name: str, value: Any, other: Any) -> Any:
        """One question, since words seldom have a mark's length."""
        if type(value) is not str:
            return self.compare(name, len(value), other)
        return self._ask(f"length {name}", lambda text, to: _COMPARISONS[name](len(text), to), value, other)

    def test(self, name: str, /, *arguments: Any) -> Any:
        return self._ask(f"is {name}", lambda value, *rest: self._environment.call_test(name, value, rest), *arguments)

    def filter(self, name: str, value: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if name == "trim" and type(value) is str and not keywords:
            return self._ask("strip", str.strip, value, *arguments)
        call = partial(self._environment.call_filter, name, kwargs=self.fixed(keywords), context=self._context)
        if name == "default" or (name in _FILTERS_OF_STRUCTURE and not isinstance(value, str)):
            return call(value, arguments)
        _given(name != "random", name)
        return self._ask(f"|{name} {keywords}", lambda first, *rest: call(first, rest), value, *arguments)

    @property
    def _context(self) -> Any:
        return _empty_context(self._environment)

    def _ask(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if name == "strip" and len(arguments) == 1 and (mark := MARK.fullmatch(arguments[0])):
            return mark_of(int(mark[1], 16) % self._size + self._size)
        arguments = tuple(list(each) if isinstance(each, GeneratorType) else each for each in arguments)
        answer = function(*_given(_is_data(arguments), arguments))
        if isinstance(answer, GeneratorType):
            return (each for each in self._ask(name, lambda *given: list(function(*given)), *arguments))
        if not _is_fixed(arguments):
            self.questions[f"{name} {arguments}"] = Question(function, arguments, answer)
        return _given(_is_data(answer), answer)


def _given(condition: bool, value: Any) -> Any:
    if not condition:
        raise Untraceable
    return value


@lru_cache(maxsize=8)
def _empty_context(environment: Environment) -> Any:
    return environment.from_string("").new_context()


@lru_cache(maxsize=8)
def traced(environment: Environment, source: str) -> Any:
    """The template, with each look at a value going through the `Trace` in its variable TRACE."""
    tree = _Watching().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def _through(method: str, *arguments: nodes.Expr, keywords: Sequence[Any] = ()) -> nodes.Call:
    return nodes.Call(nodes.Getattr(nodes.Name(TRACE, "load"), method, "load"), [*arguments], [*keywords], None, None)


class _Watching(NodeTransformer):
    def visit(self, node: nodes.Node, *_: Any, **__: Any) -> Any:
        match node:
            case nodes.Compare(
                expr=nodes.Filter(name="length", node=nodes.Expr() as value), ops=[nodes.Operand(op=op, expr=other)]
            ) if op in _COMPARISONS:
                return _through("compare_length", nodes.Const(op), self.visit(value), self.visit(other))
        return self._watched(self.generic_visit(node))

    def _watched(self, node: nodes.Node) -> nodes.Node:
        match node:
            case _ if getattr(node, "dyn_args", None) or getattr(node, "dyn_kwargs", None):
                return _through("refused")
            case _ if isinstance(node, _BLIND):
                pass
            case nodes.Tuple() if node.ctx == "load" or len(node.items) < len(SPARE_MARK):  # Too few to unpack one.
                pass
            case nodes.Output() | nodes.Concat():
                node.nodes = [_through("printed", each) for each in node.nodes]
            case nodes.BinExpr():
                method = "added" if isinstance(node, nodes.Add) else "fixed"
                node.left, node.right = _through(method, node.left), _through(method, node.right)
            case nodes.For():
                node.iter = _through("opened", node.iter)  # type: ignore[arg-type]
            case nodes.Pair():
                node.key = _through("fixed", node.key)
            case nodes.Getitem():
                node.node = _through("opened", node.node)
                node.arg = node.arg if isinstance(node.arg, nodes.Slice) else _through("fixed", node.arg)
            case nodes.Call(node=nodes.ExtensionAttribute()):  # {% generation %} prints its body.
                pass
            case nodes.Call():
                node.node = _through("called", node.node)
            case nodes.Compare(ops=[operand]):
                return _through("compare", nodes.Const(operand.op), node.expr, operand.expr)
            case nodes.Compare():
                node.expr = _through("fixed", node.expr)
                node.ops = [nodes.Operand(each.op, _through("fixed", each.expr)) for each in node.ops]
            case nodes.Test() if node.name in _TESTS_OF_TYPE:
                pass
            case nodes.Test() | nodes.Filter() if node.node is not None:
                method = type(node).__name__.lower()
                return _through(method, nodes.Const(node.name), node.node, *node.args, keywords=node.kwargs)
            case _:
                return nodes.ExprStmt(_through("refused")) if isinstance(node, nodes.Stmt) else _through("refused")
        return node
