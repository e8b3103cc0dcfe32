"""Times one step of slab AdamW, with and without statistics, beside the frameworks' own AdamW."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import torch
from numpy.typing import NDArray

from experiments._run import RunFolder, run_script
from experiments.benchmarks._measure import Job, ratio, time_interleaved, torch_peak_bytes
from experiments.benchmarks._report import BenchmarkSettings, draw_bars, record
from jax_impl.optim import slab_adamw, step_stats
from torch_impl.optim import SlabAdamW, StatsRecorder

Arrays = dict[str, NDArray[np.float32]]

_RATIOS = {
    "torch": [
        ("with statistics", "default AdamW"),
        ("with statistics", "fused AdamW"),
        ("plain", "fused AdamW"),
        ("recorder around default AdamW", "default AdamW"),
    ],
    "jax": [
        ("with statistics", "optax adamw"),
        ("plain", "optax adamw"),
        ("with statistics, donated", "optax adamw, donated"),
        ("plain, donated", "optax adamw, donated"),
    ],
}


@dataclass(frozen=True, kw_only=True)
class Settings(BenchmarkSettings):
    """Time slab AdamW on the 76M parameters of a transformer with 24 blocks."""

    out: Path = Path("runs/benchmarks/slab_adamw")
    """Folder for the results."""


def main(settings: Settings) -> None:
    folder = RunFolder(settings.out, settings)
    rng = np.random.default_rng(settings.seed)
    shapes = transformer_shapes(
        *((2, 16) if settings.quick else (24, 1024 if settings.large else 512))
    )
    weights, grads = (
        {name: 0.02 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for _ in range(2)
    )
    results: dict[str, Any] = {}
    for backend in settings.backends():
        jobs = {"torch": _torch_jobs, "jax": _jax_jobs}[backend](weights, grads)
        seconds = time_interleaved(jobs, settings.rounds)
        ratios = {f"{ours} / {peer}": ratio(seconds, ours, peer) for ours, peer in _RATIOS[backend]}
        if backend == "torch":
            largest = max(array.nbytes for array in weights.values())
            ratios["extra memory / largest tensor"] = (
                torch_peak_bytes(jobs["with statistics"]) / largest
            )
        results[backend] = record(folder, backend, seconds, ratios)
    size = {"parameters": sum(array.size for array in weights.values())}
    folder.finish(size | results, draw_bars(results, "seconds"))


def transformer_shapes(blocks: int, width: int) -> dict[str, tuple[int, ...]]:
    layers = {"attn.qkv": (3, 1), "attn.out": (1, 1), "mlp.up": (4, 1), "mlp.down": (1, 4)}
    shapes: dict[str, tuple[int, ...]] = {"embed.weight": (2 * width, width)}
    for block in range(blocks):
        for name, (rows, columns) in layers.items():
            shapes[f"blocks.{block}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"blocks.{block}.{name}.bias"] = (rows * width,)
        shapes |= {
            f"blocks.{block}.norm{n}.{kind}": (width,)
            for n in (1, 2)
            for kind in ("weight", "bias")
        }
    return shapes


def _torch_jobs(weights: Arrays, grads: Arrays) -> dict[str, Job]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    params = {
        name: torch.tensor(array, device=device, requires_grad=True)
        for name, array in weights.items()
    }
    for name, param in params.items():
        param.grad = torch.tensor(grads[name], device=device)
    ours = SlabAdamW(params)
    default = torch.optim.AdamW(params.values())
    recorder = StatsRecorder(params)

    def recorded() -> None:
        with recorder:
            default.step()

    return {
        "default AdamW": default.step,
        "with statistics": ours.step_with_stats,
        "fused AdamW": torch.optim.AdamW(params.values(), fused=True).step,
        "plain": ours.step,
        "recorder around default AdamW": recorded,
    }


def _jax_jobs(weights: Arrays, grads: Arrays) -> dict[str, Job]:
    gradients = jax.device_put(grads)

    def job(tx: Any, with_stats: bool, donate: bool) -> Job:
        @partial(jax.jit, donate_argnums=(0, 1) if donate else ())
        def step(params: Any, state: Any, grads: Any) -> Any:
            updates, state = tx.update(grads, state, params)
            stats = step_stats(params, grads, updates) if with_stats else None
            return optax.apply_updates(params, updates), state, stats

        params = jax.tree.map(jax.numpy.array, weights)
        carry = [params, tx.init(params)]

        def run() -> Any:
            *carry[:], stats = step(*carry, gradients)
            return carry, stats and stats.flatten()

        return run

    contenders = {
        "optax adamw": (optax.adamw(3e-4), False),
        "with statistics": (slab_adamw(weights), True),
        "plain": (slab_adamw(weights), False),
    }
    return {
        name + (", donated" if donate else ""): job(tx, with_stats, donate)
        for donate in (False, True)
        for name, (tx, with_stats) in contenders.items()
    }


if __name__ == "__main__":
    run_script(Settings, main)
