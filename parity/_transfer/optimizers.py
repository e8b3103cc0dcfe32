"""Copies an optimizer's state to the optimizer of another model."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, get_args

import numpy as np

from parity._core.arrays import Array, to_numpy
from parity._models import Layout
from parity._models.model import Model
from parity._models.names import Rename
from parity._transfer.next_steps import Difference, Leeway, check_next_steps
from parity._transfer.optimizer_state import OptimizerState, Position
from parity._transfer.weights import Transfer, plan_transfer
from twinspec.checks import check_integer

_MOMENT_KINDS = ("no moments", "a momentum", "Adam's two moments")


def copy_optimizer_state(
    source_optimizer: Any,
    target_optimizer: Any,
    source_model: Any,
    target_model: Any,
    *example_args: Any,
    rename: Rename = None,
    layout: Layout = "auto",
    torch_call: Callable[..., Any] | None = None,
    jax_call: Callable[..., Any] | None = None,
    total_steps: int | None = None,
    allow: Collection[Difference] = (),
) -> Any:
    """Copy an optimizer's moments and step counts to the optimizer of another model.

    SGD with or without momentum, Adam, AdamW and slab AdamW are supported, in either framework. The
    moments are paired and converted as `copy_weights` does for the weights. The weights themselves
    are not copied, so call that too, with the same inputs and options.

    The target keeps its own hyperparameters. Before it is changed, both optimizers take trial steps
    in float64, and the copy is refused if their updates would differ at any step of the run.

    Args:
        source_optimizer: A torch `Optimizer`, alone or as `(optimizer, scheduler)`; an
            `nnx.Optimizer`; linen's `TrainState`; or optax's `(tx, state)`.
        target_optimizer: The optimizer to write, of any of these kinds. Its scheduler is advanced
            to the source's step.
        source_model: The model that `source_optimizer` trains, in any form that `copy_weights`
            takes.
        target_model: The model that `target_optimizer` trains.
        *example_args: Inputs to run both models on, if names alone do not pair their weights.
        rename: Maps torch's names to JAX's, as in `copy_weights`.
        layout: Where inputs and outputs have their channels, as in `copy_weights`.
        torch_call: Runs a torch model as `torch_call(module, *args)`.
        jax_call: Runs a JAX model as `jax_call(module, *args)`.
        total_steps: The length of the whole run, up to which the schedules are compared. By default
            it ends where a cosine or a cycle does, or a learning rate has fallen to 0; and otherwise
            after 100,000 more steps, or the largest count among a torch scheduler's settings.
        allow: The differences that are meant: "schedule" for the steps after the next, and
            "clipping" if only one optimizer clips, as when a torch loop does so itself.

    Returns:
        `target_optimizer`, changed in place. For a `TrainState` or `(tx, state)`, a new one.

    Raises:
        TypeError: If an optimizer is not of its model's framework, or comes with a
            `ReduceLROnPlateau`.
        ValueError: If an optimizer is not supported, the weights cannot be paired, or the two would
            take different steps. The target is then unchanged.

    Examples:
        After one gradient of 1, Adam's first moment is `1 - beta1 = 0.1`:

        >>> import optax
        >>> import torch
        >>> from flax import nnx
        >>> from parity import copy_optimizer_state
        >>> model, port = torch.nn.Linear(3, 2), nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> adam = torch.optim.Adam(model.parameters(), lr=1e-3)
        >>> model(torch.ones(3)).sum().backward()
        >>> adam.step()
        >>> target = nnx.Optimizer(port, optax.adam(1e-3), wrt=nnx.Param)
        >>> state = copy_optimizer_state(adam, target, model, port).opt_state[0]
        >>> int(state.count[...]), state.mu["kernel"].shape, round(float(state.mu["kernel"][0, 0]), 6)
        (1, (3, 2), 0.1)
    """
    options = rename, layout, torch_call, jax_call
    transfer = plan_transfer(source_model, target_model, example_args, *options)
    return plan_optimizer_copy(
        source_optimizer, target_optimizer, transfer, Leeway(total_steps, allow)
    )()


def plan_optimizer_copy(
    source_optimizer: Any, target_optimizer: Any, transfer: Transfer, leeway: Leeway
) -> Callable[[], Any]:
    """Run every check, and return a function that writes the target."""
    if leeway.total_steps is not None:
        check_integer("total_steps", leeway.total_steps, 1)
    if isinstance(leeway.allow, str) or not set(leeway.allow) <= set(get_args(Difference)):
        raise ValueError(
            f"allow is {leeway.allow!r}; pass a list of some of {get_args(Difference)}"
        )
    source = _state_of(source_optimizer, transfer.source, "source_optimizer")
    target = _state_of(target_optimizer, transfer.target, "target_optimizer")
    is_optimized = [
        name in source.moments or other in target.moments for name, other in transfer.pairs()
    ]
    transfer = transfer._replace(links=list(itertools.compress(transfer.links, is_optimized)))
    _check_one_to_one(transfer)
    pairs, counts = transfer.pairs(), Counter[str]()
    for name, other in pairs:
        counts[other] = max(counts[other], source.position.counts.get(name, 0))
    position = Position(source.position.steps, counts)
    source_moments = {
        name: [to_numpy(moment, copy=False) for moment in moments if moment is not None]
        for name, moments in source.moments.items()
    }
    zero_moments = {
        name
        for name, _ in pairs
        if not any(moment.any() for moment in source_moments.get(name, ()))
    }
    for name, other in pairs:
        kinds = len(source.moments.get(name, ())), len(target.moments.get(other, ()))
        if (kinds[0] != kinds[1] and all(kinds)) or (
            kinds[0] > kinds[1] and name not in zero_moments
        ):
            raise ValueError(
                f"{source.name} keeps {_MOMENT_KINDS[kinds[0]]} for {name}, but {target.name} keeps "
                f"{_MOMENT_KINDS[kinds[1]]} for {other}. The target is unchanged"
            )
    elements = sum(link.size for link in transfer.links)
    check_next_steps(
        (source, target), (source.position, position), pairs, elements, zero_moments, leeway
    )

    def converted(order: int) -> dict[str, Array]:
        def values(name: str) -> Array:
            found = source_moments.get(name, [])
            return found[order] if order < len(found) else _zeros(transfer.source, name)

        return transfer.convert(values, lambda name: _zeros(transfer.target, name))

    orders = range(max(map(len, target.moments.values()), default=0))
    by_order = [converted(order) for order in orders]
    initialized = {other for name, other in pairs if source_moments.get(name)}
    moments = {
        name: [arrays[name] for arrays in by_order[: len(own)]] if name in initialized else []
        for name, own in target.moments.items()
    }
    return lambda: target.write(position, moments)


def _state_of(given: Any, model: Model, argument: str) -> OptimizerState:
    is_pair = isinstance(given, tuple | list) and len(given) == 2 and not hasattr(given, "init")
    first = given[0] if is_pair else given
    if hasattr(first, "param_groups") and model.framework == "torch":
        from parity._transfer.torch_state import TorchState

        return TorchState(given, model, argument)
    if hasattr(first, "init" if is_pair else "opt_state") and model.framework == "jax":
        from parity._transfer.optax_state import OptaxState

        return OptaxState(given, model, argument)
    kinds = {
        "torch": "a torch Optimizer",
        "jax": "an nnx.Optimizer, a TrainState, or optax's (tx, state)",
    }
    raise TypeError(
        f"{argument} is a {type(first).__name__}; for a model in {model.framework}, pass "
        f"{kinds[model.framework]}"
    )


def _check_one_to_one(transfer: Transfer) -> None:
    """Raise if two weights stand for one: each is updated separately, so their moments differ."""
    if summed := [link for link in transfer.links if link.addend]:
        raise ValueError(
            f"{' and '.join(summed[0].sources)} are one array in the other model, {summed[0].right_name}. "
            "Their sum moves twice as fast as it does, so the two would take different next steps"
        )
    for side, model in enumerate((transfer.source, transfer.target)):
        sizes = Counter[str]()
        for pair, link in zip(transfer.pairs(), transfer.links, strict=True):
            sizes[pair[side]] += link.size
        if tied := [
            name for name, size in sizes.items() if size > math.prod(model.arrays[name].shape)
        ]:
            raise ValueError(
                f"{tied[0]} is tied in one model and not in the other, so the two would take "
                "different next steps"
            )


def _zeros(model: Model, name: str) -> Array:
    """Return zeros of float32 or higher precision, which the moments of 16-bit weights may have."""
    array = model.arrays[name]
    dtype = str(array.dtype).removeprefix("torch.")
    return np.broadcast_to(
        np.zeros((), dtype if array.dtype.itemsize > 2 else "float32"), array.shape
    )
