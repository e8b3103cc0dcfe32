"""The training loop in JAX."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from experiments.multitask._problem import LEARNING_RATE, Method, Pairs, Weights
from jax_impl.balance import Balancer, LossTerm


def train(start: Weights, batches: Pairs, method: Method, seed: int) -> tuple[Weights, float]:
    """The weights, and the seconds that a step took once it was compiled."""
    steps = len(batches.left)
    optimizer = optax.adam(optax.linear_schedule(LEARNING_RATE, 0, steps))
    balancer = Balancer(map(LossTerm, method.tasks), method.weighting, method.combiner, seed)

    def heads(weights: Weights, hidden: Float[Array, "n width"], batch: Any) -> dict[str, Array]:
        targets = {"left": batch.left, "right": batch.right, "reconstruction": batch.pixels}
        return {name: _loss(weights[name], hidden, targets[name]) for name in method.tasks}

    def losses(weights: Weights, batch: Any) -> dict[str, Array]:
        return heads(weights, _trunk(weights, batch), batch)

    def step(carry: Any, numbered: Any) -> tuple[Any, None]:
        (weights, opt_state, state), (number, batch) = carry, numbered
        if (method.weighting, method.combiner) == ("fixed", "sum"):
            # The baseline uses no balancer.
            grads = jax.grad(lambda weights: sum(losses(weights, batch).values()))(weights)
        elif method.at_features:
            grads, state, _ = balancer.grad(
                heads, weights, state, batch, step=number, features=_trunk
            )
        else:
            shared = {name: name == "trunk" for name in weights}
            grads, state, _ = balancer.grad(
                losses, weights, state, batch, step=number, shared=shared
            )
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(weights, updates), opt_state, state), None

    arguments = jax.device_put(
        ((start, optimizer.init(start), balancer.init()), (jnp.arange(steps), batches))
    )
    run = jax.jit(lambda *xs: jax.lax.scan(step, *xs)[0][0]).lower(*arguments).compile()
    start_time = time.perf_counter()
    return jax.device_get(run(*arguments)), (time.perf_counter() - start_time) / steps


def _trunk(weights: Weights, batch: Any) -> Float[Array, "n width"]:
    hidden: Array = batch.pixels
    for matrix, bias in weights["trunk"]:
        hidden = jax.nn.relu(hidden @ matrix + bias)
    return hidden


def _loss(head: tuple[Array, Array], hidden: Array, target: Array) -> Float[Array, ""]:
    output = hidden @ head[0] + head[1]
    if target.ndim > 1:
        return jnp.mean((output - target) ** 2)
    return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(output, target))
