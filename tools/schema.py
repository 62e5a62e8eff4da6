"""`tokenloom schema`: the JSON Schema of recipes, and of each graph's records."""

from typing import Annotated, Any

import typer
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.parsing import adapter
from tokenloom.tools.common.flags import recipe_of
from tokenloom.tools.common.terminal import AsJson, say_json

_DIALECT = {"$schema": GenerateJsonSchema.schema_dialect}


def schema(name: str | None = None, *, records: bool = False) -> dict[str, Any]:
    """The schema of any recipe, or of those of the graph or preset `name`; with `records`, of that one's records."""
    from tokenloom.graphs.calls import GRAPHS
    from tokenloom.graphs.presets import PRESETS
    from tokenloom.graphs.recipe import graph_of

    if not records:
        return _recipes([recipe_of(one) for one in ([*GRAPHS, *PRESETS] if name is None else [name])])
    if name is None:
        raise OptionError(f"Name the graph whose records you mean: {', '.join(sorted(GRAPHS))}.")
    return _DIALECT | adapter(graph_of(recipe_of(name)).records).json_schema()


def command(
    name: Annotated[str | None, typer.Argument(help="A graph or preset. Without it, the schema of any recipe.")] = None,
    records: Annotated[bool, typer.Option("--records", help="Describe its records, not its recipes.")] = False,
    as_json: AsJson = True,
) -> None:
    """Print the JSON Schema of recipes, or of a graph's records."""
    say_json(schema(name, records=records))


def _recipes(recipes: list[dict[str, Any]]) -> dict[str, Any]:
    """One branch for each graph or preset. They share the graph's options, and differ in which are required."""
    from tokenloom.graphs.presets import preset_named
    from tokenloom.graphs.recipe import graph_of

    classes = dict.fromkeys(graph_of(recipe).options for recipe in recipes)
    references, shared = TypeAdapter.json_schemas([(one.__name__, "validation", adapter(one)) for one in classes])
    required = {}
    for one in classes:
        options = shared["$defs"][one.__name__]
        options["properties"] |= {"graph": {"type": "string"}, "preset": {"type": "string"}}
        required[one] = options.pop("required")
    branches = []
    for recipe in recipes:
        own = graph_of(recipe).options
        key, other, given = "graph", "preset", {}
        if "preset" in recipe:
            key, other, given = "preset", "graph", dict(preset_named(recipe["preset"]).options)
        branch = {"properties": {key: {"const": recipe[key]}, other: False}}
        needed = [key, *(name for name in required[own] if name not in given)]
        branches.append({**references[own.__name__, "validation"], **branch, "required": needed})
    return {**_DIALECT, "title": "A tokenloom recipe", "oneOf": branches, **shared}
