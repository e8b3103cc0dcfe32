"""The training loop in JAX."""

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from experiments.helmholtz._problem import (
    DECAY,
    DECAY_STEPS,
    INPUT_GAIN,
    LBFGS_HISTORY,
    LEARNING_RATE,
    TERMS,
    Batches,
    Layers,
)
from jax_impl.balance import Balancer, BalanceReport


def field(network: Any, points: Float[Array, "*n 2"]) -> Float[Array, "*n"]:
    hidden = INPUT_GAIN * points.reshape(-1, 2)
    for weight, bias in network[:-1]:
        hidden = jnp.tanh(hidden @ weight + bias)
    return jnp.reshape(hidden @ network[-1][0] + network[-1][1], points.shape[:-1])


def residual_loss(
    network: Any, points: Float[Array, "n 2"], source: Float[Array, "n"]
) -> Float[Array, ""]:
    """Each layer propagates its gradients and its Laplacian, which takes a third less time than `jvp`."""
    hidden, laplacian = INPUT_GAIN * points, jnp.zeros_like(points)
    gradients = jnp.broadcast_to(INPUT_GAIN * jnp.eye(2)[:, None], (2, *points.shape))
    for weight, bias in network[:-1]:
        hidden, gradients = jnp.tanh(hidden @ weight + bias), gradients @ weight
        tanh_derivative = 1 - hidden**2
        laplacian = tanh_derivative * (
            laplacian @ weight - 2 * hidden * (gradients[0] ** 2 + gradients[1] ** 2)
        )
        gradients = tanh_derivative * gradients
    weight, bias = network[-1]
    return jnp.mean((((laplacian + hidden) @ weight + bias)[:, 0] - source) ** 2)


def _losses(network: Any, batch: Batches) -> dict[str, Array]:
    _, inside, source, edges = map(jnp.asarray, batch)
    return {
        "residual": residual_loss(network, inside, source),
        "boundary": (field(network, edges) ** 2).mean(axis=1).sum(),
    }


def train(
    start: Layers, batches: Iterable[Batches], weighting: str, combiner: str, seed: int
) -> Iterator[tuple[BalanceReport, Layers, dict[str, Any]]]:
    """After each run of steps, yields its first step's report, the network and the balancer's state."""
    optimizer = optax.adam(optax.exponential_decay(LEARNING_RATE, DECAY_STEPS, DECAY))
    balancer = Balancer(TERMS, weighting, combiner, seed)

    def step(carry: Any, batch: Batches) -> tuple[Any, None]:
        network, opt_state, state = carry
        grads, state, _ = balancer.grad(_losses, network, state, batch, step=batch.steps)
        updates, opt_state = optimizer.update(grads, opt_state)
        return (optax.apply_updates(network, updates), opt_state, state), None

    @jax.jit
    def advance(carry: Any, run: Batches) -> tuple[Any, BalanceReport]:
        first = jax.tree.map(lambda array: array[0], run)
        report = balancer.inspect(_losses, carry[0], carry[2], first, step=first.steps)
        return jax.lax.scan(step, carry, run)[0], report

    carry = start, optimizer.init(start), balancer.init()
    for run in batches:
        carry, report = advance(carry, run)
        report.check()
        yield jax.device_get(report), jax.device_get(carry[0]), balancer.state_dict(carry[2])


def finish_with_lbfgs(
    start: Layers, batch: Batches, weighting: str, saved: Any, steps: int
) -> Layers:
    """L-BFGS on the weighted sum, with the loss weights frozen as Adam left them."""
    optimizer, balancer = optax.lbfgs(memory_size=LBFGS_HISTORY), Balancer(TERMS, weighting)
    state = balancer.load_state_dict(saved)

    def total(network: Any) -> Any:
        return balancer.grad(_losses, network, state, batch, step=0, update=False)[2].total

    def step(_: Any, carry: Any) -> Any:
        network, history = carry
        value, grads = optax.value_and_grad_from_state(total)(network, state=history)
        updates, history = optimizer.update(
            grads, history, network, value=value, grad=grads, value_fn=total
        )
        return optax.apply_updates(network, updates), history

    return jax.device_get(jax.lax.fori_loop(0, steps, step, (start, optimizer.init(start)))[0])  # type: ignore[no-any-return]
