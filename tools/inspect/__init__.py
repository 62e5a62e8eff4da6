"""`tokenloom inspect`: the graph as a tree, and its batches as marked text."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from tokenloom.schemas.errors import OptionError
from tokenloom.tools.common.flags import Accumulate, Target, Words, recipe_from_words, recipe_of
from tokenloom.tools.common.loaders import loader_to_view, without_loss_notices
from tokenloom.tools.common.terminal import AsJson, plain, progress, say, say_json
from tokenloom.tools.inspect.optimizer_step import batches_of
from tokenloom.tools.inspect.page import page_of
from tokenloom.tools.inspect.replay import doubt_about_layout, own_start, replay
from tokenloom.tools.inspect.spans import RowView, Span, Speller
from tokenloom.tools.inspect.view import BatchView, Charts, View
from tokenloom.tools.state.files import Saved, opened

if TYPE_CHECKING:
    from tokenloom.graphs import Loader

_SPAN_TOKENS = 128
_CHART_ROWS = 1000
_STYLES = {"text": "", "loss": "green", "padding": "dim", "omitted": "dim", "document": "bold cyan"}


def inspect(
    target: Target,
    data: Any = None,
    *,
    state: Saved | None = None,
    step: int | None = None,
    optimizer_step: int | None = None,
    accumulate: Any = None,
    added_files: bool | None = None,
    batches: int = 1,
    span_tokens: int = _SPAN_TOKENS,
    html: str | os.PathLike[str] | None = None,
    sample: int = _CHART_ROWS,
    **options: Any,
) -> View:
    """The batches from `step` on, or those of `optimizer_step`, for `rank` or else for every rank.

    `added_files` says whether files that the state lacks had joined the run by then.
    `html` names a page to write, with charts.
    """
    recipe, state = recipe_of(target, data, **options), opened(state) if state else own_start(target)
    if optimizer_step is not None and step is not None:
        raise OptionError("Pass either step, which counts batches, or optimizer_step.")
    if "batch_size" not in recipe and (step or state or optimizer_step):
        raise OptionError("Which rows a step holds depends on the run's batch size. Pass it, and its world size.")
    first = loader_to_view(recipe, prefetch=0, workers=0)
    view = View(recipe.get("graph") or recipe["preset"], repr(first).split("\n"), [], [])
    recipe["tokenizer"] = first.encoder
    if optimizer_step is not None:
        with without_loss_notices(), _loader_of(recipe, state, added_files) as loader:
            step, batches = batches_of(loader, state, optimizer_step, accumulate)
    ranks = [first.layout.rank] if "rank" in recipe else range(first.layout.world_size)
    with without_loss_notices(), progress("steps") as advance:
        for rank in ranks:
            with _loader_of(recipe | {"rank": rank}, state, added_files) as loader:
                speller = Speller(loader, span_tokens, with_pictures=html is not None)
                view.batches += [BatchView.of(b, rank, speller) for b in replay(loader, state, step, batches, advance)]
    view.batches.sort(key=lambda batch: batch.step)
    if state and (doubt := doubt_about_layout(first, state)):
        view.warnings.append(doubt)
    if html is not None:
        from tokenloom.nodes.io.storage.writing import write_text

        with without_loss_notices(), progress("rows", sample) as advance, first:
            view.charts = Charts.of(first, sample, advance)
        write_text(html, page_of(view))
    return view


def _loader_of(recipe: Mapping[str, Any], state: Mapping[str, str] | None, added_files: bool | None) -> "Loader":
    """It stands at the state."""
    loader = loader_to_view(recipe, prefetch=0, workers=0)
    if state and added_files:
        loader.load_state_dict(state)
    elif state:
        listed = sum(len(source.files) for source in loader.sources.values())
        loader.load_own_files(state)
        if added_files is None and (more := listed - sum(len(source.files) for source in loader.sources.values())):
            raise OptionError(
                f"{more:,} file(s) were added after this state was saved. If the run was resumed from it with those, "
                "pass --added-files. If it went on without them, pass --no-added-files."
            )
    return loader


def command(
    words: Words,
    state: Annotated[list[Path] | None, typer.Option(help="A saved state. Repeat it for each rank's file.")] = None,
    step: Annotated[int | None, typer.Option(min=0, help="The step, from 0. By default, the state's next.")] = None,
    optimizer_step: Annotated[int | None, typer.Option(help="Show the batches of this optimizer step, from 1.")] = None,
    accumulate: Accumulate = None,
    added_files: Annotated[bool | None, typer.Option(help="Whether files that the state lacks had joined.")] = None,
    batches: Annotated[int, typer.Option(min=0, help="How many steps to show.")] = 1,
    span_tokens: Annotated[int, typer.Option(min=0, help="Shorten longer runs of text. 0 shows all.")] = _SPAN_TOKENS,
    html: Annotated[Path | None, typer.Option(help="Write a page, with charts, to this file.")] = None,
    sample: Annotated[int, typer.Option(min=1, help="The rows that the charts describe.")] = _CHART_ROWS,
    as_json: AsJson = False,
) -> None:
    """Show the graph, and batches as text with their records' lines."""
    which: dict[str, Any] = {
        "step": step,
        "optimizer_step": optimizer_step,
        "accumulate": accumulate,
        "added_files": added_files,
        "batches": batches,
    }
    view = inspect(recipe_from_words(words), state=state, span_tokens=span_tokens, html=html, sample=sample, **which)
    if as_json:
        say_json(view)
        return
    if html is None:
        _say_view(view)
    else:
        say(f"Wrote {html}.")
    for warning in view.warnings:
        say(f"Warning: {warning}", "yellow")


def _say_view(view: View) -> None:
    say(f"{view.name}, from its last node to its first", "bold")
    for line in view.tree:
        say(f"  {line}")
    if view.batches:
        say()
        say(plain("Marks: ") + Text("  ").join(map(_styled, view.legend)))
    for batch in view.batches:
        say()
        say(batch.title, "bold")
        say("  " + ", ".join(f"{name}: {shape}" for name, shape in batch.fields.items()), "dim")
        for number, row in enumerate(batch.rows):
            _say_row(number, row)


def _say_row(number: int, row: RowView) -> None:
    say()
    say(f"Row {number} ({row.title})", "bold")
    for place in row.places:
        say(f"  {place}", "cyan")
    for part in row.parts:
        say(plain(f"  {part.name}: " if part.name else "  ") + Text().join(map(_styled, part.spans)))


def _styled(span: Span) -> Text:
    return plain(span, _STYLES.get(span.kind, "magenta"))
