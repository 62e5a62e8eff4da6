"""Reading and preprocessing the items of this rank's rows."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from torchdata.nodes import BaseNode

from tokenloom.nodes.batch.each_row import EachRow
from tokenloom.nodes.core.ledger import Ledger, Unreported
from tokenloom.nodes.media.audio import AudioPreprocessor
from tokenloom.nodes.media.files import reading_from
from tokenloom.nodes.media.images import ImagePreprocessor
from tokenloom.nodes.media.root import Root
from tokenloom.nodes.media.tasks import task_label
from tokenloom.schemas.errors import DataError, RecordError
from tokenloom.schemas.items import Row, Step
from tokenloom.schemas.options.modality import AudioSettings, ImageSettings, Modality
from tokenloom.schemas.options.multimodal import MultimodalOptions

_MOST_TRIES = 1000


class LoadMedia(EachRow):
    """Replaces a row's "items" by their preprocessed forms, and its "tasks" by tensors."""

    def __init__(
        self, source: BaseNode[Step], modalities: Sequence[Modality], sources: Mapping[str, MultimodalOptions]
    ) -> None:
        super().__init__(source)
        self._functions = {modality.name: _function_of(modality) for modality in modalities}
        self._sources = sources
        self._given_roots = {name: Root.at(own.media_root, own) for name, own in sources.items() if own.media_root}

    def fields_of(self, row: Row) -> dict[str, Any]:
        file, fields = row.origins[0][0], row.fields
        options = self._sources[file.source]
        with reading_from(self._given_roots.get(file.source) or Root.beside(file, options.data, options)):
            tasks = {column: task_label(value, column) for column, value in fields["tasks"].items()}
            items = {name: [load(item) for item in fields["items"][name]] for name, load in self._functions.items()}
        return fields | {"items": items, "tasks": tasks}

    def first_that_loads(self, rows: Iterable[Row]) -> dict[str, Any]:
        """That row's fields. Nothing is counted or logged, since the run comes to the same rows itself."""
        fault = None
        with Ledger(Unreported()):
            for row in islice(rows, _MOST_TRIES):
                try:
                    return self.fields_of(row)
                except RecordError as error:
                    fault = fault or error.at(*row.origins[0])
        problem = f"no row's items load, in a whole batch nor among the first {_MOST_TRIES:,} rows of the data"
        raise DataError(problem, f"The first fault: {fault}", kind="no_rows")


def _function_of(modality: Modality) -> Callable[[Any], Any]:
    match modality.preprocess:
        case AudioSettings(processor=processor, sampling_rate=rate, max_seconds=seconds, processor_kwargs=kwargs):
            return AudioPreprocessor(processor, sampling_rate=rate, max_seconds=seconds, processor_kwargs=kwargs)
        case ImageSettings(processor=processor, processor_kwargs=kwargs):
            return ImagePreprocessor(processor, processor_kwargs=kwargs)
        case function:
            return function or (lambda item: item)
