"""Each training script is killed and restored on other world sizes, and must train as one unbroken process does.

The scripts run as they are. Hooks in torch note the rows that reach the model and the gradient of each optimizer step.
"""

import json
import os
import runpy
import signal
import subprocess
import sys
from itertools import count, islice
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from helpers import ROOT, VECTORS, sentences, write_jsonl
from processes import ON_CPU, SECONDS_TO_A_HANG, free_port, launch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from tokenloom.graphs.run import producer
from tokenloom.graphs.run.worker import launch as launching

EXAMPLES = ROOT / "examples"
tiny = SimpleNamespace(**runpy.run_path(str(EXAMPLES / "tiny.py")))
STEPS, ROWS_IN_A_STEP = 8, 12

# World size, batch size, accumulation, the batch at which all ranks are killed, and the steps made until then.
# A finite epoch has 25 rows, so its third step is one row, and fillers on the other ranks.
LIVES = [
    (2, 3, 2, 5, [0, 1]),
    (3, 1, 4, None, [2]),  # Killed as soon as the checkpoint at the epoch's end is saved.
    (2, 2, 3, 2, []),  # Killed within a step, where Lightning has just saved.
    (1, 4, 3, 5, [3]),
    (2, 3, 2, 0, [4, 5, 6, 7]),
    (2, 3, 2, 0, []),  # A finished run stays finished.
]


def gradient_norm(parameters):
    return torch.cat([parameter.grad.flatten() for parameter in parameters]).norm().item()


def watched(script, arguments, log, fatal_batch, fatal_step, in_worker):
    rows, batches, steps, gave_up = [], count(1), [], []

    def before_forward(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.training:  # Not in the check of the model.
            if next(batches) == fatal_batch or len(steps) == fatal_step:
                if dist.is_initialized():
                    dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            assert not in_worker or (launching._server and not gave_up)
            rows.extend(inputs[0].tolist())

    def after_step(optimizer, *_):
        if not rows:
            return  # get_state_dict steps a fresh optimizer, to make its state.
        steps.append([rows.copy(), gradient_norm(p for group in optimizer.param_groups for p in group["params"])])
        rows.clear()
        (log / os.environ["RANK"]).write_text(json.dumps(steps))

    if in_worker:
        producer.LEAST_FOR_A_WORKER = 0
        producer.Producer._give_up = lambda *reason: gave_up.append(reason)
    register_module_forward_pre_hook(before_forward)
    register_optimizer_step_post_hook(after_step)
    sys.argv[:], sys.path[:0] = [script, *arguments], [str(EXAMPLES)]
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")


def unbroken(arguments):
    """Each step's rows by their global number, its gradient's norm and its loss, from one process and one batch."""
    args = tiny.parse_arguments("", [*arguments, f"--batch-size={ROWS_IN_A_STEP}"])
    model, steps = tiny.make_model(args), []
    optimizer = tiny.make_optimizer(model)
    with tiny.make_loader(args) as loader:
        for batch in islice((batch for _ in count() for batch in loader), STEPS):
            loss = model(**batch).loss
            loss.backward()
            rows = dict(zip(batch.info.global_rows, batch["input_ids"].tolist(), strict=True))
            steps.append((rows, gradient_norm(model.parameters()), loss.item()))
            optimizer.step()
            optimizer.zero_grad()
    return steps


@pytest.fixture
def arguments(tmp_path):
    for part in range(3):
        write_jsonl(tmp_path / "data" / f"{part}.jsonl.zst", [{"text": text} for text in sentences(24, part, 6)])
    options = {"tokenizer": VECTORS / "tokenizer", "output": tmp_path / "out", "seq-len": 16, "steps": STEPS}
    return [str(tmp_path / "data"), "--save-every=1", *(f"--{name}={value}" for name, value in options.items())]


@pytest.mark.parametrize("finite", [True, False], ids=["finite", "endless"])
@pytest.mark.parametrize("script", ["ddp", "trainer", "accelerate", "lightning"])
def test_a_killed_run_goes_on_as_an_unbroken_one(script, finite, arguments, tmp_path):
    arguments += ["--finite"] * finite
    expected = unbroken(arguments)
    assert [len(rows) for rows, _, _ in expected[:4]] == [12, 12, 1 if finite else 12, 12]
    for life, (world_size, batch_size, accumulate, fatal_batch, steps) in enumerate(LIVES):
        log = tmp_path / f"life-{life}"
        log.mkdir()
        layout = [*arguments, f"--batch-size={batch_size}", f"--accumulate={accumulate}"]
        death = fatal_batch, len(steps) if fatal_batch is None else None
        in_worker = finite and life == 4 and sys.platform == "linux"
        code = 0 if fatal_batch == 0 else -signal.SIGKILL
        launch(world_size, watched, f"train_{script}.py", layout, log, *death, in_worker, exit_code=code)
        for rank in range(world_size):
            file = log / str(rank)
            made = json.loads(file.read_text()) if file.exists() else []
            assert len(made) == len(steps), (life, rank)
            for step, (rows, norm) in zip(steps, made, strict=True):
                all_rows, true_norm, _ = expected[step]
                own = [row for number, row in all_rows.items() if number % world_size == rank]
                assert rows == (own or list(all_rows.values())), (life, rank, step)  # A filler repeats a real row.
                assert norm == pytest.approx(true_norm, rel=1e-4), (life, rank, step)


def test_torchrun_starts_the_ddp_script(arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={free_port()}", EXAMPLES / "train_ddp.py", *arguments, "--batch-size=3"]
    run = subprocess.run(command, env=os.environ | ON_CPU, capture_output=True, text=True, timeout=SECONDS_TO_A_HANG)
    assert run.returncode == 0, run.stderr
    losses = [float(line.split()[-1]) for line in run.stdout.splitlines() if line.startswith("step ")]
    assert losses == pytest.approx([loss for _, _, loss in unbroken(arguments)], abs=2e-4)
