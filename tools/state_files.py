"""Finding a loader's state in the files that training runs save."""

import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenloom.schemas.errors import OptionError, StateError
from tokenloom.schemas.state import HEADER_KEY, LANE_PREFIX


def read_state(*paths: str | os.PathLike[str]) -> dict[str, str]:
    """The state in a JSON file, a file from torch.save, or a torch.distributed.checkpoint folder, however nested.

    Several are the ranks' states, and are merged.
    """
    from tokenloom.graphs import merge_states

    states = [_read_one(Path(path)) for path in paths]
    return states[0] if len(states) == 1 else merge_states(states)


def _read_one(path: Path) -> dict[str, str]:
    if not path.exists():
        raise OptionError(f"There is no state at {path}.")
    try:
        if path.is_dir():
            saved = _read_distributed(path)
        else:
            saved = _load(path) if zipfile.is_zipfile(path) else json.loads(path.read_bytes())
    except (OSError, ValueError, AttributeError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise StateError(
            f"Cannot read {path} as JSON, a torch.save file of plain values or a torch.distributed.checkpoint folder: "
            + str(error).partition("\n")[0]
        ) from None
    found = dict(_states_in(saved, ""))
    if not found:
        raise StateError(f"{path} holds no loader's state.")
    first = next(iter(found.values()))
    if any(state != first for state in found.values()):
        raise StateError(
            f"{path} holds several loaders' states, under {', '.join(found)}. Save the one you want alone."
        )
    return first


def _states_in(value: Any, where: str) -> Iterator[tuple[str, dict[str, str]]]:
    if isinstance(value, Mapping) and isinstance(value.get(HEADER_KEY), str):
        yield where, {key: entry for key, entry in value.items() if _is_state_key(key)}
    elif isinstance(value, Mapping | list | tuple):
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _states_in(inner, f"{where}/{key}")


def _is_state_key(key: object) -> bool:
    return key == HEADER_KEY or str(key).startswith(LANE_PREFIX)


def _load(file: Path | io.BytesIO) -> Any:
    import torch

    # On the meta device the model's weights take no memory.
    return torch.load(file, map_location="meta", weights_only=True)


def _read_distributed(folder: Path) -> dict[str, dict[str, Any]]:
    """Reads only the loader's entries. torch's own reader would unpickle the index without restriction."""
    with (folder / ".metadata").open("rb") as file:
        index = _InertUnpickler(file).load()
    saved: dict[str, dict[str, Any]] = {}
    for name, stored in index.storage_data.items():
        owner, _, key = name.fqn.rpartition(".")
        if _is_state_key(key):
            with (folder / Path(stored.relative_path).name).open("rb") as file:
                file.seek(stored.offset)
                saved.setdefault(owner, {})[key] = _load(io.BytesIO(file.read(stored.length)))
    return saved


class _Inert:
    """Stands for every class and function that a pickle names: it keeps attributes and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert
