"""Rewriting a saved state where today's call must be spelled in another way for the same stream."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

from tokenloom.graphs.builder.assembly import Assembly, assemble
from tokenloom.graphs.builder.blueprint import Blueprint
from tokenloom.graphs.builder.sources import entry_of
from tokenloom.graphs.state.fingerprint import defaults_of, described
from tokenloom.nodes.core.step import GraphStep
from tokenloom.nodes.steps.chat.template import digest_of_sources
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import IdleOptionError, OptionError
from tokenloom.schemas.options.common import PER_SOURCE, Options
from tokenloom.schemas.options.parsing import marked, parse_options, values_of
from tokenloom.schemas.rows import Row
from tokenloom.schemas.state import Header

_OF_EVERY_GRAPH = {field.name for field in fields(Options)}
_PREBUILT = {"Pretrain", "Sft", "Dpo", "Mlm", "Multimodal", "Focused", "Context", "LongInstruct", "Sliced"}


def was_joined_by_hand(header: Header, blueprint: Blueprint) -> bool:
    """Up to format 2, graphs.build took functions in place of steps, of which a state knows nothing.

    That is so if the state knows all of this graph's steps but some that such a function could have added.
    """
    if header.version > 2 or blueprint.recipe["graph"] != "build":
        return False
    stages, saved = blueprint.stages(blueprint.options), header.fingerprint.options.get("steps", [])
    known = [step for stage in stages for step in stage if described(step) in saved]
    if list(map(described, known)) != saved:
        return False
    in_every_lane = all(source.shares == header.lanes for source in header.fingerprint.sources.values())
    were_open = not _makes(Row, known), in_every_lane, not _makes(Batch, known)
    added = [is_open for stage, is_open in zip(stages, were_open, strict=True) for step in stage if step not in known]
    return bool(added) and all(added)


def _makes(schema: type, steps: list[GraphStep]) -> bool:
    return any(step.gives is schema and schema not in step.takes for step in steps)


def with_guessed_keys(header: Header, blueprint: Blueprint) -> set[type]:
    """The nodes that get a key from the builder, where their function may have passed another. No checksum tells."""
    saved = header.fingerprint.options.get("steps", [])
    keyed = [step for step in blueprint.options.steps if "key" in step.parameters.keys() - step.keywords.keys()]
    added = [step.node for step in keyed if described(step) not in saved]
    return {node for node in added if "key_purpose" not in vars(node) or node.__module__.startswith("tokenloom.")}


def take_steps_from(assembly: Assembly, header: Header) -> None:
    """What the steps and the functions declare is compared only where both have a value."""

    def comparable(saved: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
        both = {name for name in saved if None not in (saved[name], now.get(name))} - {"steps"}
        own = {name: value for name, value in now.items() if name not in _OF_EVERY_GRAPH - {"steps"}}
        return own | {name: saved[name] for name in saved.keys() & (both | _OF_EVERY_GRAPH - {"steps"})}

    saved, now = header.fingerprint, assembly.fingerprint
    saved.options, saved.tokenizer = comparable(saved.options, now.options), saved.tokenizer or now.tokenizer
    if saved.graph not in _PREBUILT:
        saved.graph = now.graph  # It was named after the user's own class of options.
    for name in saved.sources.keys() & now.sources.keys():
        saved.sources[name].options = comparable(saved.sources[name].options, now.sources[name].options)


def forget_idle_options(assembly: Assembly, blueprint: Blueprint, header: Header) -> None:
    """An earlier release may have taken an option that had no effect, and that the user has now had to leave out."""
    saved, now, defaults = header.fingerprint, assembly.fingerprint, defaults_of(blueprint.options)
    sources = sorted(saved.sources.keys() & now.sources.keys())
    for option, default in defaults.items():
        changes = {}
        for name in sources:
            before = (defaults | saved.options | saved.sources[name].options)[option]
            if before != (after := (now.options | now.sources[name].options)[option]):
                changes[name] = before, after
        if changes and all(
            _only_chooses_files(assembly, name, option) or _was_idle(blueprint, name, option, *change, default)
            for name, change in changes.items()
        ):
            saved.options[option] = now.options[option]
            for name in sources:
                before, after = saved.sources[name].options, now.sources[name].options
                before.pop(option, None)
                before.update({option: after[option]} if option in after else {})


def accept_an_added_stop(assembly: Assembly, header: Header) -> None:
    """A template in which no token ends an answer is now refused, until the user has put one there."""
    saved, given = header.fingerprint.options, getattr(assembly.chains.options, "chat_template", None)
    if isinstance(given, str):
        before = given.replace("{{ eos_token }}", "")
        if saved.get("chat_template") == digest_of_sources(before, before):
            saved["chat_template"] = assembly.fingerprint.options["chat_template"]


def _only_chooses_files(assembly: Assembly, name: str, option: str) -> bool:
    """A run that began with whole folders lists the same files for any split, but for that of a saved DatasetDict."""
    source = assembly.chains.sources[name]
    if option == "dataset_split" and not any(group.split for group in source.file_groups):
        return True  # It chooses among records, as it did not before.
    lists_the_same = source.left_out or all(file.saved_as is None for file in source.files)
    return option in ("dataset_split", "dataset_config") and source.whole_folders and lists_the_same


def _was_idle(blueprint: Blueprint, source: str, option: str, before: Any, after: Any, default: Any) -> bool:
    """Whether today's loader refuses as idle all that has been left out: the option, or some keys of it."""
    if isinstance(before, dict) and isinstance(rest := after or {}, dict):
        if any(name not in before or before[name] != value for name, value in rest.items()):
            return False
        return all(_is_idle(blueprint, source, option, {name: before[name]}) for name in before.keys() - rest.keys())
    return after == default and _is_idle(blueprint, source, option, before)


def _is_idle(blueprint: Blueprint, source: str, option: str, value: Any) -> bool:
    options, change = blueprint.options, {option: value}
    if isinstance(options.data, Mapping) and option in marked(type(options), PER_SOURCE):
        mix = {str(name): entry for name, entry in options.data.items()}
        change = {"data": mix | {source: entry_of(mix[source]) | change}}
    try:
        assemble(replace(blueprint, options=parse_options(type(options), values_of(options) | change)))
    except OptionError as error:
        return isinstance(error, IdleOptionError)
    return False
