"""A batch's rows as decoded text, cut into spans wherever something changes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenloom.schemas.batch import Batch, Prompt
from tokenloom.schemas.errors import printable
from tokenloom.schemas.files import Origin
from tokenloom.schemas.media import BatchItem
from tokenloom.tools.common.sequences import Mask, encoder_side, sequences_of
from tokenloom.tools.common.terminal import nearby

if TYPE_CHECKING:
    from tokenloom.graphs import Loader

Kind = Literal["text", "loss", "padding", "placeholder", "document", "context", "slice", "omitted", "label", "item"]
_CHARACTERS_A_TOKEN = 4
_BRACKETS = {ord(bracket): f"\\u{ord(bracket):x}" for bracket in "⟦⟧⟪⟫"}


@dataclass
class Span:
    """Tokens without loss ("text") or with it ("loss"), or a mark that stands between them or in their place."""

    kind: Kind
    text: str
    tokens: int = 0
    picture: str = ""
    """A data URL, for the page."""

    def __str__(self) -> str:
        """Brackets in the data are spelt out, so that it cannot pass for a mark."""
        text = printable(self.text).translate(_BRACKETS)
        return text if self.kind == "text" else f"⟦{text}⟧" if self.kind == "loss" else f"⟪{text}⟫"


@dataclass
class Part:
    name: str
    """Such as "context 2" or "chosen". Empty where the row is one sequence."""
    spans: list[Span]


@dataclass
class RowView:
    global_row: int
    filler: bool
    origins: list[dict[str, Any]]
    """Each record's source, file, unit and position."""
    parts: list[Part]

    @property
    def title(self) -> str:
        return "a filler, without loss" if self.filler else f"row {self.global_row:,} of the stream"

    @property
    def places(self) -> list[str]:
        """Numbered as the marks of the documents are."""
        places = [nearby("{file}, {unit} {position:,}".format_map(origin)) for origin in self.origins]
        return [f"doc {number}: {place}" for number, place in enumerate(places, 1)] if places[1:] else places


class Speller:
    """Of a span of more than `most_tokens`, it keeps the two ends. With 0 it keeps all."""

    def __init__(self, loader: "Loader", most_tokens: int, with_pictures: bool = False) -> None:
        self._loader, self._most, self._with_pictures = loader, most_tokens, with_pictures
        form = loader.assembly.form
        modalities = form.processor.modalities if form.processor else form.modalities
        self._placeholders: dict[Any, str] = {one.token_id: one.token for one in modalities}

    def rows(self, batch: Batch) -> list[RowView]:
        info, sequences, views = batch.info, sequences_of(batch, self._loader), []
        for row, places in enumerate(info.places):
            parts = list(self._contexts(batch, row))
            own = np.flatnonzero(sequences.rows == row).tolist()
            for number, name in zip(own, _names(batch, row, len(own), bool(parts)), strict=True):
                marks = self._marks(batch, row, number, sequences.starts[number])
                spans = self._spans(sequences.ids[number], sequences.real[number], sequences.loss[number], marks)
                parts.append(Part(name, list(spans)))
            parts += self._beside(info.prompts[row]) if info.prompts else []
            origins = [Origin(file.source, file.url, *file.locate(at)[::-1])._asdict() for file, at in places]
            views.append(RowView(info.global_rows[row], info.filler[row], origins, parts))
        return views

    def _beside(self, prompt: Prompt) -> list[Part]:
        answer = "none" if prompt.answer is None else repr(prompt.answer)
        if self._most and len(answer) > (most := self._most * _CHARACTERS_A_TOKEN):
            answer = f"{answer[: most // 2]} ... {answer[-most // 2 :]}"
        texts = {"answer, not in the input": answer, "fields": ", ".join(map(str, prompt.fields))}
        return [Part(name, [Span("text", text)]) for name, text in texts.items()]

    def _contexts(self, batch: Batch, row: int) -> Iterator[Part]:
        if side := encoder_side(batch):
            for number, (ids, real) in enumerate(zip(side[0][row], side[1][row], strict=True), 1):
                name = "encoder" if batch.info.objective == "encoder_decoder" else f"context {number}"
                yield Part(name, list(self._spans(ids, real, np.zeros(len(ids), np.bool_), {})))

    def _marks(self, batch: Batch, row: int, number: int, starts: Mask) -> dict[int, list[Span]]:
        """What stands before each position."""
        form = self._loader.assembly.form
        marks: list[tuple[int, Span]] = []
        if form.contexts_in in ("decoder", "replug") and (contexts := len(starts) - (form.seq_len or 0)) > 0:
            marks += [(0, Span("context", "context")), (contexts, Span("context", "decoder"))]
        documents = np.flatnonzero(starts).tolist()
        if len(documents) > 1 and len(documents) == len(batch.info.places[row]):
            marks += [(at, Span("document", f"doc {n}")) for n, at in enumerate(documents, 1)]
        else:
            marks += [(at, Span("document", "next doc")) for at in documents[1:]]
        marks += [(item.start, self._mark_of(item, batch, row)) for item in batch.info.items_of(row)]
        if "slice_pos" in batch:
            marks += [(at, Span("slice", "|")) for at in batch["slice_pos"][number].tolist() if at >= 0]
        if batch.info.objective == "masked":
            labels = np.asarray(batch["labels"]).reshape(-1, len(starts))[number]
            hidden = np.flatnonzero(labels >= 0).tolist()
            marks[:0] = [(at + 1, Span("label", f"={self._decode(labels[at : at + 1])}")) for at in hidden]
        by_position: dict[int, list[Span]] = {}
        for at, mark in marks:
            by_position.setdefault(min(at, len(starts)), []).append(mark)
        return by_position

    def _mark_of(self, item: BatchItem, batch: Batch, row: int) -> Span:
        from tokenloom.tools.inspect.pictures import described  # It imports torch.

        file = batch.info.places[row][item.document][0]
        words, picture = described(item, file, self._loader.sources, self._with_pictures)
        return Span("item", words, picture=picture)

    def _spans(self, ids: NDArray[Any], real: Mask, loss: Mask, marks: dict[int, list[Span]]) -> Iterator[Span]:
        placeholder = np.isin(ids, list(self._placeholders)) & real
        traits = np.stack([real, loss, placeholder, ids * placeholder])
        changes = np.flatnonzero(np.diff(traits).any(axis=0)) + 1
        for start, stop in pairwise(sorted({0, len(ids), *marks, *changes.tolist()})):
            yield from marks.get(start, ())
            if not real[start]:
                yield Span("padding", f"pad x{stop - start:,}", stop - start)
            elif placeholder[start]:
                yield Span("placeholder", f"{self._placeholders[ids[start]]} x{stop - start:,}", stop - start)
            else:
                yield from self._text("loss" if loss[start] else "text", ids[start:stop])
        yield from marks.get(len(ids), ())

    def _text(self, kind: Kind, ids: NDArray[Any]) -> list[Span]:
        if not self._most or len(ids) <= self._most:
            return [Span(kind, self._decode(ids), len(ids))]
        head, omitted = (self._most + 1) // 2, len(ids) - self._most
        gap = Span("omitted", f"{omitted:,} more", omitted)
        return [*self._text(kind, ids[:head]), gap, *self._text(kind, ids[head + omitted :])]

    def _decode(self, ids: NDArray[Any]) -> str:
        encoder = self._loader.encoder
        if encoder is None or ((ids < 0) | (ids >= encoder.vocab_size)).any():
            return "".join(f" {number}" for number in ids.tolist())
        return str(encoder.backend.decode(ids.tolist(), skip_special_tokens=False))


def _names(batch: Batch, row: int, count: int, after_contexts: bool) -> list[str]:
    if "input_ids" in batch and batch["input_ids"].ndim == 3:
        return [f"copy {number}" for number in range(1, count + 1)]
    if "desirable" in batch:
        return ["desirable" if batch["desirable"][row] else "undesirable"]
    margin = f" by a margin of {batch['margin'][row]:g}" if "margin" in batch else ""
    return [f"chosen{margin}", "rejected"] if count == 2 else ["decoder" if after_contexts else ""]
