"""From the earlier formats of the state to today's."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import model_validator

from tokenloom.nodes.stream.mix import mix_in
from tokenloom.schemas.geometry import KIB, NO_LIMIT, Geometry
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


def migrate_from_1(lane: LaneEntry, number: int, header: Header) -> None:
    """Format 1 had no totals of a lane's tokens and of documents. `focused` kept its own among the counts."""
    for cursor in mix_in(lane.chain).get("cursors", {}).values():
        cursor["share"] = number
    doc_aware = "packed_documents" in lane.counts
    lane.counts.pop("packed_documents", 0)
    packed = lane.counts.pop("packed_tokens", 0)
    for tally in lane.tallies.values():
        tally.documents = tally.rows if doc_aware else tally.counts.pop("packed_documents", 0)
        tally.counts.pop("packed_tokens", 0)
    made = packed if doc_aware else sum(tally.tokens for tally in lane.tallies.values())
    dropped = lane.counts.get("dropped/last_step_rows", 0) * (header.fingerprint.options.get("seq_len") or 0)
    lane.tokens = max(0, made - dropped)
    if header.epoch and header.lanes == 1 and not doc_aware:
        rows = sum(tally.rows for tally in lane.tallies.values()) - lane.counts.get("dropped/last_step_rows", 0)
        header.tokens = max(header.tokens, rows * (header.fingerprint.options.get("seq_len") or 0))


def _tokens_in_format_1(header: Header) -> int:
    """Its rows start again with a finite epoch, so `migrate_from_1` adds the earlier epochs'."""
    options = header.fingerprint.options
    together = int(str(options.get("packing")).partition("doc_aware_k")[2] or 1)
    return header.row * together * int(options.get("seq_len") or 0)
