"""`tokenloom state`: reading, merging and checking saved states."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenloom.schemas.errors import StateError
from tokenloom.schemas.position import LanePosition
from tokenloom.tools.common.flags import TAKES_FLAGS, Target, Words, recipe_from_words, recipe_of
from tokenloom.tools.common.terminal import BAD_DATA, AsJson, say, say_json, say_table
from tokenloom.tools.state.files import Saved, opened, read_state

Paths = Annotated[list[Path], typer.Argument(help="JSON, torch.save files or a distributed checkpoint's folder.")]

command = typer.Typer(help="Read, merge and check saved states.", no_args_is_help=True, rich_markup_mode=None)


def show(state: Saved) -> dict[str, Any]:
    """The step, what each source has given, and where each lane stands."""
    from tokenloom.graphs.run.stats import stats_of
    from tokenloom.graphs.state.saved import lanes_in, read_header, read_position

    state = opened(state)
    header, position = read_header(state), read_position(state, lanes_in(state))
    cursors = [
        {"lane": number, "source": name, **given._asdict(), "position": _describe(lane, name)}
        for number, lane in position.lanes.items()
        for name, given in lane.tallies.items()
    ]
    about = {"version": header.version, "graph": header.fingerprint.graph, "row": header.row, "of_lanes": header.lanes}
    return about | stats_of(position, header.fingerprint) | {"cursors": cursors}


def merge(states: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> dict[str, str]:
    """Write the ranks' states as one JSON file, which any rank of any world size can load."""
    from tokenloom.graphs import merge_states
    from tokenloom.nodes.io.storage.writing import write_text

    merged = merge_states(map(read_state, states))
    write_text(out, json.dumps(merged))
    return merged


def check(state: Saved, target: Target, data: Any = None, **options: Any) -> str | None:
    """Why the state would not resume under a recipe, or None if it would. It reads the data at each cursor."""
    from tokenloom.graphs.recipe import loader_of

    state = opened(state)
    recipe = (
        {"batch_size": 1, "world_size": 1}
        | recipe_of(target, data, **options)
        | {"device": None, "prefetch": 0, "skip_steps": ()}
    )
    first = loader_of({"rank": 0} | recipe)
    # Between them, these ranks run every lane.
    others = range(1, 0 if "rank" in recipe else first.layout.stride)
    try:
        for rank in (None, *others):
            loader = first if rank is None else loader_of(recipe | {"rank": rank, "tokenizer": first.encoder})
            loader.load_state_dict(state)
            loader.verify()
    except StateError as error:
        return str(error)
    return None


def _describe(lane: LanePosition, source: str) -> str:
    if source not in lane.cursors:
        return "in other lanes" if lane.has_begun else "at its start"
    cursor = lane.cursors[source]
    reader = next(filter(None, cursor.marks[-1:]), {})
    if "opened" in reader:
        return f"in the window after {reader['opened'] - len(reader['open']):,} whole splits"
    if "block" in reader:
        return f"in memory, after {reader['block']:,} blocks"
    if "row" in reader:
        return f"in the block at index {reader['row']:,}"
    return "at its end" if cursor.ended else "at its start"


@command.command("show")
def _show(states: Paths, as_json: AsJson = False) -> None:
    """Print the step, tokens and epochs per source, and each lane's position."""
    shown = show(states)
    if as_json:
        return say_json(shown)
    lanes = f"{len(shown['lanes'])} of {shown['of_lanes']} lanes"
    say(f"{shown['graph']}: step {shown['step']:,}, epoch {shown['epoch']}, global row {shown['row']:,}; {lanes}")
    totals = [(name, of["rows"], of["tokens"], f"{of['epochs']:.3g}") for name, of in shown["sources"].items()]
    say_table(("source", "rows", "tokens", "epochs"), totals)
    if shown["counts"]:
        say_table(("counted", "times"), sorted(shown["counts"].items()))
    columns = ("lane", "source", "rows", "tokens", "epochs", "position")
    return say_table(columns, ([cursor[column] for column in columns] for cursor in shown["cursors"]))


@command.command("merge")
def _merge(
    states: Paths, out: Annotated[Path, typer.Option(help="The file to write.")], as_json: AsJson = False
) -> None:
    """Join the ranks' states into one that resumes on any world size."""
    shown = show(merge(states, out))
    if as_json:
        return say_json({"out": out, "step": shown["step"], "lanes": shown["of_lanes"]})
    return say(f"Wrote {out}: step {shown['step']:,}, with all {shown['of_lanes']} lanes.")


@command.command("check", context_settings=TAKES_FLAGS)
def _check(state: Path, words: Words, as_json: AsJson = False) -> None:
    """Say whether a state resumes under a recipe and, if not, why."""
    cause = check(state, recipe_from_words(words))
    if as_json:
        say_json({"resumes": cause is None, "cause": cause})
    else:
        say("It will resume." if cause is None else f"It will not resume. {cause}")
    if cause is not None:
        raise typer.Exit(BAD_DATA)
