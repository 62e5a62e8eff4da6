"""The one builder, behind every prebuilt graph and open to the user's own."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

from torchdata.nodes import BaseNode

from tokenloom.graphs.chains import Chains, LaneSteps, RowSteps
from tokenloom.graphs.fingerprint import fingerprint_of
from tokenloom.graphs.loader import Loader
from tokenloom.graphs.prepared import warn_of_another_tokenizer
from tokenloom.graphs.ranks import place_of, warn_of_repeated_work, worker_count
from tokenloom.graphs.sources import source_options
from tokenloom.nodes.batch.each_row import FetchRows
from tokenloom.nodes.batch.prefetch import Prefetch
from tokenloom.nodes.batch.to_device import ToDevice
from tokenloom.nodes.core.ledger import Policy
from tokenloom.nodes.core.node import upstream
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.core.workers import Pool
from tokenloom.nodes.sources.source import Source
from tokenloom.nodes.storage.reading import Reading
from tokenloom.nodes.stream.batcher import Batcher
from tokenloom.nodes.stream.layout import Epochs, Layout
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.errors import OptionError, SchemaError
from tokenloom.schemas.items import Step
from tokenloom.schemas.options.common import Options
from tokenloom.schemas.options.parsing import parse_options, values_of

_PREFETCH = 8


def build(
    data: Any,
    *,
    rows: RowSteps,
    batches: Callable[[BaseNode[Step]], BaseNode[Batch]],
    lane: LaneSteps | None = None,
    reading: Callable[[Any], Reading] | None = None,
    record_rows: Callable[[Source[Any]], int | None] | None = None,
    mix_by: Literal["rows", "tokens"] = "rows",
    together: int = 1,
    fingerprint: Mapping[str, Any] | None = None,
    source_fingerprint: Mapping[str, Mapping[str, Any]] | None = None,
    kept: dict[str, Any] | None = None,
    **options: Any,
) -> Loader:
    """A loader from your own nodes, with the lanes, ranks, batching, prefetch and resume of the prebuilt ones.

    Args:
        data: As for any graph. Or an instance of `Options`, in which `options` then replace some.
        rows: Adds the nodes from a source's parsed records to rows. It is called for each lane and source.
        batches: Adds the nodes from this rank's steps to batches. They must keep no state.
        lane: Adds nodes that take a lane's rows after the sources are mixed.
        reading: Says, from a source's options, which fields are needed and how token files are divided.
        record_rows: Where it gives a number for a source, that source's records are rows of so many tokens as they
            are, with the fields {"record": record}. If they have an index, a rank fetches only its own.
        mix_by: Whether weights are shares of rows, or of the tokens in rows of unequal length.
        together: How many consecutive rows of a lane stay on one rank.
        fingerprint: JSON values, besides the options, that a loaded state must agree on.
        source_fingerprint: The same for single sources, by name.
        kept: JSON values that the state saves. Loading one updates this dict.
        options: Those of every graph. Pass as `tokenizer` the Encoder that your nodes use, so that states check it.
    """
    settings, encoder = _settings_and_encoder(data, options)
    if settings.batch_size % together:
        raise OptionError(f"batch_size={settings.batch_size} must be a multiple of {together}, the rows kept together.")
    layout = Layout(settings.batch_size, *place_of(settings), settings.lane_count, together)
    _check_epoch_size(settings, layout)
    sources = {
        name: Source(name, own, weight, _reading_of(own, reading))
        for name, (own, weight) in source_options(settings).items()
    }
    if encoder:
        warn_of_another_tokenizer((file for source in sources.values() for file in source.files), encoder)
    weighted = any(source.weight is not None for source in sources.values())
    epochs = Epochs(not (settings.repeat or weighted), settings.epoch_size, settings.drop_last)
    as_rows = {name: size for name, source in sources.items() if record_rows and (size := record_rows(source))}
    pool, policy = Pool(worker_count(settings)), Policy(settings.on_error, settings.max_errors)
    chains = Chains(settings, sources, layout, epochs, pool, policy, rows, lane, mix_by, as_rows)

    batcher = Batcher(chains.lane, layout, epochs)
    late = [chains.fetches_late(source) for source in sources.values()]
    if not all(late):
        warn_of_repeated_work(layout, settings.endless)
    node = batches(FetchRows(batcher, sources) if any(late) else batcher)
    _check_batch_nodes(node)
    node = chains.in_workers(node, 1)
    depth = _PREFETCH if settings.prefetch is None else settings.prefetch
    root = Prefetch(node, depth) if settings.device is None else ToDevice(node, settings.device, depth)
    known = fingerprint_of(settings, sources, encoder, fingerprint or {})
    for name, values in (source_fingerprint or {}).items():
        known.sources[name].options.update(values)
    return Loader(root, batcher, chains, encoder, known, {} if kept is None else kept)


def _settings_and_encoder(data: Any, options: dict[str, Any]) -> tuple[Options, Encoder | None]:
    given = options.get("tokenizer")
    if isinstance(data, Options):
        settings = parse_options(type(data), values_of(data) | options)
        # Their graph chose it: one for chats parses the template's special tokens, whatever holds for the data's.
        if isinstance(given, Encoder):
            return settings, given
    else:
        implied = {"special_tokens": given.special_tokens} if isinstance(given, Encoder) else {}
        settings = parse_options(Options, {"data": data, **implied, **options})
    return settings, None if settings.tokenizer is None else Encoder.of(settings)


def _check_batch_nodes(last: BaseNode[Any]) -> None:
    if (gives := getattr(last, "gives", None)) not in (None, Batch):
        raise SchemaError(
            f"A loader takes Batch, but {type(last).__name__} gives {gives.__name__}. End with a Collate."
        )
    for node in upstream(last):
        if isinstance(node, Window):
            name = type(node).__name__
            raise SchemaError(f"{name} buffers, but a state leaves out the batch nodes. Put it in `rows` or `lane`.")


def _check_epoch_size(options: Options, layout: Layout) -> None:
    size = options.epoch_size
    if size and size % layout.together:
        raise OptionError(f"epoch_size={size} must be a multiple of {layout.together}, the rows kept together.")
    if size and size < layout.global_batch and options.drop_last:
        raise OptionError(f"epoch_size={size} is below one step of {layout.global_batch} rows, which drop_last drops.")


def _reading_of(options: Options, reading: Callable[[Any], Reading] | None) -> Reading:
    result = reading(options) if reading else Reading()
    # The user's functions may look at any field.
    return replace(result, fields=None) if options.filter or options.transform else result
