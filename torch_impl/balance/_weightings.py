"""Each term's weight, and what the balancer remembers. The formulas are with the settings.

For so few numbers, plain floats are several times as fast as arrays.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_impl.balance._draws import coin
from twinspec.balance import (
    EMA_DECAY,
    Annealing,
    BalancerState,
    Fixed,
    GradientStatistics,
    Ramp,
    ReLoBRaLo,
    ReLoBRaLoStyle,
    Weighting,
)

Vector = list[float]  # a number for each term


class Evidence(NamedTuple):
    """What a weighting may read. The last three are there only at steps that read gradients.

    Attributes:
        base: `b`, which is 0 for an inactive term.
        losses: `L`, which is NaN for an absent term.
        norms: `norm(g)`.
        peaks: `max|g|` over the weight matrices.
        means: The mean over the weight matrices of `mean|g|`.
    """

    seed: int
    step: int
    main: int
    base: Vector
    losses: Vector
    norms: Any = None
    peaks: Any = None
    means: Any = None

    def auxiliaries(self) -> list[int]:
        """The active ones."""
        return [term for term, base in enumerate(self.base) if base and term != self.main]


def activation(ramp: Ramp | None, step: int) -> float:
    if ramp is None:
        return 1.0
    if step < ramp.start or (ramp.end is not None and step >= ramp.end):
        return 0.0
    if ramp.full is None or step >= ramp.full:
        return 1.0
    return (step - ramp.start) / (ramp.full - ramp.start)


def weigh(weighting: Weighting, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    """The weights, and the next `state.carried`."""
    return _RULES[weighting.name](weighting, state, now)


def remember(state: BalancerState, losses: Vector, carried: Vector) -> BalancerState:
    first, previous, ema, seen = map(list, (state.first, state.previous, state.ema, state.seen))
    for term, loss in enumerate(losses):
        if math.isfinite(loss):
            first[term] = first[term] or loss
            previous[term] = loss or previous[term]
            ema[term] = _blend(ema[term], loss, EMA_DECAY) if seen[term] else loss
            seen[term] = True
    return BalancerState(state.calls + 1, first, previous, ema, carried, seen)


def times(left: Vector, right: Vector) -> Vector:
    return [a * b for a, b in zip(left, right, strict=True)]


def _fixed(_: Fixed, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    return now.base, state.carried


def _gradient_statistics(
    settings: GradientStatistics, state: BalancerState, now: Evidence
) -> tuple[Vector, Vector]:
    weights, main_norm = list(now.base), now.norms[now.main]
    for term in now.auxiliaries():
        ratio = 1.0
        if now.base[now.main] and now.norms[term] != main_norm:
            ratio = main_norm / now.norms[term] if now.norms[term] else math.inf
        weights[term] *= min(max(ratio, settings.low), settings.high)
    return weights, state.carried


def _relobralo_style(
    settings: ReLoBRaLoStyle, state: BalancerState, now: Evidence
) -> tuple[Vector, Vector]:
    weights = list(now.base)
    if state.calls:
        reference = state.first if coin(now.seed, now.step, settings.lookback) else state.previous
        for term, share in _balance(now, reference, settings.temperature).items():
            weights[term] = _blend(state.carried[term], now.base[term] * share, settings.retention)
    return weights, weights


def _relobralo(settings: ReLoBRaLo, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    factors = list(state.carried)
    if state.calls:
        kept = coin(now.seed, now.step, settings.lookback)
        history = state.carried if kept else _balance(now, state.first, settings.temperature)
        for term, recent in _balance(now, state.previous, settings.temperature).items():
            factors[term] = _blend(history[term], recent, settings.retention)
    return times(now.base, factors), factors


def _annealing(settings: Annealing, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    factors = list(state.carried)
    for term in now.auxiliaries() if settings.reads_gradients(now.step) else ():
        ratio, mean = 1.0, factors[term] * now.means[term]
        if now.base[now.main]:
            ratio = now.peaks[now.main] / mean if mean else math.inf
        if math.isfinite(ratio):  # a zero gradient says nothing of its scale
            factors[term] = _blend(factors[term], ratio, settings.retention)
    return times(now.base, factors), factors


def _balance(now: Evidence, reference: Vector, temperature: float) -> dict[int, float]:
    """`m * softmax(L / (T |ref|))` over the active terms."""
    ratios = {
        term: now.losses[term] / abs(reference[term]) if reference[term] else 1.0
        for term, base in enumerate(now.base)
        if base
    }
    top = max(ratios.values(), default=0)  # which may be infinite
    powers = {
        term: math.exp((x - top) / temperature) if x < top else 1.0 for term, x in ratios.items()
    }
    total = sum(powers.values())
    return {term: len(powers) * power / total for term, power in powers.items()}


def _blend(old: float, new: float, retention: float) -> float:
    return retention * old + (1 - retention) * new


_RULES: dict[str, Callable[[Any, BalancerState, Evidence], tuple[Vector, Vector]]] = {
    Fixed.name: _fixed,
    GradientStatistics.name: _gradient_statistics,
    ReLoBRaLoStyle.name: _relobralo_style,
    ReLoBRaLo.name: _relobralo,
    Annealing.name: _annealing,
}
