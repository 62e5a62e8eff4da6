"""What a loader is made from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenloom.graphs.builder.steps import Stages, check_steps, placed
from tokenloom.nodes.core.step import GraphStep
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.options.common import Options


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


def reads_chats(steps: list[GraphStep]) -> bool:
    check_steps(steps)
    return any(step.node.prints_special_tokens for step in steps)


def encoder_for(options: Options, steps: list[GraphStep]) -> Encoder | None:
    """One for chats parses the template's special tokens, whatever holds for the data's."""
    if reads_chats(steps):
        given = options.tokenizer
        as_text = isinstance(given, Encoder) and given.special_tokens == "text"
        options = replace(options, tokenizer=given.tokenizer if as_text else given, special_tokens="parse")
    return None if options.tokenizer is None else Encoder.of(options)
