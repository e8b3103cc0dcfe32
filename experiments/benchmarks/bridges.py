"""Times `as_torch` and `as_jax` beside their peers, and the bucket loss through each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import torch
from torch import Tensor

import parity
from experiments._run import RunFolder, run_script
from experiments.benchmarks._measure import Job, ratio, time_interleaved
from experiments.benchmarks._report import BenchmarkSettings, Seconds, draw_bars, fastest, record
from experiments.benchmarks.bucket_loss._problem import (
    FULL,
    QUICK,
    Batch,
    Weights,
    make_batches,
    make_weights,
)
from jax_impl import distill as jax_side
from torch_impl import distill as torch_side

# The elements of each argument, and the calls in one timing.
_SIZES = {"small": (64, 200), "large": (1 << 22, 3)}
_QUICK_SIZES = {"small": (4, 1)}
_MEMORY_ELEMENTS, _MEMORY_CALLS = 1 << 18, 1000


@dataclass(frozen=True, kw_only=True)
class Settings(BenchmarkSettings):
    """Time a crossing. The backend is the caller's: torch for as_torch, and jax for as_jax."""

    out: Path = Path("runs/benchmarks/bridges")
    """Folder for the results."""


def main(settings: Settings) -> None:
    folder, rng = RunFolder(settings.out, settings), np.random.default_rng(settings.seed)
    results = {}
    for backend in settings.backends():
        make_jobs = partial(torch_jobs if backend == "torch" else jax_jobs, rng)
        growth = _memory_growth(make_jobs(_MEMORY_ELEMENTS, False)["both passes"], settings.quick)
        seconds: Seconds = {}
        ratios: dict[str, float] = {}
        for size, (elements, calls) in (_QUICK_SIZES if settings.quick else _SIZES).items():
            # A peer takes minutes to build itself.
            jobs = make_jobs(elements, not (settings.quick or settings.large))
            found = time_interleaved(jobs, settings.rounds, calls)
            seconds |= {f"{size}, {name}": times for name, times in found.items()}
            for name in (name for name in jobs if any(x.startswith(f"{name}: ") for x in jobs)):
                peer = fastest(found, f"{name}: ")
                ratios[f"{size}, {name} / fastest peer"] = ratio(found, name, peer)
        sizes = (
            QUICK if settings.quick else FULL._replace(positions=8192) if settings.large else FULL
        )
        problem = make_weights(sizes, rng), make_batches(sizes, rng)["bucket"]
        seconds |= time_interleaved(bucket_jobs(backend, *problem), min(settings.rounds, 7))
        ratios["bucket loss / native"] = ratio(seconds, "bridged loss", "native loss")
        results[backend] = record(folder, backend, seconds, ratios) | {"growth_mib": growth}
        print(f"The process grew by {growth:.1f} MiB over the calls that followed the warm-up.")
    folder.finish(results, draw_bars(results, "ratios"))


def torch_jobs(rng: np.random.Generator, elements: int, with_peers: bool) -> dict[str, Job]:
    """A peer's job is named as ours, with its own name after a colon."""
    w, x, seed = (_tensor(array) for array in _arrays(rng, elements))

    def layer(w: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.tanh(x * w)

    def both_passes(fn: Callable[[Tensor], Tensor], w: Tensor) -> Any:
        return torch.autograd.grad(fn(x), (w, x), seed)

    def passes(fn: Callable[[Tensor], Tensor], w: Tensor, suffix: str) -> dict[str, Job]:
        forward = partial(torch.no_grad()(fn), x)
        return {f"forward{suffix}": forward, f"both passes{suffix}": partial(both_passes, fn, w)}

    w.requires_grad_(), x.requires_grad_()
    jobs: dict[str, Job] = {}
    layers: dict[str, Any] = {"": jax.jit(layer), ", no jit": layer}
    for label, fn in layers.items():
        jobs |= passes(partial(parity.as_torch(fn), w), w, label)
        if with_peers:
            from torch_jax_interop import WrappedJaxFunction

            peer: Any = WrappedJaxFunction(fn, jnp.asarray(w.numpy(force=True)))
            jobs |= passes(peer, peer.params[0], f"{label}: torch-jax-interop")
    return jobs


def jax_jobs(rng: np.random.Generator, elements: int, with_peers: bool) -> dict[str, Job]:
    w, x, seed = map(jnp.asarray, _arrays(rng, elements))

    def layer(w: Tensor, x: Tensor) -> Tensor:
        return torch.tanh(x * w)

    def both_passes(fn: Callable[..., jax.Array], w: jax.Array, x: jax.Array, seed: Any) -> Any:
        y, pull = jax.vjp(fn, w, x)
        return y, pull(seed)

    bridges = {"": parity.as_jax(layer)}
    if with_peers:
        from wrap_torch2jax import torch2jax

        examples = [_tensor(np.zeros(elements, np.float32))] * 2
        for functional in True, False:
            peer = torch2jax(layer, *examples, depth=1, use_torch_vjp=functional)
            bridges[f": wrap-torch2jax, use_torch_vjp={functional}"] = peer
    jobs: dict[str, Job] = {}
    transforms: dict[str, Any] = {"": jax.jit, ", no jit": partial}
    for suffix, fn in bridges.items():
        for label, transform in transforms.items():
            jobs[f"forward{label}{suffix}"] = partial(transform(fn), w, x)
            step = transform(partial(both_passes, fn))
            jobs[f"both passes{label}{suffix}"] = partial(step, w, x, seed)
    return jobs


def bucket_jobs(backend: str, weights: Weights, batch: Batch) -> dict[str, Job]:
    """The other side's loss with a frozen head: in its own framework, and through the bridge."""
    head, embed, proj = weights
    trained, rest = (batch.hidden, embed, proj), (head, batch._replace(hidden=None))
    tensors = jax.tree.map(_tensor, (trained, rest))
    variables = [tensor.requires_grad_() for tensor in tensors[0]]

    def in_torch(fn: Callable[..., Any]) -> Any:
        loss = fn(variables, tensors[1]).loss
        return loss, torch.autograd.grad(loss, variables)

    def in_jax(fn: Callable[..., Any]) -> Job:
        step = jax.jit(jax.value_and_grad(lambda *args: fn(*args).loss))
        return partial(step, *jax.device_put((trained, rest)))

    if backend == "torch":
        fn = partial(_bucket_loss, jax_side)
        bridged = partial(in_torch, parity.as_torch(fn, jit=True))
        return {"native loss": in_jax(fn), "bridged loss": bridged}
    fn = partial(_bucket_loss, torch_side)
    return {"native loss": partial(in_torch, fn), "bridged loss": in_jax(parity.as_jax(fn))}


def _bucket_loss(side: Any, trained: Any, rest: Any) -> Any:
    (hidden, embed, proj), (head, batch) = trained, rest
    teacher = side.TeacherTopK(batch.ids, batch.logp, batch.tail_mass)
    markov = side.MarkovBias(embed, proj, batch.previous)
    return side.bucket_loss(hidden, head, teacher, markov=markov, mask=batch.mask)


def _tensor(array: np.ndarray) -> Tensor:
    return torch.tensor(array, device="cuda" if torch.cuda.is_available() else "cpu")


def _arrays(rng: np.random.Generator, elements: int) -> list[np.ndarray]:
    return list(rng.standard_normal((3, elements), np.float32))


def _memory_growth(job: Job, quick: bool) -> float:
    """In MiB of resident memory. Each argument of the job has 1."""
    sizes = []
    for calls in (1, 1) if quick else (_MEMORY_CALLS // 10, _MEMORY_CALLS):
        for _ in range(calls):
            jax.block_until_ready(job())
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    return float(sizes[1] - sizes[0])


if __name__ == "__main__":
    run_script(Settings, main)
