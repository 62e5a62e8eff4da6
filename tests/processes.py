"""Real ranks on the loopback. They fork from one server that has made the slow imports, so each starts at once."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

_CONTEXT = multiprocessing.get_context("forkserver")
ON_CPU = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
SECONDS_TO_A_HANG = 400


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _start_server():
    """Python 3.11 does not hand it `sys.path`, and it ignores a module that it cannot find."""
    _CONTEXT.set_forkserver_preload(["slow_imports"])
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")]))
    with patch.dict(os.environ, ON_CPU, PYTHONPATH=path):
        forkserver.ensure_running()


def launch(world_size, function, *arguments, exit_code=0):
    """Calls the function in each of so many processes, with torchrun's variables, and gives what each returned."""
    _start_server()
    shared = {**os.environ, **ON_CPU, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(world_size))
    with tempfile.TemporaryDirectory() as folder:
        results = [Path(folder, str(rank)) for rank in range(world_size)]
        ranks = [
            _CONTEXT.Process(target=_rank, args=(shared, result, function, arguments), daemon=True)
            for result in results
        ]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(SECONDS_TO_A_HANG)
                assert process.exitcode == exit_code
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        return [pickle.loads(result.read_bytes()) for result in results if result.exists()]


def _rank(environment, result, function, arguments):
    import torch

    os.environ.update(environment, RANK=result.name, LOCAL_RANK=result.name)
    torch.set_num_threads(1)
    result.write_bytes(pickle.dumps(function(*arguments)))


def _about(process):
    """Its state and its parent."""
    try:
        state, parent = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", 0
    return state, int(parent)


def is_alive(process):
    """Its first thread may be dead while others still hold its files."""
    with suppress(OSError):
        return _about(process)[0] != "Z" or len(os.listdir(f"/proc/{process}/task")) > 1
    return False


def workers():
    """This process's."""
    from tokenloom.graphs.run.worker import launch

    server = launch._server and launch._server._process.pid
    return [
        one for one in map(int, filter(str.isdigit, os.listdir("/proc"))) if _about(one)[1] == server and is_alive(one)
    ]


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)
