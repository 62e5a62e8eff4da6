"""Refusing the options that apply to none of the data, and telling of those that another option makes idle."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields
from itertools import islice
from typing import Any

from tokenloom.graphs.builder.prepared import note_prepared_options
from tokenloom.nodes.core.ledger import log, uncounted
from tokenloom.nodes.io.formats.token_header import Header, header_of
from tokenloom.nodes.io.sources.records import first_fields, whole_records
from tokenloom.nodes.io.sources.source import Source
from tokenloom.nodes.io.storage.split_names import ALL, is_training, listed
from tokenloom.schemas.errors import DataError, FileError, IdleOptionError, OptionError, printable
from tokenloom.schemas.files import DataFile
from tokenloom.schemas.options.common import Options, ReadOptions
from tokenloom.schemas.options.parsing import values_of
from tokenloom.schemas.records.fields import top_level

_RAW_DOCUMENTS = "raw documents, and these records are ready rows"
_APPLIES_TO = {
    "dataset_split": 'a folder or a dict that has splits, or records with a field "split"',
    "dataset_config": "a folder whose README.md lists configs (a file or pattern is read as named)",
    "text_unit": ".txt files",
    "token_dtype": ".npy files, and .bin files without an .idx",
    "text_field": "records of text, and these hold ids",
    "add_bos": _RAW_DOCUMENTS,
    "add_eos": _RAW_DOCUMENTS,
    "windows": _RAW_DOCUMENTS,
    "prev_len": _RAW_DOCUMENTS,
    "stride": _RAW_DOCUMENTS,
}
_NEEDS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "max_errors": ('on_error="skip"', lambda options: options.on_error != "raise"),
    "retrieval_mode": ('contexts="retrieved"', lambda options: options.contexts == "retrieved"),
    "mask_seq_prob": ("mask_prob", lambda options: options.mask_prob),
    "subfield_separator": (
        "a+b among the fields",
        lambda options: options.fields_from_example or "+" in options.fields,
    ),
}
_RECORDS_TRIED = 1000


def _given(options: Options, names: Collection[str]) -> dict[str, Any]:
    """The defaults of those that the graph has, and that are not at them."""
    defaults = {field.name: field.default for field in fields(options) if field.name in names}
    return {name: default for name, default in defaults.items() if getattr(options, name) != default}


def unused_options(source: Source[Options]) -> dict[str, Any]:
    """Those that were given and that the source has no use for, with their defaults."""
    return _given(source.options, _APPLIES_TO.keys() - source.used_options)


def note_options_for_documents(source: Source[Options], has_ready_rows: bool) -> None:
    """In a prepared folder they have done their work, so the recipe that wrote it may read it."""
    given = _given(source.options, [name for name in _APPLIES_TO if name not in values_of(ReadOptions())])
    if note_prepared_options(source, given, has_ready_rows) or has_ready_rows:
        return
    if "text_field" in given and _holds_only_ids(source, vars(source.options)["text_field"]):
        del given["text_field"]
    source.used_options.update(given)


def _holds_only_ids(source: Source[Options], text_field: str) -> bool:
    with uncounted(silent=True), suppress(DataError):  # It is raised when the file is read.
        if source.options.changes_records or source.options.steps or "input_ids" not in first_fields(source):
            return False
        records = (record for record in islice(whole_records(source), _RECORDS_TRIED) if isinstance(record, dict))
        return all(record.keys().isdisjoint(top_level(text_field)) for record in records)
    return False


def warn_of_idle_options(options: Options) -> None:
    """It is no error, since a preset may set one that the user's own options make idle."""
    for name in _given(options, _NEEDS):
        needs, is_met = _NEEDS[name]
        with suppress(AttributeError):  # A step of the user's has a keyword of that name.
            if not is_met(options):
                log.warning("%s has no effect without %s.", name, needs)


def refuse_unused_options(shared: Options, sources: Collection[Source[Options]]) -> None:
    """For an option at the top of a mix, it is enough that one source uses it."""
    names = {source.name for source in sources}
    if isinstance(shared.data, Mapping) and (others := [str(name) for name in shared.data if str(name) not in names]):
        log.warning("Of data, reading %s. Left out: %s. dataset_split chooses.", listed(sorted(names)), listed(others))
    unsplit = {source: _without_splits(source) for source in sources}
    for source in sources:
        for name in unused_options(source):
            value = getattr(source.options, name)
            inherited = value == getattr(shared, name)
            if not any(
                inherited and name in one.used_options and getattr(one.options, name) == value for one in sources
            ):
                owner = "the data" if inherited else f"source {source.name!r}"
                problem = f"{name}={value!r} applies to nothing in {owner}: it is for {_APPLIES_TO[name]}"
                raise IdleOptionError(f"{problem}. Leave it out.")
    for source, url in unsplit.items():
        if url and not is_training(wanted := source.options.dataset_split):
            raise OptionError(
                f"{printable(url)} has no splits, so nothing says that it is of the split {wanted!r}. Leave it out of "
                f'the data or, to read it whole, make it a source of a mix with its own dataset_split="{ALL}".'
            )


def _without_splits(source: Source[Options]) -> str | None:
    """A file to which a given `dataset_split` does not apply. It notes whether that applies to any."""
    field, wanted = source.split_field, source.options.dataset_split
    if wanted == ReadOptions.dataset_split:
        return None
    files = [file for file in source.files if not file.left_out]
    others = [] if wanted == ALL else [file for file in files if not field.is_chosen(file)]
    if others and field.is_in(others):
        others = []
    if len(others) < len(files):
        source.used_options.add("dataset_split")
    return others[0].url if others else None


def check_token_types(shared: Options, sources: Collection[Source[Options]]) -> None:
    """By the first and last file of each kind. A header wins over a `token_dtype` that is there for other files."""
    headers = {source.name: dict(_some_headers(source)) for source in sources}
    bare = {source.name for source in sources if not all(header.size for header in headers[source.name].values())}
    for source in sources:
        given = source.options.token_dtype
        if given is None or source.name in bare or (bare and given == shared.token_dtype):
            continue
        for file, header in headers[source.name].items():
            if header.dtype.name != given:
                problem = f'{file.url}: its header says that its ids are {header.dtype.name}, and token_dtype "{given}"'
                raise IdleOptionError(f"{problem}. Leave token_dtype out, or write the file again.")


def _some_headers(source: Source[Options]) -> Iterator[tuple[DataFile, Header]]:
    for kind in ("bin", "npy") if source.options.token_dtype else ("bin",):
        files = [file for file in source.files if file.format == kind and file.size and not file.left_out]
        for file in files[:1] + files[1:][-1:]:
            with suppress(FileError):  # It is raised when the file is read.
                yield file, header_of(file, source.options)
