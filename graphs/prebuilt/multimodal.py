"""Chats with placeholders for audio, images or any other items (SonicVerse, multi_token)."""

from functools import cache
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.graphs.builder import build
from tokenloom.graphs.chains import records_of
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.registry import graph
from tokenloom.graphs.sources import source_options
from tokenloom.nodes.chat.encoder import ChatEncoder
from tokenloom.nodes.media.collate import LabelMultimodal
from tokenloom.nodes.media.load import LoadMedia
from tokenloom.nodes.media.rows import MultimodalRows
from tokenloom.nodes.pack.rows import AsRows
from tokenloom.nodes.sources.source import Source
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.items import Records, Row, Step
from tokenloom.schemas.options.multimodal import MultimodalOptions
from tokenloom.schemas.records.chat import ChatRecord


@graph(MultimodalOptions, records=ChatRecord)
def multimodal(options: MultimodalOptions) -> Loader:
    """One chat to a row. A batch has `input_ids`, `labels`, `attention_mask`, and each modality's items by row."""
    modalities = options.modalities
    chats = ChatEncoder(options, [modality.token for modality in modalities])
    sources: list[Source[MultimodalOptions]] = []

    def rows(records: BaseNode[Records], source: Source[MultimodalOptions]) -> BaseNode[Row]:
        return AsRows(MultimodalRows(records, chats, source.options))

    def batches(steps: BaseNode[Step]) -> BaseNode[Batch]:
        media = LoadMedia(steps, modalities, {name: own for name, (own, _) in source_options(options).items()})

        @cache
        def good_row() -> dict[str, Any]:
            return media.first_that_loads(row for source in sources for row in rows(records_of(source), source))

        return LabelMultimodal(media, chats.encoder.need("pad"), good_row)

    shapes = [[each.name, each.token, each.data_key, each.token_width, each.token_id] for each in modalities]
    loader = build(
        options,
        tokenizer=chats.encoder,
        rows=rows,
        batches=batches,
        fingerprint={**chats.fingerprint, "modalities": shapes},
        kept=chats.kept,
    )
    sources += loader.sources.values()
    return loader
