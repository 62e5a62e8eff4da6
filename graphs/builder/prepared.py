"""What `tokenloom prepare` leaves beside its output, by which a loader does nothing twice and nothing that differs."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tokenloom.graphs.state.fingerprint import described
from tokenloom.nodes.core.digests import digest
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.places import Stores, store_of
from tokenloom.nodes.io.storage.ranges import read_range
from tokenloom.nodes.io.storage.split_names import TRAIN
from tokenloom.nodes.io.storage.store import Store
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.schemas.errors import FileError, IdleOptionError, OptionError, ReadError
from tokenloom.schemas.files import MANIFEST, DataFile

_PART = re.compile(r"part-\d{6,}\.(bin|arrow)")
_NO_FUNCTIONS = digest(repr([]))
_CHOSE_RECORDS = ("dataset_split", "dataset_config", "text_unit", "token_dtype")


class Prepared(NamedTuple):
    folder: str
    plan: dict[str, Any]
    options: dict[str, Any]
    """Those that one source of the plan was prepared with."""


def check_prepared(source: Source[Any], encoder: Encoder | None) -> None:
    """It takes from the source's options those that have done their work."""
    found = _prepared_of(source)
    done = [_done_in(one, source) if one else {} for one in found]
    if any(own != done[0] for own in done):
        folder, name = next((one.folder, next(iter(own))) for one, own in zip(found, done, strict=True) if one and own)
        problem = f"{folder} already holds what {name} did, and the rest of its source does not"
        raise OptionError(f"{problem}. Make it a source of its own in a mix, or prepare the rest too.")
    for plan, folder in {id(one.plan): (one.plan, one.folder) for one in found if one}.values():
        if encoder and plan["tokenizer"] and not encoder.grew_from(plan["tokenizer"], **plan.get("vocabulary", {})):
            raise OptionError(
                f"{folder} was prepared with another tokenizer, whose ids mean other tokens. Pass the tokenizer that "
                "made it, or prepare the data again with this one."
            )
    split = source.options.dataset_split
    if split != TRAIN and all(one and one.options["dataset_split"] == split for one in found):
        for file in source.files:
            file.split = file.split or split  # Its records no longer say so themselves.
    if done and done[0]:
        source.options = replace(source.options, **done[0])


def _done_in(prepared: Prepared, source: Source[Any]) -> dict[str, Any]:
    """The values that keep those options from applying again."""
    folder, plan, then = prepared
    now, done = source.options, dict[str, Any]()
    # Functions cannot be compared: the same code may close over other values.
    for name in ("filter", "transform") if plan["functions"] != _NO_FUNCTIONS else ():
        if getattr(now, name):
            raise OptionError(
                f"{folder} was prepared with a filter or transform, and {name} might do the same work again. Leave it "
                f"out or, if it is meant for the stored ids, pass steps=[nodes.{name.title()}.step(function=...)]."
            )
    for step in (step for step in now.steps if described(step) in then.get("steps", ())):
        raise OptionError(f"{folder} already holds what {step.name} did. Leave that step out, or read the raw data.")
    if now.columns and now.columns == then.get("columns"):
        done["columns"] = None
    if plan["graph"] == "Context" and then["min_length"] and getattr(now, "min_length", 0) == then["min_length"]:
        done["min_length"] = 0
    if now.holdout and then["holdout"] and source.geometry.holds_out_once:
        if (now.holdout, now.subset) != (then["holdout"], then["subset"]):
            raise OptionError(
                f'{folder} holds only the subset="{then["subset"]}" of holdout={then["holdout"]}. For the '
                f'subset="{now.subset}" of holdout={now.holdout}, prepare the raw data with those two, or read it as '
                "it is. To read all of this folder, leave both out."
            )
        done |= {"holdout": 0} | ({"subset": "train", "repeats": 1} if now.subset == "validation" else {})
    return done


def note_prepared_options(source: Source[Any], given: Collection[str], has_ready_rows: bool) -> bool:
    """Whether any of the source is prepared. If so, marks as used the options that it was, or still can be, cut by."""
    found = _prepared_of(source)
    for folder, plan, then in filter(None, found):
        then = then | _cut_of(then) if plan["graph"] == "Context" else then
        source.used_options.update(name for name in _CHOSE_RECORDS if then.get(name) == getattr(source.options, name))
        for name in given:
            value = getattr(source.options, name)
            is_fixed = name == "text_field" or (has_ready_rows and name in ("windows", "prev_len", "stride"))
            if not (is_fixed and all(found) and then.get(name, value) != value):
                source.used_options.add(name)
            elif source.name == "data":  # In a mix it may be there for another source.
                problem = f"{name}={value!r} has no effect: {folder} was prepared with {name}={then[name]!r}"
                raise IdleOptionError(f"{problem}. Leave it out, or prepare the data again with it.")
    return any(found)


def _cut_of(options: Mapping[str, Any]) -> dict[str, Any]:
    previous = options.get("prev_len")
    return {
        "prev_len": options["num_context"] * options["context_size"] if previous is None else previous,
        "stride": options.get("stride") or options["seq_len"],
    }


def _prepared_of(source: Source[Any]) -> list[Prepared | None]:
    """One for each folder of its files. None stands for files that are not prepared."""
    stores: Stores = {}
    firsts = {(file.path.rpartition("/")[0], _is_part(file)): file for file in reversed(source.files)}

    def store_for(file: DataFile) -> Store:
        store = stores.setdefault(id(file.fs), store_of(file.fs, file.path, source.options))
        store.query = file.query
        return store

    return [file.learn(_above, store_for(file)) if is_part else None for (_, is_part), file in firsts.items()]


def _is_part(file: DataFile) -> bool:
    return file.format in ("megatron", "arrow") and _PART.fullmatch(file.path.rpartition("/")[2]) is not None


def _above(file: DataFile, store: Store) -> Prepared | None:
    """There is one manifest, above the folders of the sources and their domains."""
    folder, below = file.path.rpartition("/")[0], ""
    while folder and not folder.endswith("/"):
        if plan := store.remembered((folder, MANIFEST), partial(_plan_in, folder, store)):
            own = plan["sources"].get(below) or next(iter(plan["sources"].values()))
            return Prepared(store.url(folder), plan, plan["options"] | own["options"])
        folder, _, below = folder.rpartition("/")
    return None


def _plan_in(folder: str, store: Store) -> Any:
    path, entry = f"{folder}/{MANIFEST}", None
    try:
        entry = store.entry(path)
    except (ReadError, PermissionError) as error:
        # Whoever may read the data may not be allowed above it.
        if isinstance(error, ReadError) and "access is refused" not in str(error):
            raise
    if entry is None or entry.is_folder:
        return None
    file = store.file(path, entry, "json")
    try:
        return json.loads(read_range(file, 0, file.size, store.options))["plan"]
    except (ValueError, LookupError, TypeError):
        remedy = "Copy the folder again, or prepare the data again."
        raise FileError("the record of how the folder was prepared is damaged", remedy, kind="bad_index").at(
            file
        ) from None
