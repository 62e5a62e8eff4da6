"""What a loader is made from: its options, and its steps as their schemas place them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from tokenloom.nodes.core.step import GraphStep
from tokenloom.nodes.steps.media.processor import Processor
from tokenloom.nodes.steps.pack.rows import FromBlocks, InBlocks
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError, SchemaError
from tokenloom.schemas.items import Chunk, RawRecords, Records
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.rows import Row, Rows, Step


class Stages(NamedTuple):
    """A graph's steps, in the order in which they run."""

    source: list[GraphStep]
    """From one source's records to its rows."""
    lane: list[GraphStep]
    """On a lane's rows, once the sources are mixed."""
    batch: list[GraphStep]
    """From one rank's rows of a step to the batch."""


def placed(own: Sequence[GraphStep], added: Sequence[GraphStep]) -> Stages:
    """Each added step goes to the last place where what it takes is given, and so after those added before it."""
    chain, waiting = list(own), [step for step in added if not _is_the_batcher(step)]
    while waiting:
        places = ((step, place) for step in waiting for place in _places_for(step, chain)[-1:])
        step, place = next(places, (waiting[0], None))
        if place is None:
            raise _fits_nowhere(step, chain)
        chain.insert(place, step)
        waiting.remove(step)
    flow = _flow(chain)
    for place, step in enumerate(chain):
        if not _accepts(step, flow[place]):
            before = chain[place - 1].name
            raise SchemaError(
                f"{step.name} takes {_takes(step)}, but {before} gives {flow[place].__name__}: {_shown(chain)}. A step "
                "that is added to a graph must give what it takes. To replace a step, list all in graphs.build."
            )
    if flow[-1] is not Batch:
        raise SchemaError(f"The steps must end with a Collate, such as LabelPacked, to give Batch: {_shown(chain)}.")
    batcher = next(place for place, step in enumerate(chain) if Step in step.takes)
    mix = next((place for place, step in enumerate(chain[:batcher]) if step.node.after_mix), batcher)
    return Stages(_with_adapters(chain[:mix]), _with_adapters(chain[mix:batcher]), chain[batcher:])


def _with_adapters(steps: Sequence[GraphStep]) -> list[GraphStep]:
    """A step on Rows goes where Row is given, and leaves that given."""
    chain = []
    for step in steps:
        on_blocks = step.takes == (Rows,)
        chain += [InBlocks.step(), step] if on_blocks else [step]
        chain += [FromBlocks.step()] if on_blocks and step.gives in (Rows, None) else []
    return chain


def _check_steps(steps: Sequence[object]) -> None:
    for step in steps:
        if not isinstance(step, GraphStep):
            name = step.__name__ if isinstance(step, type) else "Node"
            raise OptionError(f"steps holds {step!r:.80}. Write each as {name}.step(...), in Python.")
        if not step.takes and step.gives is not Chunk:
            raise SchemaError(f"{step.name} must say what it `takes`, such as Documents, for the builder to place it.")


def _is_the_batcher(step: GraphStep) -> bool:
    """The builder adds it in any case, since it alone knows the ranks."""
    if step.node.stands_for_batcher and step.keywords:
        raise OptionError(f"In a graph, batch_size is the loader's option. Write {step.name}.step(), or leave it out.")
    return step.node.stands_for_batcher


def _flow(chain: Sequence[GraphStep]) -> list[type]:
    """What is given before each step, and after the last."""
    first: type = Records
    return list(accumulate(chain, _given, initial=first))


def _given(schema: type, step: GraphStep) -> type:
    given = step.gives or _taken(step, schema)
    return Row if given is Rows and step.takes == (Rows,) else given


def _taken(step: GraphStep, schema: type) -> type:
    if schema is Row and step.takes == (Rows,):
        return Rows
    return Step if schema is Row and Step in step.takes else schema


def _accepts(step: GraphStep, schema: type) -> bool:
    return issubclass(_taken(step, schema), step.takes)


def _places_for(step: GraphStep, chain: Sequence[GraphStep]) -> list[int]:
    return [place for place, schema in enumerate(_flow(chain)) if _accepts(step, schema)]


def _fits_nowhere(step: GraphStep, chain: Sequence[GraphStep]) -> SchemaError:
    if {*step.takes, step.gives} & {Chunk, RawRecords}:
        remedy = "The builder reads, decompresses, shuffles and parses each format itself, so leave it out."
        return SchemaError(f"{step.name} comes before the records, where no step can go: {_shown(chain)}. {remedy}")
    remedy = "Add a step that gives that, or change what it takes."
    return SchemaError(f"{step.name} takes {_takes(step)}, which fits nowhere in: {_shown(chain)}. {remedy}")


def _takes(step: GraphStep) -> str:
    return " or ".join(schema.__name__ for schema in step.takes)


def _shown(chain: Sequence[GraphStep]) -> str:
    flow, parts = _flow(chain), ["the parser (Records)"]
    for step, before, after in zip(chain, flow, flow[1:], strict=False):
        parts += ["the batcher (Step)"] * (_taken(step, before) is Step and before is not Step)
        parts += [f"{step.name} ({after.__name__})"]
    return " > ".join(parts)


@dataclass(frozen=True)
class Blueprint:
    """It holds nothing that a state brings, so a loader can be made again for one."""

    recipe: Mapping[str, Any]
    """The call that it stands for."""
    options: Options
    encoder: Encoder | None
    own_steps: Callable[[Any], list[GraphStep]] = lambda options: []
    """A prebuilt graph's, from its options or a source's."""

    def stages(self, options: Options) -> Stages:
        return placed(self.own_steps(options), self.options.steps)

    @property
    def depends_on_batch_size(self) -> bool:
        """Whether its rows do, as those of doc-aware packing."""
        stages = self.stages(self.options)
        return any("global_batch" in step.parameters for step in (*stages.source, *stages.lane))


def reads_chats(steps: list[GraphStep]) -> bool:
    _check_steps(steps)
    return any(step.node.prints_special_tokens for step in steps)


def encoder_for(options: Options, steps: list[GraphStep]) -> Encoder | None:
    """One for chats parses the template's special tokens, whatever holds for the data's."""
    if (given := getattr(options, "processor", None)) is not None:
        return _encoder_of_processor(given, options)
    if reads_chats(steps):
        given = options.tokenizer
        as_text = isinstance(given, Encoder) and given.special_tokens == "text"
        options = replace(options, tokenizer=given.tokenizer if as_text else given, special_tokens="parse")
    return None if options.tokenizer is None else Encoder.of(options)


def _encoder_of_processor(given: Any, options: Options) -> Encoder:
    template, tokenizer = getattr(options, "chat_template", None), options.tokenizer
    if template is False:
        raise OptionError("A processor's items need its chat template. Leave out chat_template=False.")
    if isinstance(tokenizer, Encoder) and tokenizer.processor:
        if tokenizer.processor.made_from == (given, template):
            return Encoder.of(replace(options, special_tokens="parse"))
    elif tokenizer not in (None, given, getattr(given, "tokenizer", None)):
        raise OptionError("A processor brings its own tokenizer. Leave out tokenizer, or set processor.tokenizer.")
    processor = Processor(given, template)
    encoder = Encoder(processor.tokenizer, "parse", options.engine)
    encoder.processor = processor
    return encoder
