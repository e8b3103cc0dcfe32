"""Steps an optax transformation through a plan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float

from parity._core.arrays import FLOAT64, widened
from parity._core.pytrees import OUTPUT, leaves, map_leaves
from parity._core.training_loop import Plan, objective
from parity._frameworks.jax_internals import widening


def needs_objective(transformation: Any, params: Any) -> bool:
    """Whether its update asks for more than gradients, as a line search does."""
    try:
        jax.eval_shape(lambda p: transformation.update(p, transformation.init(p), p), params)
    except Exception as error:  # any other error is for the comparison to report
        return isinstance(error, TypeError) and "'value" in str(error)
    return False


def step_sizes(transformation: Any, params: Any, steps: int) -> Float[np.ndarray, " steps"]:
    """The norm of the update for a fixed gradient at each step, when only the counters advance."""

    @jax.jit
    def run(params: Any) -> Any:
        gradients = jax.tree.map(jnp.ones_like, params)

        def step(state: Any, _: None) -> Any:
            updates, stepped = transformation.update(gradients, state, params)
            return _with_counters(state, stepped), optax.tree.norm(updates)

        return jax.lax.scan(step, transformation.init(params), length=steps)[1]

    with jax.enable_x64(True), widening(FLOAT64):
        return np.asarray(run(jax.tree.map(widened, params)))


def optax_loop(transformation: Any, pytree: Any, plan: Plan) -> Callable[..., Any]:
    paths = list(leaves(pytree, OUTPUT))
    update = optax.with_extra_args_support(transformation).update

    def as_pytree(arrays: list[jax.Array]) -> Any:
        by_path = dict(zip(paths, arrays, strict=True))
        return map_leaves(lambda path, _: by_path[path], pytree, OUTPUT)

    def as_list(params: Any) -> list[jax.Array]:
        by_path = leaves(params, OUTPUT)
        return [by_path[path] for path in paths]

    def step(loss: Callable[[Any], jax.Array], carry: Any, given: Any) -> Any:
        (params, state), (gradients, skipped), extra = carry, given, {}

        def count(_: Any, state: Any) -> Any:
            return _with_counters(state, update(gradients, state, params)[1])

        if plan.uses_objective:
            value, gradients = jax.value_and_grad(loss)(params)
            extra = {"value": value, "grad": gradients, "value_fn": loss}
        elif plan.skipped.any():
            state = jax.lax.fori_loop(0, skipped, count, state)
        updates, state = update(gradients, state, params, **extra)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    @jax.jit
    def run(start: list[jax.Array], gradients: list[jax.Array]) -> list[jax.Array]:
        params = as_pytree(start)
        given = as_pytree(gradients), plan.skipped[: len(gradients[0])]
        body = partial(step, lambda params: objective(as_list(params), start, gradients))
        return as_list(jax.lax.scan(body, (params, transformation.init(params)), given)[1])

    return run


def _with_counters(state: Any, stepped: Any) -> Any:
    """`state`, with the step counters of `stepped`."""
    return jax.tree.map(lambda old, new: new if _is_counter(old) else old, state, stepped)


def _is_counter(leaf: jax.Array) -> bool:
    return leaf.ndim == 0 and jnp.issubdtype(leaf.dtype, jnp.integer)
