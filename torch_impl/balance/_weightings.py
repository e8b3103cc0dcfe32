"""Each term's weight, and what the balancer remembers. The formulas are with the settings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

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

Vector = Float[np.ndarray, "terms"]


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
    finite = np.isfinite(losses)
    values = np.where(finite, losses, 0)
    mean = np.where(state.seen, EMA_DECAY * state.ema + (1 - EMA_DECAY) * values, values)
    return BalancerState(
        calls=state.calls + 1,
        first=np.where(state.first == 0, values, state.first),
        previous=np.where(values == 0, state.previous, values),
        ema=np.where(finite, mean, state.ema),
        carried=carried,
        seen=state.seen | finite,
    )


def _fixed(_: Fixed, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    return now.base, state.carried


def _gradient_statistics(
    settings: GradientStatistics, state: BalancerState, now: Evidence
) -> tuple[Vector, Vector]:
    ratios = np.ones(len(now.base))
    if now.base[now.main] > 0:
        with np.errstate(divide="ignore", over="ignore"):
            np.divide(
                now.norms[now.main], now.norms, ratios, where=now.norms != now.norms[now.main]
            )
    ratios = np.minimum(np.maximum(ratios, settings.low), settings.high)
    ratios[now.main] = 1
    return now.base * ratios, state.carried


def _relobralo_style(
    settings: ReLoBRaLoStyle, state: BalancerState, now: Evidence
) -> tuple[Vector, Vector]:
    if state.calls == 0:
        return now.base, now.base
    reference = state.first if coin(now.seed, now.step, settings.lookback) else state.previous
    target = now.base * _balance(now, reference, settings.temperature)
    weights = (now.base > 0) * (
        settings.retention * state.carried + (1 - settings.retention) * target
    )
    return weights, weights


def _relobralo(settings: ReLoBRaLo, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    if state.calls == 0:
        return now.base, state.carried
    kept = coin(now.seed, now.step, settings.lookback)
    history = state.carried if kept else _balance(now, state.first, settings.temperature)
    recent = _balance(now, state.previous, settings.temperature)
    blended = settings.retention * history + (1 - settings.retention) * recent
    factors = np.where(now.base > 0, blended, state.carried)
    return now.base * factors, factors


def _annealing(settings: Annealing, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    factors = state.carried
    if settings.reads_gradients(now.step):
        ratios = np.ones(len(factors))
        with np.errstate(all="ignore"):
            if now.base[now.main] > 0:
                ratios = now.peaks[now.main] / (factors * now.means)
            blended = settings.retention * factors + (1 - settings.retention) * ratios
        moves = (now.base > 0) & np.isfinite(blended)  # a zero gradient says nothing of its scale
        moves[now.main] = False
        factors = np.where(moves, blended, factors)
    return now.base * factors, factors


def _balance(now: Evidence, reference: Vector, temperature: float) -> Vector:
    """`m * softmax(L / (T |ref|))` over the active terms, and 0 for the others."""
    active = now.base > 0
    if not active.any():
        return np.zeros(len(active))
    with np.errstate(over="ignore"):
        ratios = np.divide(now.losses, abs(reference), np.ones(len(active)), where=reference != 0)
        logits = np.where(active, np.clip(ratios / temperature, -1e300, 1e300), -np.inf)
    powers = np.exp(logits - logits.max())
    return np.asarray(powers * (active.sum() / powers.sum()))


_RULES: dict[str, Callable[[Any, BalancerState, Evidence], tuple[Vector, Vector]]] = {
    Fixed.name: _fixed,
    GradientStatistics.name: _gradient_statistics,
    ReLoBRaLoStyle.name: _relobralo_style,
    ReLoBRaLo.name: _relobralo,
    Annealing.name: _annealing,
}
