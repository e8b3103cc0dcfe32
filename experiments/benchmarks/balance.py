"""Times five losses with each combiner, beside a plain step and TorchJD: apart, and on one trunk."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from torchjd import autojac

from experiments._run import RunFolder, run_script
from experiments.benchmarks import _trunk
from experiments.benchmarks._measure import Job, ratio, time_interleaved
from experiments.benchmarks._report import BenchmarkSettings, Seconds, draw_bars, fastest, record
from experiments.helmholtz import _jax_run, _torch_run
from experiments.helmholtz._problem import (
    POINTS,
    WIDTHS,
    Batches,
    Layers,
    draw_batches,
    initial_layers,
)
from jax_impl import balance as jax_side
from torch_impl.balance import COMBINERS, Balancer, LossTerm


class Size(NamedTuple):
    widths: tuple[int, ...]
    points: int
    steps: int  # in one timing


_SIZES = {"small": Size(WIDTHS, POINTS, 10), "large": Size((2, 128, 128, 128, 128, 1), 1024, 1)}
_QUICK = {"small": Size((2, 4, 1), 4, 1)}
_NAMES = ("residual", "left", "right", "bottom", "top")
_TERMS = [LossTerm(name, main=name == "residual") for name in _NAMES]
_TRUNK, _LARGE_TRUNK, _QUICK_TRUNK = (512, 1024), (4096, 8192), (4, 4)  # width and rows


@dataclass(frozen=True, kw_only=True)
class Settings(BenchmarkSettings):
    """Time forward and backward of five physics-informed losses, and of five heads on a trunk."""

    out: Path = Path("runs/benchmarks/balance")
    """Folder for the results."""


def main(settings: Settings) -> None:
    folder = RunFolder(settings.out, settings)
    rng = np.random.default_rng(settings.seed)
    results = {}
    for backend in settings.backends():
        seconds: Seconds = {}
        ratios: dict[str, float] = {}
        cases = {}
        # On a GPU, the physics-informed networks would time little but launches and compiling.
        for label, size in (_QUICK if settings.quick else {} if settings.large else _SIZES).items():
            batch = Batches(*(x[0] for x in next(draw_batches(rng, 1, 1, size.points))))
            make = {"torch": torch_jobs, "jax": jax_jobs}[backend]
            cases[label] = make(initial_layers(rng, size.widths), batch), size.steps
        make_trunk = {"torch": _trunk.torch_jobs, "jax": _trunk.jax_jobs}[backend]
        trunk = _QUICK_TRUNK if settings.quick else _LARGE_TRUNK if settings.large else _TRUNK
        # XLA's first call after another job faults its scratch memory in, which a loop does once.
        cases["trunk"] = make_trunk(rng, *trunk), 5 if backend == "jax" else 1
        for label, (jobs, steps) in cases.items():
            found = time_interleaved(jobs, settings.rounds, steps)
            seconds |= {f"{label}, {name}": times for name, times in found.items()}
            ratios |= {f"{label}, {name}": value for name, value in _ratios(found).items()}
        results[backend] = record(folder, backend, seconds, ratios)
    folder.finish(results, draw_bars(results, "ratios"))


def _ratios(seconds: Seconds) -> dict[str, float]:
    ours = (name for name in seconds if name != "plain" and not name.startswith("TorchJD"))
    ratios = {f"{name} / plain": ratio(seconds, name, "plain") for name in ours}
    for name in COMBINERS:
        peer = f"TorchJD {name if name in _trunk.PEERS else 'pcgrad'}"
        if any(job.startswith(peer) for job in seconds):
            ratios[f"{name} / fastest TorchJD"] = ratio(seconds, name, fastest(seconds, peer))
    return ratios


def torch_jobs(start: Layers, batch: Batches) -> dict[str, Job]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = [
        [torch.tensor(x, device=device, requires_grad=True) for x in layer] for layer in start
    ]
    params = list(itertools.chain(*network))
    inside, source, edges = (torch.tensor(array, device=device) for array in batch[1:])

    def step(backward: Callable[[list[torch.Tensor]], object]) -> Any:
        for param in params:
            param.grad = None
        boundaries = [_torch_run.field(network, edge).square().mean() for edge in edges]
        backward([_torch_run.residual_loss(network, inside, source), *boundaries])
        return [param.grad for param in params]

    def ours(balancer: Balancer, losses: list[torch.Tensor]) -> None:
        balancer.backward(dict(zip(_NAMES, losses, strict=True)), params, step=0)

    def peer(
        aggregator: Any, chunk: int | None, by_parts: bool, losses: list[torch.Tensor]
    ) -> None:
        autojac.backward(losses, inputs=params, parallel_chunk_size=chunk)
        autojac.jac_to_grad(params, aggregator, optimize_gramian_computation=by_parts)

    ways: dict[str, Callable[[list[torch.Tensor]], object]] = {
        "plain": lambda losses: torch.autograd.backward(sum(losses[1:], losses[0]), inputs=params),
        "one backward each": lambda losses: [torch.autograd.grad(loss, params) for loss in losses],
    }
    ways |= {name: partial(ours, Balancer(_TERMS, combiner=name)) for name in COMBINERS}
    for name, chunk, by_parts in _trunk.peer_settings():
        ways[f"TorchJD {name}, chunk {chunk}, Gram by parts {by_parts}"] = partial(
            peer, _trunk.PEERS[name](), chunk, by_parts
        )
    return {name: partial(step, backward) for name, backward in ways.items()}


def jax_jobs(start: Layers, batch: Batches) -> dict[str, Job]:
    def losses(network: Any, batch: Any) -> dict[str, Any]:
        boundaries = [(_jax_run.field(network, edge) ** 2).mean() for edge in batch.edges]
        return dict(
            zip(
                _NAMES,
                [_jax_run.residual_loss(network, batch.inside, batch.source), *boundaries],
                strict=True,
            )
        )

    def plain(network: Any, batch: Any) -> Any:
        return jax.value_and_grad(lambda network: sum(losses(network, batch).values()))(network)

    def ours(balancer: jax_side.Balancer, network: Any, state: Any, batch: Any) -> Any:
        return balancer.grad(losses, network, state, batch, step=batch.steps)

    network, data = jax.device_put((start, batch))
    jobs: dict[str, Job] = {"plain": partial(jax.jit(plain), network, data)}
    for name in COMBINERS:
        balancer = jax_side.Balancer(_TERMS, combiner=name)
        jobs[name] = partial(jax.jit(partial(ours, balancer)), network, balancer.init(), data)
    return jobs


if __name__ == "__main__":
    run_script(Settings, main)
