"""The balancer's jobs on five heads that share a trunk, beside a plain step and TorchJD."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor, nn
from torchjd import aggregation, autogram, autojac

from experiments.benchmarks._measure import Job
from jax_impl import balance as jax_side
from torch_impl.balance import COMBINERS, Balancer, LossTerm

_DEPTH, _OUTPUTS = 4, 10
_TERMS = [LossTerm(f"head {index}", main=index == 0) for index in range(5)]
_NAMES = [term.name for term in _TERMS]
PEERS = {
    "sum": aggregation.Sum,
    "pcgrad": aggregation.PCGrad,
    "upgrad": aggregation.UPGrad,
    "config": aggregation.ConFIG,
    "mgda": aggregation.MGDA,
}
_GRAM_PEERS = {
    "pcgrad": aggregation.PCGradWeighting,
    "upgrad": aggregation.UPGradWeighting,
    "mgda": aggregation.MGDAWeighting,
}


def torch_jobs(rng: np.random.Generator, width: int, rows: int) -> dict[str, Job]:
    """All compare the trunk's gradients alone, and give the heads the sum."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = (layer for _ in range(_DEPTH) for layer in (nn.Linear(width, width), nn.ReLU()))
    heads = nn.ModuleList(nn.Linear(width, _OUTPUTS) for _ in _TERMS)
    model: Any = nn.ModuleDict({"trunk": nn.Sequential(*layers), "heads": heads}).to(device)
    hooked = copy.deepcopy(model)  # the engine's hooks would slow the others down
    engine = autogram.Engine(hooked.trunk, batch_dim=None)
    x, targets = (torch.tensor(array, device=device) for array in _data(rng, width, rows))

    def step(model: Any, backward: Callable[[list[Tensor], Tensor], object]) -> Any:
        model.zero_grad()
        hidden = model.trunk(x)
        pairs = zip(model.heads, targets, strict=True)
        backward([(head(hidden) - target).square().mean() for head, target in pairs], hidden)
        return [param.grad for param in model.parameters()]

    def ours(balancer: Balancer, at_features: bool, losses: list[Tensor], hidden: Tensor) -> None:
        where: Any = {"features": hidden} if at_features else {"shared": model.trunk}
        balancer.backward(dict(zip(_NAMES, losses, strict=True)), model, step=0, **where)

    def by_jacobian(
        aggregator: Any, chunk: int | None, by_parts: bool, losses: list[Tensor], hidden: Tensor
    ) -> None:
        shared, own = list(model.trunk.parameters()), [list(x.parameters()) for x in heads]
        autojac.mtl_backward(
            losses, hidden, tasks_params=own, shared_params=shared, parallel_chunk_size=chunk
        )
        autojac.jac_to_grad(shared, aggregator, optimize_gramian_computation=by_parts)

    def by_gramian(weighting: Any, losses: list[Tensor], _: Tensor) -> None:
        stacked = torch.stack(losses)
        torch.autograd.backward(stacked, weighting(engine.compute_gramian(stacked)))

    jobs = {"plain": partial(step, model, lambda losses, _: torch.stack(losses).sum().backward())}
    for name in COMBINERS:
        for suffix, at_features in ("", False), (" at features", True):
            backward = partial(ours, Balancer(_TERMS, combiner=name), at_features)
            jobs[name + suffix] = partial(step, model, backward)
    for name, chunk, by_parts in peer_settings():
        if name == "config" and device == "cuda":
            continue  # cuSOLVER refuses its pseudo-inverse of gradients this long.
        backward = partial(by_jacobian, PEERS[name](), chunk, by_parts)
        jobs[f"TorchJD {name}, chunk {chunk}, Gram by parts {by_parts}"] = partial(
            step, model, backward
        )
    for name, weighting in _GRAM_PEERS.items():
        jobs[f"TorchJD {name}, Gramian engine"] = partial(
            step, hooked, partial(by_gramian, weighting())
        )
    return dict(jobs)


def peer_settings() -> list[tuple[str, int | None, bool]]:
    """An aggregator, a chunk size, and whether to take the Gram matrix by parts, if it has one."""
    return [
        (name, chunk, by_parts)
        for name in PEERS
        for chunk in (None, 1)
        for by_parts in (False, True)[: 1 + (name in _GRAM_PEERS)]
    ]


def jax_jobs(rng: np.random.Generator, width: int, rows: int) -> dict[str, Job]:
    def layer(outputs: int) -> tuple[np.ndarray, np.ndarray]:
        matrix = rng.standard_normal((width, outputs), np.float32) / width**0.5
        return matrix, np.zeros(outputs, np.float32)

    def trunk(params: Any, x: Any, _: Any) -> Any:
        for matrix, bias in params["trunk"]:
            x = jax.nn.relu(x @ matrix + bias)
        return x

    def heads(params: Any, hidden: Any, _: Any, targets: Any) -> dict[str, Any]:
        each = zip(_NAMES, params["heads"], targets, strict=True)
        return {name: ((hidden @ w + b - target) ** 2).mean() for name, (w, b), target in each}

    def losses(params: Any, *data: Any) -> dict[str, Any]:
        return heads(params, trunk(params, *data), *data)

    def plain(params: Any, *data: Any) -> Any:
        return jax.value_and_grad(lambda params: sum(losses(params, *data).values()))(params)

    start = {
        "trunk": [layer(width) for _ in range(_DEPTH)],
        "heads": [layer(_OUTPUTS) for _ in _TERMS],
    }
    params, data = jax.device_put((start, _data(rng, width, rows)))
    jobs: dict[str, Job] = {"plain": partial(jax.jit(plain), params, *data)}
    for name in COMBINERS:
        balancer = jax_side.Balancer(_TERMS, combiner=name)
        ways = {
            name: partial(balancer.grad, losses, shared={"trunk": True, "heads": False}),
            f"{name} at features": partial(balancer.grad, heads, features=trunk),
        }
        for label, way in ways.items():
            jobs[label] = partial(jax.jit(way), params, balancer.init(), *data, step=0)
    return jobs


def _data(rng: np.random.Generator, width: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    shapes = (rows, width), (len(_TERMS), rows, _OUTPUTS)
    inputs, targets = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return inputs, targets
