"""What `inspect` shows, in the terminal and in the page."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenloom.schemas.batch import Batch
from tokenloom.tools.common.sequences import sequences_of
from tokenloom.tools.common.totals import Bin, histogram
from tokenloom.tools.inspect.spans import RowView, Span, Speller

if TYPE_CHECKING:
    from tokenloom.graphs import Loader

_LEGEND = [
    Span("text", "no loss"),
    Span("loss", "loss"),
    Span("document", "a document starts"),
    Span("context", "a context or the decoder's text starts"),
    Span("slice", "| a slice ends"),
    Span("item", "an image or clip starts"),
    Span("placeholder", "placeholder"),
    Span("label", "=the hidden token"),
    Span("padding", "padding or masked out"),
    Span("omitted", "tokens not shown"),
]


@dataclass
class BatchView:
    step: int
    epoch: int
    rank: int
    targets: int
    fields: dict[str, str]
    """The type and shape of each of the batch's values."""
    rows: list[RowView]

    @classmethod
    def of(cls, batch: Batch, rank: int, speller: Speller) -> "BatchView":
        fields = {name: _shape(value) for name, value in batch.items()}
        return cls(batch.info.step, batch.info.epoch, rank, batch.info.num_targets, fields, speller.rows(batch))

    @property
    def title(self) -> str:
        return f"Step {self.step:,}, epoch {self.epoch:,}, rank {self.rank}: {self.targets:,} tokens with loss"


@dataclass
class PartOfMix:
    """A source's part in the mix. `weight` is the part that was asked for."""

    tokens: int
    share: float
    weight: float | None


@dataclass
class Charts:
    """Of one rank's first `rows` rows."""

    rows: int
    lengths: list[Bin]
    mix: dict[str, PartOfMix]

    @classmethod
    def of(cls, loader: "Loader", sample: int, advance: Callable[[int], None]) -> "Charts":
        lengths: Counter[int] = Counter()
        rows = 0
        for batch in loader:
            lengths.update(sequences_of(batch, loader).lengths().tolist())
            rows += batch.info.filler.count(False)
            advance(len(batch.info.filler))
            if rows >= sample:
                break
        tokens = {name: source["tokens"] for name, source in loader.stats()["sources"].items()}
        weights = sum(source.weight or 0 for source in loader.sources.values())
        mix = {
            name: PartOfMix(
                tokens[name], tokens[name] / max(1, sum(tokens.values())), own.weight and own.weight / weights
            )
            for name, own in loader.sources.items()
        }
        return cls(rows, histogram(lengths), mix)


@dataclass
class View:
    name: str
    """The graph's or preset's."""
    tree: list[str]
    batches: list[BatchView]
    warnings: list[str]
    charts: Charts | None = None

    @property
    def legend(self) -> list[Span]:
        """A sample of each kind of span that occurs."""
        parts = (part for batch in self.batches for row in batch.rows for part in row.parts)
        kinds = {span.kind for part in parts for span in part.spans}
        return [span for span in _LEGEND if span.kind in kinds]


def _shape(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    return f"{type(value).__name__} of {len(value)}" if isinstance(value, list | dict) else repr(value)
