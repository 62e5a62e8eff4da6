"""`tokenloom plan`: what a run will read and cost."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenloom.tools.common.flags import Accumulate, Target, Words, recipe_from_words, recipe_of
from tokenloom.tools.common.loaders import loader_to_view
from tokenloom.tools.common.terminal import AsJson, say, say_json, say_table
from tokenloom.tools.plan.page import SOURCE_COLUMNS, run_figures, source_figures
from tokenloom.tools.state.files import Saved, opened


def plan(
    target: Target, data: Any = None, *, state: Saved | None = None, accumulate: Any = 1, **options: Any
) -> dict[str, Any]:
    """`loader.plan()` of a recipe, for rank 0 unless `rank` says another. With a `state`, as that run would go on."""
    with loader_to_view(recipe_of(target, data, **options), prefetch=0) as loader:
        if not state:
            return loader.plan(accumulate)
        loader.load_state_dict(opened(state))
        made, has_end = loader.position.step, loader.options.max_tokens and not loader.finite
        return loader.plan(accumulate) | {"steps_made": made, "steps_left": len(loader) - made if has_end else None}


def command(
    words: Words,
    state: Annotated[list[Path] | None, typer.Option(help="A saved state, to see which files would join.")] = None,
    accumulate: Accumulate = None,
    html: Annotated[Path | None, typer.Option(help="Also draw the mix and the epochs, in this file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a run from a sample: each source's tokens and epochs, the steps, and what a rank holds and repeats."""
    result = plan(recipe_from_words(words), state=state, accumulate=1 if accumulate is None else accumulate)
    if html:
        from tokenloom.nodes.io.storage.writing import write_text
        from tokenloom.tools.plan.page import page_of

        write_text(html, page_of(result))
    if as_json:
        return say_json(result)
    say_table(SOURCE_COLUMNS, source_figures(result), indent="")
    say()
    say_table(("the run", ""), run_figures(result), indent="")
    for warning in result["warnings"]:
        say(f"Warning: {warning}", "yellow")
    return say(f"Wrote {html}.") if html else None
