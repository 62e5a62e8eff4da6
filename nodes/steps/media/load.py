"""Reading and preprocessing the items and the task labels of this rank's rows."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from torchdata.nodes import BaseNode

from tokenloom.nodes.core.declaration import Once
from tokenloom.nodes.core.keywords import checks_keywords
from tokenloom.nodes.core.ledger import uncounted
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.steps.batch.each_row import EachRow, has_failed
from tokenloom.nodes.steps.media.files import bad_item, read_item, reading_from
from tokenloom.nodes.steps.media.items import check_patches, preprocess_of
from tokenloom.nodes.steps.media.root import Roots
from tokenloom.schemas.errors import DataError, RecordError
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.multimodal import Modalities
from tokenloom.schemas.rows import Row, Step

_MOST_TRIES = 1000


class LoadMedia(EachRow):
    """Replaces a row's "items" by their preprocessed forms, and its "tasks" by tensors."""

    @checks_keywords
    def __init__(
        self,
        source: BaseNode[Step],
        modalities: Modalities,
        sources: Mapping[str, Source[Any]],
        rows_of: Callable[[Source[Any]], Iterable[Row]],
        media_root: Any = None,
        once: Once | None = None,
    ) -> None:
        super().__init__(source)
        self._functions = {modality.name: (once or Once())(preprocess_of, modality) for modality in modalities}
        self._sources, self._rows_of = sources, rows_of
        self._by_patches = [modality for modality in modalities if modality.token_width == "patches"]
        self._roots = Roots(sources, media_root)

    def apply(self, item: Step) -> Step:
        step = super().apply(item)
        if all(map(has_failed, step.rows)):
            # Only a real row has items and labels of the shapes that a model takes.
            return step.with_rows([row.with_fields(self._first_that_loads) for row in step.rows])
        return step

    def fields_of(self, row: Row) -> dict[str, Any]:
        file, fields = row.origins[0][0], row.fields
        with reading_from(self._roots.of(file)):
            tasks = {column: task_label(value, column) for column, value in fields["tasks"].items()}
        items = self.loaded(fields["items"], file)
        for one in self._by_patches:
            check_patches(one, self._functions[one.name], items[one.name], fields["widths"][one.name])
        return fields | {"items": items, "tasks": tasks}

    def loaded(self, items: Mapping[str, Sequence[Any]], file: DataFile) -> dict[str, list[Any]]:
        """Those of one record of that file, by modality."""
        with reading_from(self._roots.of(file)):
            return {name: [load(item) for item in items[name]] for name, load in self._functions.items()}

    @cached_property
    def _first_that_loads(self) -> dict[str, Any]:
        """That row's fields. Nothing is counted or logged, since the run comes to the same rows itself."""
        fault, rows = None, (row for source in self._sources.values() for row in self._rows_of(source))
        with uncounted(silent=True):
            for row in islice(rows, _MOST_TRIES):
                try:
                    return self.fields_of(row)
                except RecordError as error:
                    fault = fault or error.at(*row.origins[0])
        problem = f"no row's items load, in a whole batch nor among the first {_MOST_TRIES:,} rows of the data"
        raise DataError(problem, f"The first fault: {fault}", kind="no_rows")


def task_label(value: Any, column: str) -> torch.Tensor:
    """From numbers, or from the .npy file that a path, or a list's first entry, names."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, str):
        return _from_file(first)
    try:
        return torch.tensor(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        problem = f'the field "{column}" should hold numbers in a regular shape, or name a .npy file'
        raise RecordError(problem, "Mend the record.", kind="bad_task_label", field=column) from None


def _from_file(path: str) -> torch.Tensor:
    data = io.BytesIO(read_item(path))
    try:
        array = np.lib.format.read_array(data, allow_pickle=False)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except Exception:  # The bytes are in memory, and a damaged header raises errors of many types.
        raise bad_item(
            path, "is no .npy file of numbers (pickled objects are never loaded)", "bad_task_label"
        ) from None
