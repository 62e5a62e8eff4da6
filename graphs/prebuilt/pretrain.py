"""Documents packed into rows, for causal language modelling."""

from tokenloom import nodes
from tokenloom.graphs.calls import Steps, graph
from tokenloom.schemas.options.pretrain import PretrainOptions
from tokenloom.schemas.records.document import IdsRecord, text_record


@graph(PretrainOptions, records=text_record("text") | IdsRecord)
def pretrain(options: PretrainOptions) -> Steps:
    """Text or ready ids, packed into rows of `seq_len`. A batch has `input_ids`, `labels` and `position_ids`."""
    pack = nodes.BestFitPack if options.packing == "best_fit" else nodes.ConcatPack
    return [nodes.Tokenize.step(), pack.step(), nodes.LabelPacked.step()]
