"""Every constant that decides which rows a seed gives. A state stores them, so a run keeps those that it began with.

Constants that only tune speed or memory live beside the code that uses them.
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

KIB, MIB = 1 << 10, 1 << 20
NO_LIMIT = 1 << 50


@dataclass(frozen=True, kw_only=True)
class Geometry:
    """A default is what a state means that lacks the field, so it never changes. New runs have `GEOMETRY`."""

    lanes: PositiveInt = 8
    """The default for an endless, shuffled stream."""
    share_bytes: PositiveInt = 8 * MIB
    """A source is cut into no more shares than leave each so many stored bytes."""
    least_union_share_bytes: PositiveInt = 128 * KIB
    shares_per_strand: PositiveInt = 32
    """In a union of more sources, each strand draws on about so many."""
    sizes_in_tokens: bool = False
    """Whether sources take turns, and are cut into shares, by their sampled tokens and not by their stored bytes."""
    holdout_by_path: bool = True
    """Whether the holdout's key is a file's path below all that are listed with it, and not its own name."""
    union_looks_ahead: bool = True
    """Whether the row that reaches into a source's next epoch waits for the union's other sources."""
    dating_token: Literal[0, -1] = -1
    """Which of a row's tokens gives it its epoch: the first or the last."""

    window_lanes: PositiveInt = 8
    """The most lanes that divide the window, since a run with more has few on each rank."""
    window_by_weight: NonNegativeFloat = 0.5
    """The part of the window that follows the weights. The sources have the rest in equal parts."""
    record_overhead: PositiveInt = 64
    """Python's own bytes for each record in a window, which would outweigh tiny records."""
    weighs_all_columns: bool = True
    """Whether every Parquet column that is read counts toward the window, or only the graph's main ones."""
    block_bytes: PositiveInt = 512 * KIB
    """Raw bytes in a block: enough to make the cost per block small, few enough to start fast."""
    shuffled_block_bytes: PositiveInt = 512 * KIB
    """The same in those that leave a shuffle window, and so are tokenized at once."""
    least_block_bytes: PositiveInt = 64 * KIB
    blocks_per_window: PositiveInt = 16
    least_held_bytes: PositiveInt = MIB
    """A source of this size is kept in memory between epochs, however small its window."""
    most_held_bytes: NonNegativeInt = 8 * MIB
    crowd: PositiveInt = NO_LIMIT
    """Where so many lanes draw on each share, a source is kept if it fits all its shares' windows, in small blocks."""
    held_record_overhead: NonNegativeInt = 0

    least_split_bytes: PositiveInt = KIB
    most_split_bytes: PositiveInt = 8 * MIB
    """Splits are small enough that a window draws on many, and few enough to plan quickly."""
    most_splits: PositiveInt = 1024
    splits_per_lane: PositiveInt = 16
    """Raises `most_splits` where there are many lanes."""
    open_splits: PositiveInt = 32
    """How many splits of a source are read in turn, over all lanes."""
    most_open_splits: PositiveInt = 160
    """Over all sources of a mix."""
    turns_per_split: PositiveInt = 8
    """How often each open split takes a turn while a window fills."""
    least_turn_bytes: PositiveInt = 64
    least_turn_part: NonNegativeFloat = 0
    """The same, as a part of `shuffle_window`."""

    flat_record_tokens: PositiveInt = 1 << 16
    """The ids in one record of a flat token file, where neither an EOS nor a graph says."""
    cuts_by_token_header: bool = False
    """Whether llm.c's header says where documents start, where no EOS is known."""
    holds_out_once: bool = False
    """Whether a prepared folder is read whole under the holdout that it was prepared with."""
    parquet_rows_at_once: PositiveInt = 1024
    parquet_fewest_splits: PositiveInt = 4
    """Cutting costs a read of the footer before the first batch, so only large files are worth it."""
    decoded_batch_bytes: PositiveInt = 64 * MIB
    """About the most that Parquet rows take at once."""
    weighs_repeated_values: bool = True
    """Whether a value in an Arrow dictionary counts toward a block's size for each row that has it."""
    megatron_shard_bytes: PositiveInt = 64 * MIB

    fewest_shards_in_group: PositiveInt = 4
    windows_per_group: PositiveInt = 4
    """Shards that are shuffled together wait on disk, so they can be larger than the window in memory."""
    indices_at_once: PositiveInt = 4096
    largest_sorted_permutation: PositiveInt = 4096

    long_row_tokens: PositiveInt = NO_LIMIT
    """The windows of best fit and of lengths hold about as many tokens as they would in rows of at most this length."""
    best_fit_rows: PositiveInt = 384
    """In a window. Each leaves about one row part empty, and a resume tokenizes one again."""
    fewest_best_fit_rows: PositiveInt = 16
    length_window_rows: PositiveInt = 4096
    length_chunk_rows: PositiveInt = 64
    cut_rows_bytes_per_token: PositiveInt = 64
    """The first batch waits for the rows that are shuffled again, so they take a small part of the window."""
    fewest_cut_rows: PositiveInt = 16
    most_cut_rows: PositiveInt = 4096

    def dividing_the_window(self, lanes: int) -> int:
        return min(lanes, self.window_lanes)

    def best_fit_tokens(self, seq_len: int) -> int:
        bound = max(self.best_fit_rows * self.long_row_tokens, self.fewest_best_fit_rows * seq_len)
        return min(self.best_fit_rows * seq_len, bound)


GEOMETRY = Geometry(
    sizes_in_tokens=True,
    holdout_by_path=False,
    cuts_by_token_header=True,
    holds_out_once=True,
    long_row_tokens=16_384,
    crowd=16,
    shuffled_block_bytes=MIB,
    held_record_overhead=64,
)
"""That of a new run."""
