"""The balancer from its definition: whole gradient vectors, no Gram matrix, and no solver."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from parity.twins.balance import problem
from parity.twins.balance.problem import LEARNING_RATE, SETTINGS, TERMS
from parity.twins.balance.reference_weightings import MAIN, ReferenceWeighting, random_bits
from twinspec.balance import LossTerm

Vectors = dict[str, np.ndarray]


def train_by_hand(
    weighting: str,
    combiner: str,
    at_features: bool,
    start: dict[str, Any],
    inputs: Any,
    targets: Any,
) -> Any:
    """The final parameters, and each step's weights and weighted loss."""
    params = {name: value.clone().requires_grad_() for name, value in start.items()}
    weighting_state, history = ReferenceWeighting(SETTINGS[weighting]), []
    last: dict[str, float] = {}
    for step, batch in enumerate(zip(inputs, targets, strict=True)):
        hidden = problem.trunk(params, batch[0], None, torch.tanh)
        given = hidden.detach().requires_grad_() if at_features else hidden
        raw = problem.heads(params, given, *batch)
        losses = {t.name: raw[t.name].value / t.scale for t in TERMS if raw[t.name].present}
        scheduled = {term.name: b for term in TERMS if (b := _base_weight(term, step)) > 0}
        base = {name: b for name, b in scheduled.items() if name in losses}
        absent = {name: b for name, b in scheduled.items() if name not in losses}
        compared = [given] if at_features else list(params.values())
        grads = {name: _gradient(loss, compared) for name, loss in losses.items()}
        if problem.updates(step) and base:
            values = {name: loss.item() for name, loss in losses.items()}
            kept = {name: last.get(name, b) for name, b in absent.items()}
            last = weighting_state.weigh(step, base, absent, values, grads) | kept
        weights = {name: w for name, w in (last or base).items() if name in losses}
        if not (weights and base):
            history.append([0.0] * (len(TERMS) + 1))
            continue
        total = torch.stack([weight * losses[name] for name, weight in weights.items()]).sum()
        history.append([*(weights.get(term.name, 0.0) for term in TERMS), total.item()])
        weighted = {name: w * np.concatenate(grads[name], axis=None) for name, w in weights.items()}
        direction = torch.from_numpy(combine(combiner, weighted, step))
        if at_features:  # the heads get the weighted sum, and the trunk the combination
            whole = _gradient(total + hidden.flatten() @ direction, list(params.values()))
            direction = torch.from_numpy(np.concatenate(whole, axis=None))
        parts = direction.split([param.numel() for param in params.values()])
        for param, part in zip(params.values(), parts, strict=True):
            param.data -= LEARNING_RATE * part.view_as(param)
    final = {name: param.detach() for name, param in params.items()}
    return final, torch.tensor(history, dtype=torch.float64)


def combine(combiner: str, named: Vectors, step: int) -> np.ndarray:
    grads = np.stack(list(named.values()))
    if combiner == "protect_main" and MAIN in named:
        grads = np.stack([_without_conflict(grad, named[MAIN]) for grad in grads])
    if combiner == "pcgrad":
        grads = np.stack([_after_surgery(grads, own, step) for own in range(len(grads))])
    if combiner == "upgrad":
        grads = np.stack([_nearest_in_dual_cone(grad, grads) for grad in grads]) / len(grads)
    if combiner == "config":
        direction = np.linalg.pinv(grads / np.linalg.norm(grads, axis=1, keepdims=True)).sum(axis=1)
        grads = np.outer(grads @ direction, direction) / (direction @ direction)
    return _shortest_in_hull(grads) if combiner == "mgda" else np.asarray(grads.sum(axis=0))


def _gradient(loss: torch.Tensor, inputs: list[torch.Tensor]) -> list[np.ndarray]:
    return [g.numpy() for g in torch.autograd.grad(loss, inputs, retain_graph=True)]


def _base_weight(term: LossTerm, step: int) -> float:
    ramp = term.schedule
    if ramp is None:
        return term.weight
    if callable(ramp):
        return float(term.weight * ramp(step))
    if not ramp.start <= step < (ramp.end or math.inf):
        return 0.0
    return term.weight * (
        min(1, (step - ramp.start) / (ramp.full - ramp.start)) if ramp.full else 1
    )


def _without_conflict(grad: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray(grad - min(grad @ other, 0) / (other @ other) * other)


def _after_surgery(grads: np.ndarray, own: int, step: int) -> np.ndarray:
    grad: np.ndarray = grads[own]
    for other in sorted(
        range(len(grads)), key=lambda j: random_bits(step, 1 + own * len(grads) + j)
    ):
        grad = grad if other == own else _without_conflict(grad, grads[other])
    return grad


def _subsets(grads: np.ndarray) -> Iterator[np.ndarray]:
    for size in range(1, len(grads) + 1):
        yield from map(np.stack, itertools.combinations(grads, size))


def _nearest_in_dual_cone(grad: np.ndarray, grads: np.ndarray) -> np.ndarray:
    """Tries each face of the cone."""
    candidates = [grad] + [grad - np.linalg.pinv(face) @ face @ grad for face in _subsets(grads)]
    slack = 1e-12 * np.linalg.norm(grad) * np.linalg.norm(grads, axis=1)
    inside = (point for point in candidates if (grads @ point >= -slack).all())
    return np.asarray(min(inside, key=lambda point: float(np.linalg.norm(point - grad))))


def _shortest_in_hull(grads: np.ndarray) -> np.ndarray:
    """Tries each face of the hull."""
    candidates = []
    for corner, *others in _subsets(grads):
        edges = np.reshape(others, (-1, len(corner))) - corner
        shares = -corner @ np.linalg.pinv(edges)
        if (shares >= 0).all() and shares.sum() <= 1:
            candidates.append(corner + shares @ edges)
    return np.asarray(min(candidates, key=lambda point: float(np.linalg.norm(point))))
