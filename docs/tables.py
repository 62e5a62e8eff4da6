"""Writes the manual's tables of nodes and options from the code: python docs/tables.py

A table stands between the comments `<!-- table: nodes -->` or `<!-- table: options GRAPH -->` and `<!-- end -->`.
A second graph's name leaves out the options that it has too.
"""

import inspect
import re
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

from torchdata.nodes import BaseNode

from tokenloom import nodes
from tokenloom.graphs.calls import GRAPHS
from tokenloom.nodes.core.node import Stage
from tokenloom.schemas.options.common import GIB, MIB, PER_SOURCE, Options, ReadOptions
from tokenloom.schemas.options.help import meanings_of
from tokenloom.schemas.options.parsing import marked

PAGES = sorted(Path(__file__).parent.rglob("*.md"))
TABLE = re.compile(r"(<!-- table: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)
BASES = (nodes.Map, nodes.Window, nodes.EachRow, nodes.Collate)


def with_current_tables(text):
    return TABLE.sub(lambda found: found[1] + table_named(*found[2].split()) + found[3], text)


def table_named(kind, *arguments):
    head, *rows = {"nodes": node_rows, "options": option_rows}[kind](*arguments)
    lines = [" | ".join(cell.replace("|", r"\|").replace("<", "&lt;") for cell in row) for row in (head, *rows)]
    return "".join([f"| {lines[0]} |\n", "|---" * len(head) + "|\n", *(f"| {line} |\n" for line in lines[1:])])


def node_rows():
    yield "node", "takes", "gives", "state", "what it does"
    found = [getattr(nodes, name) for name in nodes.__all__]
    classes = [one for one in found if inspect.isclass(one) and issubclass(one, BaseNode) and one not in BASES]
    folders = ["read", "records", "tokens", "chat", "pack", "stream", "batch"]

    def folder(node):
        name = node.__module__.split(".")[-2]
        return folders.index(name) if name in folders else len(folders), name

    for node in sorted(classes, key=folder):
        takes = (names_of(node.takes) or "any") if issubclass(node, Stage) else "a file"
        summary = inspect.getdoc(node).partition("\n\n")[0].replace("\n", " ")
        yield f"`{node.__name__}`", takes, names_of(node.gives) or "the same", state_of(node), summary


def names_of(schemas):
    return ", ".join(one.__name__ for one in (schemas if isinstance(schemas, tuple) else [schemas]) if one)


def state_of(node):
    if node.get_state is nodes.Window.get_state:
        return "window"
    return "none" if node.get_state is Stage.get_state else "own"


def option_rows(name, besides=None):
    """For "all" and "reading", those of every graph. For a graph, its own and those whose default it changes."""
    options = {"all": Options, "reading": ReadOptions}.get(name) or GRAPHS[name].options
    listed = GRAPHS[besides].options if besides else {"reading": None, "all": ReadOptions}.get(name, Options)
    elsewhere = {field.name: field.default for field in fields(listed)} if listed else {}
    defaults, per_source = {field.name: field.default for field in fields(options)}, marked(options, PER_SOURCE)
    types = get_type_hints(options)
    yield "option", "default, and other choices", "meaning"
    for option, meaning in meanings_of(options).items():
        if option not in elsewhere or elsewhere[option] != defaults[option]:
            others = ", ".join(shown(one) for one in choices_in(types[option]) if one != defaults[option])
            values = "; ".join(filter(None, [shown(defaults[option]), others]))
            yield f"`{option}`{'*' * (option in per_source)}", values, meaning


def choices_in(kind):
    return (
        get_args(kind) if get_origin(kind) is Literal else [one for part in get_args(kind) for one in choices_in(part)]
    )


def shown(default):
    if default is MISSING:
        return "required"
    if type(default) is int and default and not default % MIB:
        return f"{default // MIB} MiB" if default % GIB else f"{default // GIB} GiB"
    return f'`"{default}"`' if isinstance(default, str) else f"`{default!r}`"


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_current_tables(page.read_text("utf-8")), "utf-8")
