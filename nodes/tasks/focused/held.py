"""A document that a slot holds, and what a state keeps of it."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from tokenloom.nodes.core.digests import checksum_of
from tokenloom.nodes.core.ledger import count, uncounted
from tokenloom.nodes.core.node import State
from tokenloom.nodes.core.window import changed_data
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.rows import Row

Files = Mapping[tuple[str, str], DataFile]
"""Each file by its source and name."""
RowsAt = Callable[[DataFile, int, int], Iterable[Row]]
"""Makes the rows of the record at a position again, as in an epoch."""

# A state is taken at every step. So a document is written out once, in chunks, and each state lists those still needed.
_CHUNK = 1024
_MOST_WRITTEN = 1 << 19
"""Of a longer document a state keeps only the place, if it can be made again."""


class Held:
    """A document's row, of which the first `used` tokens are gone."""

    __slots__ = ("_written", "ids", "loss", "row", "used")

    def __init__(self, row: Row, used: int = 0, written: State | None = None) -> None:
        self.row, self.used, self._written = row, used, written
        self.ids, self.loss = row.fields["input_ids"], row.fields["loss"]

    def state(self, by_place: bool) -> State:
        if self._written is None:
            self._written = self._write(by_place and len(self.ids) > _MOST_WRITTEN)
        if "chunks" not in self._written:
            return {**self._written, "used": self.used}
        chunks = self._written["chunks"]
        needed = -(-len(self.ids) // _CHUNK) - self.used // _CHUNK
        return {**self._written, "used": self.used, "chunks": chunks[-needed:]}

    def _write(self, by_place: bool) -> State:
        file, position = self.row.origins[0]
        place = {"origin": [file.source, file.name, position, file.unit], "epoch": self.row.epoch}
        if by_place:
            return {**place, "check": _checksum(self.row)}
        dtype = "<u2" if self.ids.max() < 2**16 else "<i4"
        ids, first = self.ids.astype(dtype), self.used - self.used % _CHUNK
        return {
            **place,
            "source": self.row.fields["source"],
            "dtype": dtype,
            "chunks": [b64encode(ids[at : at + _CHUNK].data).decode() for at in range(first, len(ids), _CHUNK)],
            "first_loss": bool(self.loss[0]),
            "loss_flips": (np.flatnonzero(self.loss[1:] != self.loss[:-1]) + 1).tolist(),
        }

    @staticmethod
    def restored(state: State, files: Files, rows_at: RowsAt | None) -> "Held | None":
        if "chunks" not in state:
            return _made_again(state, files, rows_at)
        gone = np.zeros(state["used"] - state["used"] % _CHUNK, np.int32)
        kept = np.frombuffer(b"".join(map(b64decode, state["chunks"])), state["dtype"])
        ids = np.concatenate([gone, kept], dtype=np.int32)
        flips = np.zeros(len(ids), bool)
        flips[0], flips[state["loss_flips"]] = state["first_loss"], True
        source, name, position, unit = state["origin"]
        # A source may have left the mix since. Its documents in the slots are still finished.
        file = files.get((source, name)) or DataFile(None, name, name, 0, "", name=name, source=source)
        fields = {"input_ids": ids, "loss": np.logical_xor.accumulate(flips), "source": state["source"]}
        # A file's unit is settled only once its source is read, which may not happen again.
        origin = replace(file, unit=unit), position
        return Held(Row(fields, [origin], len(ids), state["epoch"]), state["used"], state)


def _made_again(state: State, files: Files, rows_at: RowsAt | None) -> Held | None:
    source, name, position, _ = state["origin"]
    if (source, name) not in files:
        count("dropped/long_document_of_removed_source", 1, "A state keeps only the place of so long a document.")
        return None
    with uncounted(silent=True):
        for row in rows_at(files[source, name], position, state["epoch"]) if rows_at else ():
            if state["check"] is None:  # It is read in another way by now, so it starts again.
                return Held(row)
            if _checksum(row) == state["check"]:
                return Held(row, state["used"], state)
    raise changed_data()


def _checksum(row: Row) -> int:
    return checksum_of(row.fields["loss"], checksum_of(row.fields["input_ids"]))
