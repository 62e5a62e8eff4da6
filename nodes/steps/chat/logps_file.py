"""The file of a reference model's log-probabilities: an .npz of plain arrays, with a version."""

import os
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from tokenloom.nodes.io.storage.writing import whole_file
from tokenloom.schemas.errors import OptionError
from tokenloom.schemas.media import BatchItem

VERSION = 1
RECOMPUTE = "Recompute it with graphs.reference_logps(model, loader, path)."


def key_of_side(ids: NDArray[Any], loss: NDArray[Any], items: Sequence[BatchItem] | None = None) -> bytes:
    """A hash of unpadded ids, their loss mask, less the first flag, which no loss reads, and their images and clips."""
    parts = ids.astype("<i4").tobytes(), loss[1:].astype(np.bool_).tobytes(), *(item.digest for item in items or ())
    return blake2b(b"".join(parts), digest_size=16).digest()


class LogpsFile(NamedTuple):
    keys: NDArray[np.void]
    """Sorted."""
    logps: NDArray[np.float32]
    chat_date: str
    """The date that the template printed, or "" if it prints none."""
    ranks_done: NDArray[np.bool_]
    """Which ranks have added their part."""

    @classmethod
    def of(cls, logps: Mapping[bytes, float], chat_date: str, ranks_done: NDArray[np.bool_]) -> "LogpsFile":
        keys = sorted(logps)
        return cls(np.array(keys, "V16"), np.array([logps[key] for key in keys], np.float32), chat_date, ranks_done)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "LogpsFile":
        try:
            with open(path, "rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
                version = int(file["version"])
                if version <= VERSION:
                    return cls(file["keys"], file["logps"], str(file["chat_date"]), file["ranks_done"])
        except (OSError, ValueError, KeyError, BadZipFile) as error:
            raise OptionError(f"Cannot read log-probabilities from {path} ({error}). {RECOMPUTE}") from None
        raise OptionError(f"{path} has format {version}, and this tokenloom reads up to {VERSION}. Upgrade it.")

    def write(self, path: Path) -> None:
        with whole_file(path) as stream:
            np.savez(stream, allow_pickle=False, version=VERSION, **self._asdict())

    def as_dict(self) -> dict[bytes, float]:
        return dict(zip(self.keys.tolist(), self.logps.tolist(), strict=True))

    def find(self, keys: Sequence[bytes]) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Each key's log-probability, and whether the file has that key."""
        wanted = np.array(keys, "V16")
        at = np.searchsorted(self.keys, wanted).clip(max=len(self.keys) - 1)
        return self.logps[at], self.keys[at] == wanted
