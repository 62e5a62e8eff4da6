"""The nodes for graphs of your own, and the bases for nodes of your own. Each is a torchdata BaseNode."""

from tokenloom.nodes.batch.collate import Collate
from tokenloom.nodes.batch.each_row import EachRow
from tokenloom.nodes.batch.packed import LabelPacked
from tokenloom.nodes.batch.prefetch import Prefetch
from tokenloom.nodes.batch.to_device import ToDevice
from tokenloom.nodes.core.ledger import count
from tokenloom.nodes.core.node import Map
from tokenloom.nodes.core.window import Window
from tokenloom.nodes.pack.best_fit import BestFitPack
from tokenloom.nodes.pack.concat import ConcatPack
from tokenloom.nodes.pack.rows import AsRows
from tokenloom.nodes.pack.shuffle_rows import ShuffleRows
from tokenloom.nodes.read.decompress import Decompress
from tokenloom.nodes.read.lines import Lines
from tokenloom.nodes.read.read import Read
from tokenloom.nodes.records.functions import Filter, Transform
from tokenloom.nodes.records.parse import Parse
from tokenloom.nodes.records.shuffle import Shuffle
from tokenloom.nodes.stream.batch_rows import BatchRows
from tokenloom.nodes.tokens.encoder import Encoder
from tokenloom.nodes.tokens.tokenize import Tokenize

__all__ = [
    "AsRows",
    "BatchRows",
    "BestFitPack",
    "Collate",
    "ConcatPack",
    "Decompress",
    "EachRow",
    "Encoder",
    "Filter",
    "LabelPacked",
    "Lines",
    "Map",
    "Parse",
    "Prefetch",
    "Read",
    "Shuffle",
    "ShuffleRows",
    "ToDevice",
    "Tokenize",
    "Transform",
    "Window",
    "count",
]
