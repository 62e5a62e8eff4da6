"""Finding a loader's state in the files that training runs save."""

import io
import json
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenloom.schemas.errors import OptionError, StateError
from tokenloom.schemas.state import COURSE_KEY, HEADER_KEY, LANE_PREFIX

_IN_A_CHECKPOINT = (
    ".metadata",  # torch.distributed.checkpoint
    "trainer_state.json",
    "custom_checkpoint_*.pkl",  # Accelerate
    "meta.pt",  # Lightning, beside sharded weights
)


Saved = Mapping[str, str] | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""A state, the path of one, or the paths of the ranks' states."""


def opened(state: Saved) -> Mapping[str, str]:
    if isinstance(state, Mapping):
        return state
    return read_state(state) if isinstance(state, str | os.PathLike) else read_state(*state)


def read_state(*paths: str | os.PathLike[str]) -> dict[str, str]:
    """The state in a JSON file, a file from torch.save, or a trainer's checkpoint folder, however nested.

    Several are the ranks' states, and are merged.
    """
    from tokenloom.graphs import merge_states

    states = [state for path in paths for state in _read_all(Path(path))]
    return states[0] if all(state == states[0] for state in states) else merge_states(states)


def _read_all(path: Path) -> list[dict[str, str]]:
    """One state, or those of several ranks."""
    if not path.exists():
        raise OptionError(f"There is no state at {path}.")
    found: dict[str, dict[str, str]] = {}
    files = _files_in(path) if path.is_dir() else [path]
    for file in files:
        try:
            found |= _states_in(_read(file), file.name if len(files) > 1 else "")
        except Exception as error:  # A damaged pickle may raise anything.
            raise StateError(
                f"Cannot read {file} as JSON, a torch.save file or a checkpoint's index: {error}"
            ) from None
    if not found:
        raise StateError(f"{path} holds no loader's state.")
    if len({state[HEADER_KEY] for state in found.values()}) > 1:
        raise StateError(
            f"{path} holds several loaders' states, under {', '.join(found)}. Save the one you want alone."
        )
    return list(found.values())


def _files_in(folder: Path) -> list[Path]:
    if files := [file for pattern in _IN_A_CHECKPOINT for file in sorted(folder.glob(pattern))]:
        return files
    inner = sorted(one.name for one in folder.iterdir() if any(any(one.glob(name)) for name in _IN_A_CHECKPOINT))
    hint = f"Name one of the checkpoints in it: {', '.join(inner)}." if inner else "Name the file that has the state."
    raise StateError(f"Cannot read {folder} as a checkpoint of torch, a Trainer, Accelerate or Lightning. {hint}")


def _read(file: Path) -> Any:
    if file.name == ".metadata":
        return _read_distributed(file.parent)
    return _load(file) if zipfile.is_zipfile(file) else json.loads(file.read_bytes())


def _states_in(value: Any, where: str) -> Iterator[tuple[str, dict[str, str]]]:
    if isinstance(value, dict) and isinstance(dict.get(value, HEADER_KEY), str):
        yield where, {key: entry for key, entry in dict.items(value) if _is_state_key(key)}
    elif isinstance(value, dict | list | tuple):
        # An attribute of a saved object may hide a method.
        for key, inner in dict.items(value) if isinstance(value, dict) else enumerate(value):
            yield from _states_in(inner, f"{where}/{key}")


def _is_state_key(key: object) -> bool:
    return key in (HEADER_KEY, COURSE_KEY) or str(key).startswith(LANE_PREFIX)


def _load(file: Path | io.BytesIO) -> Any:
    """torch's safe reader refuses a whole checkpoint for one Namespace or numpy array beside the state."""
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        return _InertUnpickler(io.BytesIO(archive.read(f"{folder}/data.pkl"))).load()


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


class _Inert(dict[Any, Any]):
    """Stands for every class and function that a pickle names: it keeps attributes and items, and does nothing."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: object) -> None:
        pass

    def __call__(self, *arguments: object) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    def extend(self, items: list[Any]) -> None:
        self.update(enumerate(items, len(self)))


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert

    def persistent_load(self, tensor: object) -> None:
        """The weights are never read."""
