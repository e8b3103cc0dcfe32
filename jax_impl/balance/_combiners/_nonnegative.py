"""A quadratic's minimum over non-negative vectors, which JAX has no solver for."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

_ITERATIONS_PER_UNKNOWN = 6  # about one is usual; the limit only ends a cycle caused by rounding


class _Search(NamedTuple):
    point: Float[Array, "m"]
    free: Bool[Array, "m"]
    done: Bool[Array, ""]
    iterations: Array


def minimise(matrix: Float[Array, "m m"], linear: Float[Array, "m"]) -> Float[Array, "m"]:
    """Finds the `x >= 0` that minimises `x @ matrix @ x / 2 - linear @ x`, for a positive definite matrix.

    This is Lawson and Hanson's active-set method. It is exact, and ends after finitely many steps.
    """
    count, eps = len(linear), jnp.finfo(linear.dtype).eps

    def free_steepest(point: Array, free: Array) -> tuple[Array, Array]:
        products = matrix * point[None]
        descent = linear - products.sum(axis=1) - eps * (abs(linear) + abs(products).sum(axis=1))
        descent = jnp.where(free, 0, descent)
        return free.at[descent.argmax()].set(True), descent.max() <= 0

    def advance(search: _Search) -> _Search:
        point, free = search.point, search.free
        system = jnp.where(jnp.outer(free, free), matrix, jnp.eye(count, dtype=matrix.dtype))
        optimum = jnp.linalg.solve(system, jnp.where(free, linear, 0))
        # How far toward the optimum each unknown can go before it turns negative.
        max_step = jnp.where(optimum < 0, point / (point - optimum), jnp.inf)
        still_free = free & (max_step > max_step.min())
        stopped = jnp.where(
            still_free, jnp.maximum(point + max_step.min() * (optimum - point), 0), 0
        )
        enlarged, done = free_steepest(optimum, free)
        is_feasible = (optimum >= 0).all()
        return _Search(
            jnp.where(is_feasible, optimum, stopped),
            jnp.where(is_feasible, enlarged, still_free),
            is_feasible & done,
            search.iterations + 1,
        )

    origin = jnp.zeros_like(linear)
    start = _Search(origin, *free_steepest(origin, origin > 0), jnp.zeros((), jnp.int32))
    limit = _ITERATIONS_PER_UNKNOWN * count
    return jax.lax.while_loop(lambda s: ~s.done & (s.iterations < limit), advance, start).point
