"""Each term's base weight at a step, and whether it is active."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_impl.balance._branches import is_traced
from twinspec.balance import BalancerState, LossTerm, Ramp, missing_weights_error


class Scheduled(NamedTuple):
    """`active` holds a bool for each term: a static one where possible, and otherwise a traced one."""

    activations: Float[Array, "terms"]
    base: Float[Array, "terms"]
    active: list[Any]


def schedule(terms: Sequence[LossTerm], step: Any, frozen: BalancerState | None) -> Scheduled:
    """Evaluates the schedules. If `frozen` has had an update, its weights replace the base weights."""
    activations = jnp.stack([_activation(term.schedule, step) for term in terms])
    base = jnp.array([term.weight for term in terms], float) * activations
    if frozen:
        base = jnp.where(frozen.calls > 0, frozen.weights, base)
        if not is_traced(base) and frozen.calls > 0 and jnp.isnan(base).any():
            raise missing_weights_error()

    def is_active(index: int, term: LossTerm) -> Any:
        if not term.weight or term.schedule is None:
            return term.weight > 0
        if isinstance(term.schedule, Ramp) and not frozen:
            return _is_on(term.schedule, step)
        return base[index] != 0

    return Scheduled(activations, base, [is_active(*pair) for pair in enumerate(terms)])


def _is_on(ramp: Ramp, step: Any) -> Any:
    """Whether the ramp is above 0. It is a plain bool if the step is a plain integer or cannot matter."""
    first = ramp.start + (ramp.full not in (None, ramp.start))
    return (first == 0 or step >= first) & (ramp.end is None or step < ramp.end)


def _activation(ramp: Any, step: Any) -> Float[Array, ""]:
    level = jnp.ones(())
    if ramp is None:
        return level
    if not isinstance(ramp, Ramp):
        # Under x64, an int32 would make optax's schedules float32.
        return jnp.asarray(ramp(step.astype(int) if is_traced(step) else step), float)
    if ramp.full is not None and ramp.full > ramp.start:
        level = jnp.minimum(jnp.asarray(step - ramp.start, float) / (ramp.full - ramp.start), 1)
    return jnp.where(_is_on(ramp, step), level, 0)
