"""SonicVerse's loader (arXiv 2506.15154)."""

from tokenloom.graphs.presets.base import Preset
from tokenloom.schemas.batch import Batch
from tokenloom.schemas.options.multimodal import Modality

_OPTIONS = {
    "seq_len": 2048,
    "modalities": (Modality(name="audio_mert", token="<sound>", data_key="sounds", token_width=60),),
    "tasks": ("instrument_detection", "mood_detection", "genre_detection", "key_detection", "vocals_detection"),
}


def _for_the_trainer(batch: Batch) -> Batch:
    """`labels` holds the text's labels and then, for each row, the list of its tasks' tensors. `task_mask` stays."""
    values = {name: value for name, value in batch.items() if name != "task_labels"}
    tasks = batch.get("task_labels", {}).values()
    by_row = [[labels[row] for labels in tasks] for row in range(len(batch["labels"]))]
    values |= {"labels": [batch["labels"], by_row], "attention_mask": batch["attention_mask"].bool()}
    return Batch.of(values, batch.info)


PRESETS = {"sonicverse": Preset("multimodal", _OPTIONS, _for_the_trainer)}
