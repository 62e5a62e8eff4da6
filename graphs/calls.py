"""From a call to its loader: the prebuilt graphs, and `build` for steps of one's own."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from tokenloom.graphs.builder.assembly import assemble
from tokenloom.graphs.builder.blueprint import Blueprint, Stages, encoder_for, reads_chats
from tokenloom.graphs.builder.context import Context
from tokenloom.graphs.builder.sources import source_options
from tokenloom.graphs.run.loader import Loader
from tokenloom.nodes.core.step import GraphStep
from tokenloom.nodes.steps.media.load_items import LoadItems
from tokenloom.nodes.steps.media.place_items import PlaceItems
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.options.chat import ProcessorOptions
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.options.help import options_text, signature_of
from tokenloom.schemas.options.parsing import options_with, parse_options, unknown

P = ParamSpec("P")
OptionsT = TypeVar("OptionsT", bound=Options)
Steps = list[GraphStep]


class Graph(NamedTuple):
    call: Callable[..., Loader]
    options: type[Options]
    records: Any
    """The Pydantic schema of its records, under the default options."""


GRAPHS: dict[str, Graph] = {}


def graph(
    schema: Callable[P, OptionsT], records: Any, adjust: Callable[[OptionsT], OptionsT] = lambda options: options
) -> Callable[[Callable[[OptionsT], Steps]], Callable[P, Loader]]:
    """Turns a function from options to steps into one from those options' keywords to a loader.

    The function is called with the graph's options, and with each source's for the steps before the mix. A step gets
    the options that its constructor names.
    """
    options_class = cast(type[OptionsT], schema)

    def declare(steps_of: Callable[[OptionsT], Steps]) -> Callable[P, Loader]:
        def call(data: Any, **given: Any) -> Loader:
            options = adjust(parse_options(options_class, {"data": data, **given}))
            encoder = encoder_for(options, [*steps_of(options), *options.steps])
            recipe = {"graph": steps_of.__name__, "data": data, **given}
            return Loader(assemble(Blueprint(recipe, options, encoder, steps_of)))

        call.__name__ = call.__qualname__ = steps_of.__name__
        call.__doc__, call.__module__ = f"{steps_of.__doc__}\n\n{options_text(options_class)}", steps_of.__module__
        vars(call)["__signature__"] = signature_of(options_class, Loader)
        GRAPHS[steps_of.__name__] = Graph(call, options_class, records)
        return cast(Callable[P, Loader], call)

    return declare


def labelled(options: ProcessorOptions, collate: GraphStep) -> Steps:
    """The Collate, between the steps that a processor's items need."""
    return [collate] if options.processor is None else [LoadItems.step(), collate, PlaceItems.step()]


def graph_named(name: str) -> Graph:
    if name not in GRAPHS:
        raise OptionError(unknown("graph", name, GRAPHS))
    return GRAPHS[name]


def build(data: Any, *, steps: Sequence[GraphStep] = (), **options: Any) -> Loader:
    """A loader from a list of steps, with the lanes, ranks, batching, prefetch and resume of the prebuilt ones.

        graphs.build(data, tokenizer=..., seq_len=2048, batch_size=8,
                     steps=[nodes.Tokenize.step(), nodes.ConcatPack.step(), nodes.LabelPacked.step()])

    Args:
        data: As for any graph.
        steps: The nodes from parsed records to batches, each written `Node.step(**keywords)`.
        options: Those of every graph, and any that a step's constructor names. A source of a mix may set the latter.
    """
    if not steps:
        raise OptionError("graphs.build needs steps, such as [nodes.Tokenize.step(), ...], in Python.")
    listed, given = list(steps) if isinstance(steps, Sequence) else [steps], options.get("tokenizer")
    mode = "parse" if reads_chats(listed) else given.special_tokens if isinstance(given, Encoder) else "text"
    settings = parse_options(_options_for(listed), {"data": data, "special_tokens": mode, **options, "steps": listed})
    recipe = {"graph": "build", "data": data, "steps": steps, **options}
    blueprint = Blueprint(recipe, settings, encoder_for(settings, listed))
    _refuse_unused(settings, blueprint.stages(settings))
    return Loader(assemble(blueprint))


def _options_for(steps: Iterable[GraphStep]) -> type[Options]:
    """Those of every graph, and whatever else the constructors name."""
    taken = {*(one.name for one in fields(Context) + fields(Options)), *dir(Options)}
    names = {name for step in steps for name in step.parameters} - taken
    return options_with(tuple(sorted(names)))


def _refuse_unused(options: Options, stages: Stages) -> None:
    """An option is unused if each step that names it has a value of its own, or follows the mix of sources."""
    names = {one.name for one in fields(options)} - {one.name for one in fields(Options)}
    open_to_all, open_to_sources = _open(step for stage in stages for step in stage), _open(stages.source)
    for name in sorted(names):
        value = getattr(options, name)
        if value is not None and name not in open_to_all:
            raise OptionError(f"No step would use {name}={value!r}: each that takes it has its own. Leave one out.")
        for source, (own, _) in source_options(options).items():
            if getattr(own, name) not in (None, value) and name not in open_to_sources:
                raise OptionError(f"Source {source!r} sets {name}, but no step before the mix would use it.")


def _open(steps: Iterable[GraphStep]) -> Collection[str]:
    return {name for step in steps for name in step.parameters if name not in step.keywords}
