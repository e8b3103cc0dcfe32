"""The balancer from its definition: whole gradient vectors, no Gram matrix, and no solver."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from parity.twins.balance import problem
from parity.twins.balance.problem import RATE, SEED, SETTINGS, TERMS
from twinspec.balance import LossTerm

MAIN = "data"
Vectors = dict[str, np.ndarray]
Numbers = dict[str, float]
Gradients = dict[str, list[np.ndarray]]  # for each term, one array for each parameter


def train_by_hand(
    weighting: str, combiner: str, start: dict[str, Any], inputs: Any, targets: Any
) -> Any:
    """The final parameters, and each step's weights."""
    params = {name: value.clone().requires_grad_() for name, value in start.items()}
    weigher, history = Weigher(SETTINGS[weighting]), []
    for step, batch in enumerate(zip(inputs, targets, strict=True)):
        raw = problem.losses(params, batch[0], batch[1], torch.tanh)
        losses = {term.name: raw[term.name] / term.scale for term in TERMS}
        base = {term.name: b for term in TERMS if (b := _base_weight(term, step)) > 0}
        grads = {name: _gradient(losses[name], params) for name in base}
        weights = weigher.weigh(step, base, {k: v.item() for k, v in losses.items()}, grads)
        history.append([weights.get(term.name, 0.0) for term in TERMS])
        weighted = {name: weights[name] * np.concatenate(grads[name], axis=None) for name in base}
        direction = torch.from_numpy(combine(combiner, weighted, step))
        parts = direction.split([param.numel() for param in params.values()])
        for param, part in zip(params.values(), parts, strict=True):
            param.data -= RATE * part.view_as(param)
    final = {name: param.detach() for name, param in params.items()}
    return final, torch.tensor(history, dtype=torch.float64)


class Weigher:
    """For a main term that is always active, and losses that are never 0."""

    def __init__(self, settings: Any) -> None:
        self._settings = settings
        self._first: Numbers = {}
        self._previous: Numbers = {}
        self._kept: Numbers = {}

    def weigh(self, step: int, base: Numbers, losses: Numbers, grads: Gradients) -> Numbers:
        """`base` holds the active terms alone."""
        rules: dict[str, Callable[[], Numbers]] = {
            "fixed": lambda: base,
            "gradient_statistics": lambda: _gradient_statistics(base, grads),
            "relobralo_style": lambda: self._relobralo_style(step, base, losses),
            "relobralo": lambda: self._relobralo(step, base, losses),
            "annealing": lambda: self._annealing(step, base, grads),
        }
        weights = rules[self._settings.name]()
        self._first, self._previous = self._first or losses, losses
        return weights

    def _relobralo_style(self, step: int, base: Numbers, losses: Numbers) -> Numbers:
        keep, weights = self._settings.retention, dict(base)
        if step:
            shares = self._balance(
                base, losses, self._first if self._draw(step) else self._previous
            )
            for name, b in base.items():
                weights[name] = keep * self._kept.get(name, 0) + (1 - keep) * (b * shares[name])
        self._kept = weights
        return weights

    def _relobralo(self, step: int, base: Numbers, losses: Numbers) -> Numbers:
        keep, kept = self._settings.retention, self._kept
        if step:
            past = kept if self._draw(step) else self._balance(base, losses, self._first)
            for name, recent in self._balance(base, losses, self._previous).items():
                kept[name] = keep * past.get(name, 1) + (1 - keep) * recent
        return {name: b * kept.get(name, 1) for name, b in base.items()}

    def _annealing(self, step: int, base: Numbers, grads: Gradients) -> Numbers:
        kept = self._kept
        if step % 10 == 0:
            peak = max(abs(g).max() for g in grads[MAIN] if g.ndim == 2)
            for name in base.keys() - {MAIN}:
                old = kept.get(name, 1)
                mean = np.mean([abs(old * g).mean() for g in grads[name] if g.ndim == 2])
                kept[name] = 0.9 * old + 0.1 * peak / mean
        return {name: b * kept.get(name, 1) for name, b in base.items()}

    def _balance(self, base: Numbers, losses: Numbers, reference: Numbers) -> Numbers:
        temperature = self._settings.temperature
        powers = {k: math.exp(losses[k] / (temperature * abs(reference[k]))) for k in base}
        return {k: len(base) * power / sum(powers.values()) for k, power in powers.items()}

    def _draw(self, step: int) -> bool:
        """True with the probability `lookback`."""
        return bool(_bits(step, 0) // 2 < self._settings.lookback * 2**31)


def combine(combiner: str, named: Vectors, step: int) -> np.ndarray:
    grads = np.stack(list(named.values()))
    if combiner == "protect_main":
        grads = np.stack([_without_conflict(grad, named[MAIN]) for grad in grads])
    if combiner == "pcgrad":
        grads = np.stack([_after_surgery(grads, own, step) for own in range(len(grads))])
    if combiner == "upgrad":
        grads = np.stack([_nearest_in_dual_cone(grad, grads) for grad in grads]) / len(grads)
    if combiner == "config":
        direction = np.linalg.pinv(grads / np.linalg.norm(grads, axis=1, keepdims=True)).sum(axis=1)
        grads = np.outer(grads @ direction, direction) / (direction @ direction)
    return _shortest_in_hull(grads) if combiner == "mgda" else np.asarray(grads.sum(axis=0))


def _gradient(loss: torch.Tensor, params: dict[str, torch.Tensor]) -> list[np.ndarray]:
    return [g.numpy() for g in torch.autograd.grad(loss, list(params.values()), retain_graph=True)]


def _gradient_statistics(base: Numbers, grads: Gradients) -> Numbers:
    norms = {name: math.hypot(*np.concatenate(grads[name], axis=None)) for name in base}
    return {name: b * min(max(norms[MAIN] / norms[name], 0.05), 20) for name, b in base.items()}


def _base_weight(term: LossTerm, step: int) -> float:
    ramp = term.schedule
    if ramp is None:
        return term.weight
    if not ramp.start <= step < (ramp.end or math.inf):
        return 0.0
    return term.weight * (
        min(1, (step - ramp.start) / (ramp.full - ramp.start)) if ramp.full else 1
    )


def _bits(step: int, index: int) -> int:
    bits = 0
    for word in SEED // 2**32, SEED % 2**32, step, index:
        bits = ((bits ^ word) + 0x9E3779B9) % 2**32
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            bits = (bits ^ bits // 2**shift) * factor % 2**32
    return bits


def _without_conflict(grad: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray(grad - min(grad @ other, 0) / (other @ other) * other)


def _after_surgery(grads: np.ndarray, own: int, step: int) -> np.ndarray:
    grad: np.ndarray = grads[own]
    for other in sorted(range(len(grads)), key=lambda j: _bits(step, 1 + own * len(grads) + j)):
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
