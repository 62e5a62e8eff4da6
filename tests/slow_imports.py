"""What the server of processes.py does once, so that no rank has to."""

import gc
import tempfile
from importlib import import_module

for name in [
    "awkward",  # For gigatoken.
    "gcsfs",  # Lightning imports this and s3fs when it saves.
    "helpers",
    "peft",
    "pytest",
    "s3fs",
    "tokenloom.graphs.trainers.accelerate",
    "tokenloom.graphs.trainers.lightning",
    "tokenloom.graphs.trainers.transformers",
    "tokenloom.graphs.trainers.trl",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "transformers.models.auto.tokenization_auto",
]:
    import_module(name)
with tempfile.TemporaryDirectory() as folder:
    import_module("tiny_models").tiny().save_pretrained(folder)  # The first save compiles a thousand patterns.
gc.freeze()  # Or a rank's first full collection walks, and so copies, every object of the server.
