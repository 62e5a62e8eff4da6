"""From the earlier formats of the state to today's."""

from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, NonNegativeInt, model_validator

from tokenloom.schemas.geometry import KIB, NO_LIMIT, Geometry
from tokenloom.schemas.position import CursorPosition, Given, marks_of
from tokenloom.schemas.state import Header, LaneEntry

GEOMETRIES = {
    # Every source has an equal part of every lane.
    1: Geometry(
        share_bytes=1,
        least_union_share_bytes=1,
        shares_per_strand=NO_LIMIT,
        union_looks_ahead=False,
        dating_token=0,
        window_lanes=NO_LIMIT,
        window_by_weight=0,
        weighs_all_columns=False,
        least_block_bytes=512 * KIB,
        most_held_bytes=0,
        most_open_splits=NO_LIMIT,
        least_turn_part=1 / 256,
        decoded_batch_bytes=NO_LIMIT,
        weighs_repeated_values=False,
    ),
    2: Geometry(),
}


class EarlierHeader(Header):
    """Formats 1 and 2, in which one number stood for the geometry and the reading."""

    stream_version: Literal[1, 2] = 1
    geometry: Geometry = Geometry()

    @model_validator(mode="after")
    def _migrate(self) -> Self:
        self.geometry = GEOMETRIES[self.stream_version]
        graph, packing = self.fingerprint.graph, str(self.fingerprint.options.get("packing"))
        if self.version == 2 and (graph == "Sliced" or packing.startswith("doc_aware")):
            # The second release read all columns for these, on either version.
            self.geometry = replace(self.geometry, weighs_all_columns=True)
        for source in self.fingerprint.sources.values():
            source.reading, source.shares = self.stream_version, source.shares or self.lanes
            source.whole_folders = self.stream_version == 1
        if self.version == 1:
            self.tokens = _tokens_in_format_1(self)
        return self


class EarlierLane(BaseModel):
    """Formats 1 and 2, in which the state of each node held that of the one before it."""

    chain: dict[str, Any] | None
    tallies: dict[str, Given]
    tokens: NonNegativeInt = 0
    counts: dict[str, int]

    def migrated(self, number: int, header: Header) -> LaneEntry:
        if header.version == 1:
            self._add_totals(header)
        turns = dict(_mix_in(self.chain))
        cursors = {name: _cursor(one, number) for name, one in turns.pop("cursors", {}).items()}
        row, marks = turns.pop("row", 0), marks_of(without_mappers(self.chain))[:-1]
        totals = self.model_dump(include={"tokens", "counts"})
        return LaneEntry(cursors=cursors, row=row, turns=turns, marks=marks, tallies=self.tallies, **totals)

    def _add_totals(self, header: Header) -> None:
        """Format 1 had none of a lane's tokens and of documents. `focused` kept its own among the counts."""
        doc_aware = self.counts.pop("packed_documents", None) is not None
        packed = self.counts.pop("packed_tokens", 0)
        for name, given in self.tallies.items():
            documents = given.rows if doc_aware else given.counts.get("packed_documents", 0)
            counts = {key: times for key, times in given.counts.items() if not key.startswith("packed_")}
            self.tallies[name] = given._replace(documents=documents, counts=counts)
        made = packed if doc_aware else sum(given.tokens for given in self.tallies.values())
        dropped, seq_len = self.counts.get("dropped/last_step_rows", 0), header.fingerprint.options.get("seq_len") or 0
        self.tokens = max(0, made - dropped * seq_len)
        if header.epoch and header.lanes == 1 and not doc_aware:
            header.tokens = max(header.tokens, (sum(given.rows for given in self.tallies.values()) - dropped) * seq_len)


def _mix_in(chain: Any) -> dict[str, Any]:
    if not isinstance(chain, dict) or "cursors" in chain:
        return chain if isinstance(chain, dict) else {}
    return next(filter(None, map(_mix_in, chain.values())), {})


def _cursor(saved: dict[str, Any], lane: int) -> CursorPosition:
    marks, epoch = marks_of(saved["chain"]) if saved["chain"] else (), saved["epoch"]
    share, coming_epoch = saved.get("share", lane), saved.get("coming_epoch", epoch)
    return CursorPosition(share, saved["window"], epoch, coming_epoch, marks, saved["ended"])


def without_mappers(state: Any) -> Any:
    """torchdata's Mapper wraps the state of its source, and the Map that takes its place does not."""
    if isinstance(state, dict) and state.keys() == {"it_state"} and state["it_state"].keys() == {"source"}:
        return without_mappers(state["it_state"]["source"])
    return {key: without_mappers(inner) for key, inner in state.items()} if isinstance(state, dict) else state


def _tokens_in_format_1(header: Header) -> int:
    """Its rows start again with a finite epoch, so a lane's migration adds the earlier epochs'."""
    options = header.fingerprint.options
    together = int(str(options.get("packing")).partition("doc_aware_k")[2] or 1)
    return header.row * together * int(options.get("seq_len") or 0)
