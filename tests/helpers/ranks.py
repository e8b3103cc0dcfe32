"""Runs a test module's function in real processes over loopback, under a time limit."""

import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

LOOPBACK = os.environ | {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONFAULTHANDLER": "1",  # a rank that crashes says where
}


def run_on_ranks(function, ranks=2, *arguments, join=True):
    """Calls `function(rank, *arguments)` in each. With `join`, they are in a torch process group."""
    with tempfile.TemporaryDirectory() as folder:
        call = [function.__code__.co_filename, function.__name__, join and folder, ranks, arguments]
        command = [sys.executable, "-m", "tests.helpers.ranks", json.dumps(call, default=str)]
        run_together([[*command, str(rank)] for rank in range(ranks)])


def run_together(commands, seconds=900):
    processes = [subprocess.Popen(x, cwd=Path(__file__).parents[2], env=LOOPBACK) for x in commands]
    deadline, codes = time.monotonic() + seconds, [None]
    try:
        while None in codes and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.1)
            codes = [process.poll() for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0] * len(commands), f"exit codes {codes}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def alone():
    """As if this process had joined no others."""
    with mock.patch.object(dist, "is_initialized", return_value=False):
        yield


def give_gloo_one_worker():
    """For each group that this process makes from now on.

    A group's two workers write the last collective's name to one string without a lock, which can
    corrupt the heap (docs/devices.md). `init_process_group` passes no options on to gloo.
    """
    gloo, construct = dist.ProcessGroupGloo, dist.ProcessGroupGloo.__init__

    def with_one_worker(self, store, rank, size, timeout):
        options = gloo._Options()
        options._devices = [gloo.create_device(interface="lo")]
        options._threads, options._timeout = 1, timeout
        construct(self, store, rank, size, options)

    gloo.__init__ = with_one_worker


if __name__ == "__main__":
    (path, name, folder, ranks, arguments), rank = map(json.loads, sys.argv[1:])
    if folder:
        give_gloo_one_worker()
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    torch.manual_seed(0)
    runpy.run_path(path)[name](rank, *arguments)
    if folder:
        dist.barrier()
        dist.destroy_process_group()
        sys.stdout.flush()
        os._exit(0)  # gloo's workers live on, and can abort Python's shutdown (docs/devices.md)
