"""Each term's weight, and what the balancer remembers. The formulas are with the settings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jax_impl.balance._draws import coin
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

Vector = Float[Array, "terms"]


class Evidence(NamedTuple):
    """What a weighting may read. The last three are there only where the gradients were taken apart.

    Attributes:
        base: `b`, which is 0 for an inactive term.
        losses: `L`, which is NaN for an absent term.
        norms: `norm(g)`.
        peaks: `max|g|` over the weight matrices.
        means: The mean over the weight matrices of `mean|g|`.
    """

    seed: int
    step: Any
    main: int
    base: Vector
    losses: Vector
    norms: Any = None
    peaks: Any = None
    means: Any = None

    @property
    def is_main(self) -> Array:
        return jnp.arange(len(self.base)) == self.main


def is_on(ramp: Ramp | None, step: Any) -> Any:
    """Whether the ramp is above 0. It is a plain bool if the step is a plain integer or cannot matter."""
    if ramp is None:
        return True
    first = ramp.start + (ramp.full not in (None, ramp.start))
    return (first == 0 or step >= first) & (ramp.end is None or step < ramp.end)


def activation(ramp: Ramp | None, step: Int[Array, ""] | int) -> Float[Array, ""]:
    height = jnp.ones(())
    if ramp is not None and ramp.full is not None and ramp.full > ramp.start:
        height = jnp.minimum(jnp.asarray(step - ramp.start, float) / (ramp.full - ramp.start), 1)
    return jnp.where(is_on(ramp, step), height, 0)


def weigh(weighting: Weighting, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    """The weights, and the next `state.carried`."""
    return _RULES[weighting.name](weighting, state, now)


def remember(state: BalancerState, losses: Vector, carried: Vector) -> BalancerState:
    finite = jnp.isfinite(losses)
    usable = finite & (losses != 0)
    pull = jnp.where(state.seen, 1 - EMA_DECAY, 1)
    return BalancerState(
        calls=state.calls + 1,
        first=jnp.where(usable & (state.first == 0), losses, state.first),
        previous=jnp.where(usable, losses, state.previous),
        ema=jnp.where(finite, state.ema + pull * (losses - state.ema), state.ema),
        carried=carried,
        seen=state.seen | finite,
    )


def _fixed(_: Fixed, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    return now.base, state.carried


def _gradient_statistics(
    settings: GradientStatistics, state: BalancerState, now: Evidence
) -> tuple[Vector, Vector]:
    main_norm = now.norms[now.main]
    undefined = (now.base[now.main] == 0) | ((main_norm == 0) & (now.norms == 0))
    ratios = jnp.clip(jnp.where(undefined, 1, main_norm / now.norms), settings.low, settings.high)
    return now.base * jnp.where(now.is_main, 1, ratios.astype(now.base.dtype)), state.carried


def _relobralo_style(
    settings: ReLoBRaLoStyle, state: BalancerState, now: Evidence
) -> tuple[Vector, Vector]:
    reference = jnp.where(coin(now.seed, now.step, settings.lookback), state.first, state.previous)
    target = now.base * _balance(now, reference, settings.temperature)
    blended = _blend(state.carried, target, settings.retention)
    weights = jnp.where((state.calls == 0) | (now.base == 0), now.base, blended)
    return weights, weights


def _relobralo(settings: ReLoBRaLo, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    since_first, recent = (
        _balance(now, reference, settings.temperature)
        for reference in (state.first, state.previous)
    )
    history = jnp.where(coin(now.seed, now.step, settings.lookback), state.carried, since_first)
    blended = _blend(history, recent, settings.retention)
    factors = jnp.where((state.calls == 0) | (now.base == 0), state.carried, blended)
    return now.base * factors, factors


def _annealing(settings: Annealing, state: BalancerState, now: Evidence) -> tuple[Vector, Vector]:
    factors = state.carried
    if now.peaks is not None:
        peak, means = (jnp.asarray(x, factors.dtype) for x in (now.peaks[now.main], now.means))
        ratios = jnp.where(now.base[now.main] > 0, peak / (factors * means), 1)
        moves = settings.reads_gradients(now.step) & (now.base > 0) & ~now.is_main
        moves &= jnp.isfinite(ratios)  # a zero gradient says nothing of its scale
        factors = jnp.where(moves, _blend(factors, ratios, settings.retention), factors)
    return now.base * factors, factors


def _balance(now: Evidence, reference: Vector, temperature: float) -> Vector:
    """`m * softmax(L / (T |ref|))` over the active terms, and 0 for the others."""
    active = now.base > 0
    logits = jnp.where(reference == 0, 1, now.losses / abs(reference)) / temperature
    return active.sum(dtype=logits.dtype) * jax.nn.softmax(jnp.nan_to_num(logits), where=active)


def _blend(old: Vector, new: Vector, retention: float) -> Vector:
    return retention * old + (1 - retention) * new


_RULES: dict[str, Callable[[Any, BalancerState, Evidence], tuple[Vector, Vector]]] = {
    Fixed.name: _fixed,
    GradientStatistics.name: _gradient_statistics,
    ReLoBRaLoStyle.name: _relobralo_style,
    ReLoBRaLo.name: _relobralo,
    Annealing.name: _annealing,
}
