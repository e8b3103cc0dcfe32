"""The balancer in torch, in JAX and by hand: the parameters after 200 steps, and each step's weights."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jax_impl import balance as jax_side
from parity import Constant, Twin
from parity.twins.balance import problem
from parity.twins.balance.problem import RATE, SEED, SETTINGS, TERMS
from parity.twins.balance.reference import train_by_hand
from torch_impl import balance as torch_side
from twinspec.balance import COMBINERS


def train_in_torch(
    weighting: str, combiner: str, start: dict[str, Any], inputs: Any, targets: Any
) -> Any:
    params = {name: torch.nn.Parameter(value.clone()) for name, value in start.items()}
    balancer = torch_side.Balancer(TERMS, SETTINGS[weighting], combiner, SEED)
    optimizer, history = torch.optim.SGD(params.values(), RATE), []
    for step in range(len(inputs)):
        optimizer.zero_grad()
        losses = problem.losses(params, inputs[step], targets[step], torch.tanh)
        history.append(list(balancer.backward(losses, params, step=step).weights.values()))
        optimizer.step()
    return params, torch.tensor(history, dtype=inputs.dtype)


@partial(jax.jit, static_argnums=(0, 1))
def train_in_jax(
    weighting: str, combiner: str, start: dict[str, Any], inputs: Any, targets: Any
) -> Any:
    balancer = jax_side.Balancer(TERMS, SETTINGS[weighting], combiner, SEED)

    def train_step(carry: Any, batch: Any) -> Any:
        (params, state), (step, *data) = carry, batch
        grads, state, report = balancer.grad(
            problem.losses, params, state, *data, jnp.tanh, step=step
        )
        stepped = jax.tree.map(lambda param, grad: param - RATE * grad, params, grads)
        return (stepped, state), jnp.stack(list(report.weights.values()))

    batches = jnp.arange(len(inputs)), inputs, targets
    (params, _), history = jax.lax.scan(train_step, (start, balancer.init()), batches)
    return params, history


def _twin(weighting: str, combiner: str) -> Twin:
    torch_fn, jax_fn, reference = (
        partial(train, weighting, combiner)
        for train in (train_in_torch, train_in_jax, train_by_hand)
    )
    cases = {"200 steps": lambda: tuple(map(Constant, problem.make_case()))}
    return Twin(f"balance/{weighting} + {combiner}", torch_fn, jax_fn, cases, reference)


# Each weighting and each combiner at least once. The tests run all thirty pairs.
TWINS = [
    _twin(weighting, combiner) for combiner, weighting in zip(COMBINERS, itertools.cycle(SETTINGS))
]
