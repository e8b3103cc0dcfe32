"""The balancer in torch, JAX and a reference: the parameters after 200 steps, and each step's weights."""

import itertools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from jax_impl import balance as jax_side
from parity import Constant, Twin
from parity.twins.balance import problem
from parity.twins.balance.problem import LEARNING_RATE, SEED, SETTINGS, TERMS
from parity.twins.balance.reference import train_by_hand
from torch_impl import balance as torch_side
from twinspec.balance import COMBINERS, WEIGHTINGS


def train_in_torch(
    weighting: str,
    combiner: str,
    at_features: bool,
    start: dict[str, Any],
    inputs: Any,
    targets: Any,
) -> Any:
    params = {name: torch.nn.Parameter(value.clone()) for name, value in start.items()}
    balancer = torch_side.Balancer(TERMS, SETTINGS[weighting], combiner, SEED)
    optimizer, history = torch.optim.SGD(params.values(), LEARNING_RATE), []
    for step in range(len(inputs)):
        optimizer.zero_grad()
        hidden = problem.trunk(params, inputs[step], None, torch.tanh)
        report = balancer.backward(
            problem.heads(params, hidden, inputs[step], targets[step]),
            params,
            step=step,
            update=problem.updates(step),
            features=hidden if at_features else None,
        )
        history.append([*report.weights.values(), report.total])
        optimizer.step()
    return params, torch.tensor(history, dtype=inputs.dtype)


@partial(jax.jit, static_argnums=(0, 1, 2))
def train_in_jax(
    weighting: str,
    combiner: str,
    at_features: bool,
    start: dict[str, Any],
    inputs: Any,
    targets: Any,
) -> Any:
    balancer = jax_side.Balancer(TERMS, SETTINGS[weighting], combiner, SEED)

    def train_step(carry: Any, batch: Any) -> Any:
        (params, state), (step, *data) = carry, batch
        grads, state, report = balancer.grad(
            problem.heads if at_features else problem.losses,
            params,
            state,
            *data,
            jnp.tanh,
            step=step,
            update=problem.updates(step),
            features=problem.trunk if at_features else None,
        )
        stepped = jax.tree.map(lambda param, grad: param - LEARNING_RATE * grad, params, grads)
        return (stepped, state), jnp.stack([*report.weights.values(), report.total])

    batches = jnp.arange(len(inputs)), inputs, targets
    (params, _), history = jax.lax.scan(train_step, (start, balancer.init()), batches)
    return params, history


def _twin(weighting: str, combiner: str, at_features: bool) -> Twin:
    torch_fn, jax_fn, reference = (
        partial(train, weighting, combiner, at_features)
        for train in (train_in_torch, train_in_jax, train_by_hand)
    )
    cases = {"200 steps": lambda: tuple(map(Constant, problem.make_case()))}
    name = f"balance/{weighting} + {combiner}" + " at features" * at_features
    return Twin(name, torch_fn, jax_fn, cases, reference)


# Each weighting and each combiner at least once, and the last few at the features.
TWINS = [
    _twin(weighting, combiner, at_features=index >= len(COMBINERS))
    for index, (weighting, combiner) in enumerate(zip(WEIGHTINGS, itertools.cycle(COMBINERS)))
]
