"""The weightings from their papers. Those that learn do so by autograd and torch's own Adam."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from parity.twins.balance.problem import SEED

MAIN = "data"
Numbers = dict[str, float]
Gradients = dict[str, list[np.ndarray]]  # for each term, one array for each parameter


class ReferenceWeighting:
    """For a main term without a schedule, and losses that are never 0."""

    def __init__(self, settings: Any) -> None:
        self._settings = settings
        self._first: Numbers = {}
        self._previous: Numbers = {}
        self._factors: Numbers = {}
        self._history: list[Numbers] = []  # the active losses of every update
        self._absences: list[set[str]] = []  # likewise, the terms that lacked labels
        self._absent: Numbers = {}
        self._learned: dict[str, tuple[torch.Tensor, torch.optim.Adam]] = {}

    def weigh(
        self, step: int, base: Numbers, absent: Numbers, losses: Numbers, grads: Gradients
    ) -> Numbers:
        """`base` holds the terms that take part, and `absent` the base weights of those without labels."""
        self._absent = absent
        rules: dict[str, Callable[[], Numbers]] = {
            "fixed": lambda: base,
            "gradient_statistics": lambda: _gradient_statistics(base, grads),
            "relobralo_style": lambda: self._relobralo_style(step, base, losses),
            "relobralo": lambda: self._relobralo(step, base, losses),
            "annealing": lambda: self._annealing(step, base, grads),
            "gradient_norms": lambda: self._gradient_norms(step, base, grads),
            "gradnorm": lambda: self._gradnorm(base, losses, grads),
            "uncertainty": lambda: self._uncertainty(base, losses),
            "dwa": lambda: self._dwa(base),
            "custom": lambda: self._custom(base, losses, grads),
        }
        weights = rules[self._settings.name]()
        self._first, self._previous = losses | self._first, self._previous | losses
        self._history.append({name: losses[name] for name in base})
        self._absences.append(set(absent))
        return weights

    def _relobralo_style(self, step: int, base: Numbers, losses: Numbers) -> Numbers:
        retention, weights = self._settings.retention, dict(base)
        if self._history:
            shares = self._balance(
                base, losses, self._first if self._bernoulli(step) else self._previous
            )
            for name, b in base.items():
                weights[name] = retention * self._factors.get(name, 0) + (1 - retention) * (
                    b * shares[name]
                )
        old = self._factors if self._history else self._absent
        self._factors = weights | {name: old[name] for name in self._absent if name in old}
        return weights

    def _relobralo(self, step: int, base: Numbers, losses: Numbers) -> Numbers:
        retention, factors = self._settings.retention, self._factors
        if self._settings.fast_start and len(self._history) == 1:
            retention = 0
        if self._history:
            past = factors if self._bernoulli(step) else self._balance(base, losses, self._first)
            for name, recent in self._balance(base, losses, self._previous).items():
                factors[name] = retention * past.get(name, 1) + (1 - retention) * recent
        return {name: b * factors.get(name, 1) for name, b in base.items()}

    def _annealing(self, step: int, base: Numbers, grads: Gradients) -> Numbers:
        factors = self._factors
        if step % 10 == 0 and MAIN in base:
            peak = max(abs(g).max() for g in grads[MAIN] if g.ndim == 2)
            for name in base.keys() - {MAIN}:
                old = factors.get(name, 1)
                mean = np.mean([abs(old * g).mean() for g in grads[name] if g.ndim == 2])
                factors[name] = 0.9 * old + 0.1 * peak / mean
        return {name: b * factors.get(name, 1) for name, b in base.items()}

    def _gradient_norms(self, step: int, base: Numbers, grads: Gradients) -> Numbers:
        if step % self._settings.every == 0:
            total = sum(_norm(grads[name]) for name in base)
            for name in base:
                self._factors[name] = 0.9 * self._factors.get(name, 1) + 0.1 * total / _norm(
                    grads[name]
                )
        return {name: b * self._factors.get(name, 1) for name, b in base.items()}

    def _gradnorm(self, base: Numbers, losses: Numbers, grads: Gradients) -> Numbers:
        factors = torch.stack([self._variable(name, 1.0) for name in base])
        weights = {name: b * self._learned[name][0].item() for name, b in base.items()}
        if self._absent and len(base) == 1:
            return weights
        kept_mean = factors.mean().item() if self._absent else 1
        lengths = factors * factors.new_tensor([_norm(grads[name]) for name in base])
        progress = factors.new_tensor([losses[k] / (losses | self._first)[k] for k in base])
        targets = lengths.mean() * (progress / progress.mean()) ** 1.5
        self._descend((lengths - targets.detach()).abs().sum(), base)
        stepped = [self._learned[name][0].data.clamp_(min=1e-3) for name in base]
        mean = torch.stack(stepped).mean()
        for factor in stepped:
            factor *= kept_mean / mean
        return weights

    def _uncertainty(self, base: Numbers, losses: Numbers) -> Numbers:
        variances = {name: self._variable(name, 0.0).exp() for name in base}
        parts = [losses[name] / (2 * x) + x.sqrt().log() for name, x in variances.items()]
        self._descend(torch.stack(parts).sum(), base)
        return {name: b / (2 * variances[name].item()) for name, b in base.items()}

    def _dwa(self, base: Numbers) -> Numbers:
        every = self._settings.every
        ends, exponentials = range(every, len(self._history) + 1, every), {}
        for name in base:
            periods = [
                [x[name] for x in self._history[at - every : at] if name in x] for at in ends
            ]
            # A period in which a term had no labels does not count for it.
            pairs = zip(periods, ends, strict=True)
            found = [x for x, at in pairs if x or name not in self._absences[at - 1]][-2:]
            is_known = len(found) == 2 and all(found)
            exponentials[name] = math.exp(
                (np.mean(found[1]) / np.mean(found[0]) if is_known else 1) / 2
            )
        return {
            k: b * len(base) * exponentials[k] / sum(exponentials.values()) for k, b in base.items()
        }

    def _custom(self, base: Numbers, losses: Numbers, grads: Gradients) -> Numbers:
        """For a function that treats each term alone."""
        for name in base:
            inputs = SimpleNamespace(
                losses=losses[name],
                first=(losses | self._first)[name],
                previous=(losses | self._previous)[name],
                factors=self._factors.get(name, 1),
                grad_norms=_norm(grads[name]),
            )
            self._factors[name] = self._settings.function(inputs)
        return {name: b * self._factors[name] for name, b in base.items()}

    def _variable(self, name: str, start: float) -> torch.Tensor:
        if name not in self._learned:
            variable = torch.tensor(start, dtype=torch.float64, requires_grad=True)
            self._learned[name] = (
                variable,
                torch.optim.Adam([variable], self._settings.lr, eps=1e-300),
            )
        return self._learned[name][0]

    def _descend(self, loss: torch.Tensor, base: Numbers) -> None:
        torch.autograd.backward(loss)
        for name in base:
            self._learned[name][1].step()
            self._learned[name][1].zero_grad()

    def _balance(self, base: Numbers, losses: Numbers, reference: Numbers) -> Numbers:
        temperature = self._settings.temperature
        reference = losses | reference
        exponentials = {k: math.exp(losses[k] / (temperature * abs(reference[k]))) for k in base}
        return {
            k: len(base) * exponential / sum(exponentials.values())
            for k, exponential in exponentials.items()
        }

    def _bernoulli(self, step: int) -> bool:
        """True with the probability `lookback`."""
        return bool(random_bits(step, 0) // 2 < self._settings.lookback * 2**31)


def _gradient_statistics(base: Numbers, grads: Gradients) -> Numbers:
    if MAIN not in base:
        return base
    norms = {name: _norm(grads[name]) for name in base}
    return {name: b * min(max(norms[MAIN] / norms[name], 0.05), 20) for name, b in base.items()}


def random_bits(step: int, index: int) -> int:
    bits = 0
    for word in SEED // 2**32, SEED % 2**32, step, index:
        bits = ((bits ^ word) + 0x9E3779B9) % 2**32
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
            bits = (bits ^ bits // 2**shift) * factor % 2**32
    return bits


def _norm(parts: list[np.ndarray]) -> float:
    return math.hypot(*np.concatenate(parts, axis=None))
