"""`tokenloom bench`: how fast a recipe runs on this machine."""

import time
from collections import deque
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from tokenloom.tools.common.flags import Target, Words, recipe_from_words, recipe_of
from tokenloom.tools.common.terminal import AsJson, say, say_json, say_table

_STEPS_BETWEEN_LOOKS = 16


def bench(
    target: Target, data: Any = None, *, seconds: float = 10.0, stages: bool = False, **options: Any
) -> dict[str, Any]:
    """Runs a recipe's loader with nothing consuming it, for about one pass or `seconds`, then resumes it.

    It stops after one pass, since the tokenizer's cache would flatter a second. Tokens don't include padding. With
    `stages` it runs once more, inline, to find each node's share of the time.
    """
    from tokenloom.graphs import Loader
    from tokenloom.graphs.recipe import loader_of
    from tokenloom.tools.benchmarks.measure import INLINE, per_cpu_second, per_second, timed_pass, without_padding
    from tokenloom.tools.benchmarks.ours import started
    from tokenloom.tools.benchmarks.stages import seconds_by_node

    recipe = recipe_of(target, data, **options)
    stats: dict[str, Any] = {}
    state: dict[str, str] = {}

    def one_pass(loader: Loader) -> Iterator[Any]:
        loader.convert, deadline = None, time.perf_counter() + seconds
        with loader:
            for step, batch in enumerate(loader, 1):
                yield batch
                if step.bit_count() == 1:  # So the last one taken is from the second half, at next to no cost.
                    state.update(loader.state_dict())
                look = step < _STEPS_BETWEEN_LOOKS or step % _STEPS_BETWEEN_LOOKS == 0
                if time.perf_counter() > deadline or (look and _seen_all(loader.stats())):
                    break
            # A rank's lanes also make rows that other ranks keep.
            stats.update(loader.stats(), own_share=loader.layout.stride / loader.layout.world_size)

    figures = timed_pass(lambda: one_pass(started(loader_of(recipe))))
    figures["tokens"] = without_padding(figures, stats, stats["own_share"])
    del figures["halfway_mib"], figures["own_cpu_seconds"]
    with loader_of(recipe) as resumed:
        begun = time.perf_counter()
        resumed.load_state_dict(state)
        next(iter(resumed))
        resume_seconds = time.perf_counter() - begun
    result = figures | {
        "tokens_per_second": per_second(figures),
        "tokens_per_cpu_second": per_cpu_second(figures),
        "resume_seconds": resume_seconds,
        "steps": stats["step"],
        "engine": stats.get("engine"),
        "engine_reason": stats.get("engine_reason"),
    }
    if stages:
        loader = loader_of(recipe | INLINE)
        with seconds_by_node() as spent:
            deque(one_pass(loader), maxlen=0)
        result["stages"] = {
            name: spent[name] / sum(spent.values()) for name in sorted(spent, key=lambda name: -spent[name])
        }
    return result


def _seen_all(stats: dict[str, Any]) -> bool:
    return all(source["epochs"] >= 1 for source in stats["sources"].values())


def command(
    words: Words,
    seconds: Annotated[float, typer.Option(min=0, help="Stop after this long, if one pass takes longer.")] = 10.0,
    stages: Annotated[bool, typer.Option("--stages", help="Also print each node's share of the time.")] = False,
    as_json: AsJson = False,
) -> None:
    """Measure a recipe: tokens per second, time to the first batch, resume time and peak memory."""
    result = bench(recipe_from_words(words), seconds=seconds, stages=stages)
    if as_json:
        say_json(result)
        return
    say(f"{result['tokens']:,} tokens in {result['steps']:,} batches and {result['wall_seconds']:.2f} s")
    lines = [
        ("tokens per second", round(result["tokens_per_second"])),
        ("tokens per CPU-second", round(result["tokens_per_cpu_second"])),
        ("building the loader, with its imports", f"{result['startup_seconds']:.2f} s"),
        ("first batch", f"{result['first_batch_seconds']:.2f} s"),
        ("first batch after a resume", f"{result['resume_seconds']:.2f} s"),
        ("peak memory, with the worker's", f"{result['peak_mib']:,.0f} MiB"),
    ]
    say_table(("figure", "measured"), lines)
    if result["engine"]:
        say(f"Engine: {result['engine']} ({result['engine_reason']}).")
    if stages:
        say_table(("node", "share of the time"), [(name, f"{share:.1%}") for name, share in result["stages"].items()])
