"""The nodes for graphs of your own, and the bases for nodes of your own. Each is a torchdata BaseNode."""

from tokenloom.nodes.core.declaration import Declaration
from tokenloom.nodes.core.keys import random_for
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.io.read.decompress import Decompress
from tokenloom.nodes.io.read.lines import Lines
from tokenloom.nodes.io.read.read import Read
from tokenloom.nodes.io.records.functions import Filter, Transform
from tokenloom.nodes.io.records.parse import Parse
from tokenloom.nodes.io.records.shuffle import Shuffle
from tokenloom.nodes.steps.batch.collate import Collate, padded
from tokenloom.nodes.steps.batch.each_row import EachRow
from tokenloom.nodes.steps.batch.packed import LabelPacked
from tokenloom.nodes.steps.batch.padded import IgnoreWith, LabelPadded
from tokenloom.nodes.steps.batch.pairs import LabelPairs
from tokenloom.nodes.steps.batch.prefetch import Prefetch
from tokenloom.nodes.steps.batch.to_device import ToDevice
from tokenloom.nodes.steps.chat.examples import EncodeChats
from tokenloom.nodes.steps.chat.pairs import EncodePairs
from tokenloom.nodes.steps.media.load import LoadMedia
from tokenloom.nodes.steps.media.load_items import LoadItems
from tokenloom.nodes.steps.media.place_items import PlaceItems
from tokenloom.nodes.steps.pack.best_fit import BestFitPack
from tokenloom.nodes.steps.pack.concat import ConcatPack
from tokenloom.nodes.steps.pack.rows import AsRows, ReadyRows
from tokenloom.nodes.steps.pack.shuffle_rows import AsShuffledRows, GroupByLength, ShuffleCutRows, ShuffleRows
from tokenloom.nodes.steps.tokens.encoder import Encoder
from tokenloom.nodes.steps.tokens.tokenize import Tokenize
from tokenloom.nodes.stream.batcher import BatchRows
from tokenloom.nodes.tasks.context.build import BuildContexts
from tokenloom.nodes.tasks.context.join import AddPassages, AddTeacher
from tokenloom.nodes.tasks.context.mask_contexts import MaskContexts
from tokenloom.nodes.tasks.context.place import PlaceContexts
from tokenloom.nodes.tasks.context.windows import DocumentWindows, ShortenWindows
from tokenloom.nodes.tasks.focused.fields import TokenizeFields
from tokenloom.nodes.tasks.focused.linear import LinearPack
from tokenloom.nodes.tasks.focused.shifted import ShiftTargets
from tokenloom.nodes.tasks.focused.slots import PadDocuments, SlotPack
from tokenloom.nodes.tasks.instruct.split import PadInstructions, SplitInstruction
from tokenloom.nodes.tasks.instruct.tokenize import TokenizeInstructions
from tokenloom.nodes.tasks.kto import EncodeVerdicts, LabelVerdicts
from tokenloom.nodes.tasks.media.label import LabelMultimodal
from tokenloom.nodes.tasks.media.rows import MultimodalRows
from tokenloom.nodes.tasks.mlm import LabelMasked, LeadingTokens, MaskTokens
from tokenloom.nodes.tasks.prompts.rows import EncodePrompts, PadPrompts
from tokenloom.nodes.tasks.sliced import PadSliced, SliceChats, SliceTexts
from tokenloom.schemas.reading import Reading

__all__ = [
    "AddPassages",
    "AddTeacher",
    "AsRows",
    "AsShuffledRows",
    "BatchRows",
    "BestFitPack",
    "BuildContexts",
    "Collate",
    "ConcatPack",
    "Declaration",
    "Decompress",
    "DocumentWindows",
    "EachRow",
    "EncodeChats",
    "EncodePairs",
    "EncodePrompts",
    "EncodeVerdicts",
    "Encoder",
    "Filter",
    "GroupByLength",
    "IgnoreWith",
    "LabelMasked",
    "LabelMultimodal",
    "LabelPacked",
    "LabelPadded",
    "LabelPairs",
    "LabelVerdicts",
    "LeadingTokens",
    "LinearPack",
    "Lines",
    "LoadItems",
    "LoadMedia",
    "Map",
    "MaskContexts",
    "MaskTokens",
    "MultimodalRows",
    "PadDocuments",
    "PadInstructions",
    "PadPrompts",
    "PadSliced",
    "Parse",
    "PlaceContexts",
    "PlaceItems",
    "Prefetch",
    "Read",
    "Reading",
    "ReadyRows",
    "ShiftTargets",
    "ShortenWindows",
    "Shuffle",
    "ShuffleCutRows",
    "ShuffleRows",
    "SliceChats",
    "SliceTexts",
    "SlotPack",
    "SplitInstruction",
    "ToDevice",
    "Tokenize",
    "TokenizeFields",
    "TokenizeInstructions",
    "Transform",
    "Window",
    "count",
    "padded",
    "random_for",
]
