"""Times the memory layer, forward and backward, beside titans-pytorch and between the two sides."""

import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import titans_pytorch
import torch
from flax import nnx
from jaxtyping import Float, Int

from experiments._run import RunFolder, run_script
from experiments.benchmarks._measure import (
    Job,
    jax_peak_bytes,
    ratio,
    time_interleaved,
    torch_peak_bytes,
)
from experiments.benchmarks._report import BenchmarkSettings, draw_bars, record
from jax_impl import memory as jax_side
from torch_impl import memory as torch_side


class Sizes(NamedTuple):
    batch: int
    tokens: int
    width: int
    hidden: int
    chunks: tuple[int, ...]  # the first is also timed at ten times the tokens


class Case(NamedTuple):
    x: Float[np.ndarray, "B T D"]
    chunk: int
    recompute: bool = False
    segment_ids: Int[np.ndarray, "B T"] | None = None


_FULL = Sizes(batch=2, tokens=1024, width=128, hidden=512, chunks=(64, 16))
_LARGE = Sizes(batch=8, tokens=1024, width=256, hidden=1024, chunks=(64,))
_QUICK = Sizes(batch=1, tokens=8, width=4, hidden=8, chunks=(4,))


@dataclass(frozen=True, kw_only=True)
class Settings(BenchmarkSettings):
    """Time a two-layer memory that refreshes its weights at each chunk."""

    out: Path = Path("runs/benchmarks/memory")
    """Folder for the results."""
    rounds: int = 9
    """How often each contender is timed."""


def main(settings: Settings) -> None:
    sizes = _QUICK if settings.quick else _LARGE if settings.large else _FULL
    folder = RunFolder(settings.out, settings)
    torch.manual_seed(settings.seed)
    rng = np.random.default_rng(settings.seed)
    x = rng.standard_normal((sizes.batch, 10 * sizes.tokens, sizes.width), np.float32)
    short, first = x[:, : sizes.tokens], sizes.chunks[0]
    base = f"chunk {first}"
    cases = {f"chunk {chunk}": Case(short, chunk) for chunk in sizes.chunks}
    cases |= {"ten times": Case(x, first), "ten times, recomputed": Case(x, first, True)}
    packed = {"documents of 8 chunks": 8 * first, "documents of 1 chunk": first}
    for name, length in packed.items():
        starts = rng.random(x.shape[:2]) < 1 / length
        cases[name] = Case(x, first, segment_ids=starts.cumsum(1, np.int32))
    jobs: dict[str, Job] = {}
    peaks, compiling = {}, {}
    for name, case in cases.items():
        if "torch" in settings.backends():
            jobs[f"torch, {name}"] = _torch_job(sizes, case)
            peaks[f"torch, {name}"] = torch_peak_bytes(jobs[f"torch, {name}"])
        if "torch" in settings.backends() and name.startswith("chunk"):
            jobs[f"titans-pytorch, {name}"] = _peer_job(sizes, case)
        if "jax" in settings.backends():
            jobs[f"jax, {name}"], peaks[f"jax, {name}"], compiling[name] = _jax_job(sizes, case)
    seconds, results = time_interleaved(jobs, settings.rounds), {}
    for backend in settings.backends():
        peer = "titans-pytorch" if backend == "torch" else "torch"
        ratios = {
            f"{name} / {peer}": ratio(seconds, f"{backend}, {name}", f"{peer}, {name}")
            for name in cases
            if f"{peer}, {name}" in seconds and name.startswith("chunk")
        }
        long, recomputed = f"{backend}, ten times", f"{backend}, ten times, recomputed"
        ratios["time at ten times the tokens"] = ratio(seconds, long, f"{backend}, {base}")
        ratios["time with recompute"] = ratio(seconds, recomputed, long)
        ratios["memory with recompute"] = peaks[recomputed] / peaks[long]
        for name in packed:
            ratios[f"{name} / one document"] = ratio(seconds, f"{backend}, {name}", long)
        if backend == "jax":
            ratios["compile time at ten times the tokens"] = (
                compiling["ten times"] / compiling[base]
            )
        own = {
            name: times
            for name, times in seconds.items()
            if name.startswith("jax") == (backend == "jax")
        }
        results[backend] = record(
            folder, backend, own, ratios, {k: v for k, v in peaks.items() if k in own}
        )
    folder.finish({"sizes": sizes._asdict()} | results, draw_bars(results, "seconds"))


def _torch_job(sizes: Sizes, case: Case) -> Job:
    layer = torch_side.NeuralMemory(
        sizes.width, hidden=sizes.hidden, chunk_size=case.chunk, recompute=case.recompute
    )
    return _with_backward(layer, case)


def _peer_job(sizes: Sizes, case: Case) -> Job:
    """A plain MLP, and `batch_size` equal to `chunk_size`, make it do the same work."""
    network = titans_pytorch.MemoryMLP(
        sizes.width, depth=2, expansion_factor=sizes.hidden / sizes.width
    )
    layer = titans_pytorch.NeuralMemory(
        sizes.width,
        chunk_size=case.chunk,
        batch_size=case.chunk,
        model=network,
        mem_model_norm_add_residual=False,
    )
    return _with_backward(layer, case)


def _with_backward(layer: torch.nn.Module, case: Case) -> Job:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = torch.tensor(case.x, device=device, requires_grad=True)
    leaves = [inputs, *layer.to(device).parameters()]
    ids = case.segment_ids
    options = {} if ids is None else {"segment_ids": torch.tensor(ids, device=device)}
    return lambda: torch.autograd.grad(
        layer(inputs, **options)[0].square().mean(), leaves, allow_unused=True
    )


def _jax_job(sizes: Sizes, case: Case) -> tuple[Job, int, float]:
    """Also its peak memory, and the seconds that it took to compile."""
    layer = jax_side.NeuralMemory(
        sizes.width,
        hidden=sizes.hidden,
        chunk_size=case.chunk,
        recompute=case.recompute,
        rngs=nnx.Rngs(0),
    )
    graph, params = nnx.split(layer)
    arguments = params, *jax.device_put((case.x, case.segment_ids))

    def loss(params: Any, inputs: Any, ids: Any) -> Any:
        return (nnx.merge(graph, params)(inputs, segment_ids=ids)[0] ** 2).mean()

    start = time.perf_counter()
    compiled = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*arguments).compile()
    return partial(compiled, *arguments), jax_peak_bytes(compiled), time.perf_counter() - start


if __name__ == "__main__":
    run_script(Settings, main)
