"""Timing and peak memory, measured the same way in every benchmark."""

import itertools
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import torch

from experiments._run import progress

Job = Callable[[], Any]


def time_interleaved(
    jobs: Mapping[str, Job], rounds: int, calls: int = 1
) -> dict[str, list[float]]:
    """Seconds for one call of each job in each round, after a warm-up. Odd rounds run in reverse."""
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for job in jobs.values():
        _finish(job())
    for index in progress(range(rounds), "Timing"):
        for name in reversed(list(jobs)) if index % 2 else jobs:
            start = time.perf_counter()
            for _ in range(calls):
                _finish(jobs[name]())
            seconds[name].append((time.perf_counter() - start) / calls)
    return seconds


def ratio(seconds: Mapping[str, list[float]], name: str, base: str) -> float:
    """The median over rounds of one job's time over another's, which cancels a machine's drift."""
    return statistics.median(a / b for a, b in zip(seconds[name], seconds[base], strict=True))


def torch_peak_bytes(job: Job) -> int:
    """The most memory that torch's allocator held for `job` at once, its results included."""
    if torch.cuda.is_available():
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        job()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler announces itself otherwise
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profile.export_chrome_trace(str(trace))
        events = json.loads(trace.read_text())["traceEvents"]
    changes = sorted((e["ts"], e["args"]["Bytes"]) for e in events if e.get("name") == "[memory]")
    return int(max(itertools.accumulate(change for _, change in changes)))


def jax_peak_bytes(compiled: Any) -> int:
    """The scratch and result buffers that XLA has assigned to a compiled function."""
    memory = compiled.memory_analysis()
    return int(memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes)


def _finish(result: Any) -> None:
    jax.block_until_ready(result)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
