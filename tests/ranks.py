"""Runs a test module's function in real processes over loopback, under a time limit."""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist


def run_on_ranks(function, ranks=2, seconds=300):
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            "-m",
            "tests.ranks",
            function.__code__.co_filename,
            function.__name__,
            folder,
            str(ranks),
        ]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        processes = [
            subprocess.Popen([*command, str(rank)], cwd=Path(__file__).parents[1], env=environment)
            for rank in range(ranks)
        ]
        deadline = time.monotonic() + seconds
        try:
            codes = [process.wait(deadline - time.monotonic()) for process in processes]
        finally:
            for process in processes:
                process.kill()
    assert codes == [0] * ranks


if __name__ == "__main__":
    path, name, folder, ranks, rank = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=int(ranks), rank=int(rank))
    torch.manual_seed(0)
    runpy.run_path(path)[name](int(rank))
    dist.barrier()
    dist.destroy_process_group()
