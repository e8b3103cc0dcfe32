"""Moves an optimizer's state to another optimizer, of another model."""

import math
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from parity._core.arrays import Array, to_numpy
from parity._interop.next_steps import check_next_steps
from parity._interop.optimizer_state import OptimizerState, Position
from parity._interop.weights import Transfer, plan_transfer
from parity._models import Layout
from parity._models.model import Model
from parity._models.names import Rename

_KINDS = ("no moments", "a momentum", "Adam's two moments")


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
) -> Any:
    """Give an optimizer another's moments and step counts, laid out as its own model's weights are.

    It covers SGD with or without momentum, Adam, AdamW and slab AdamW, in any two frameworks. The
    target keeps its settings. The weights are `copy_weights`'s to move, with the same arguments.

    Example:
        >>> import optax, torch
        >>> from flax import nnx
        >>> model, port = torch.nn.Linear(3, 2), nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        >>> adam = torch.optim.Adam(model.parameters(), 0.1)
        >>> model(torch.ones(3)).sum().backward()
        >>> adam.step()
        >>> target = nnx.Optimizer(port, optax.adam(0.1), wrt=nnx.Param)
        >>> copy_optimizer_state(adam, target, model, port).opt_state[0].mu["kernel"].shape
        (3, 2)

    Args:
        source_optimizer: A torch `Optimizer`, alone or as `(optimizer, scheduler)`; an
            `nnx.Optimizer`; or optax's `(tx, state)`.
        target_optimizer: Another, of any of these kinds. Its scheduler is brought to the same step.
        source_model: A model, as `compare_modules` takes it.
        target_model: Another.
        example_args: As in `copy_weights`.
        rename: As in `copy_weights`.
        layout: As in `copy_weights`.
        torch_call: As in `copy_weights`.
        jax_call: As in `copy_weights`.

    Returns:
        The target, changed in place; for `(tx, state)`, a new pair.

    Raises:
        ValueError: For any other optimizer, or if the two would take different next steps. The
            target is then left as it was.
    """
    options = rename, layout, torch_call, jax_call
    transfer = plan_transfer(source_model, target_model, example_args, *options)
    return plan_move(source_optimizer, target_optimizer, transfer)()


def plan_move(
    source_optimizer: Any, target_optimizer: Any, transfer: Transfer
) -> Callable[[], Any]:
    """Makes every check, and returns the function that changes the target."""
    source = _state_of(source_optimizer, transfer.source, "source_optimizer")
    target = _state_of(target_optimizer, transfer.target, "target_optimizer")
    stepped = [
        name in source.moments or other in target.moments for name, other in transfer.pairs()
    ]
    transfer = transfer._replace(
        links=[k for k, on in zip(transfer.links, stepped, strict=True) if on]
    )
    _check_one_to_one(transfer)
    pairs, counts = transfer.pairs(), Counter[str]()
    for name, other in pairs:
        counts[other] = max(counts[other], source.position.counts.get(name, 0))
    position = Position(source.position.steps, counts)
    held = {
        name: [to_numpy(moment, copy=False) for moment in moments if moment is not None]
        for name, moments in source.moments.items()
    }
    idle = {name for name, _ in pairs if not any(moment.any() for moment in held.get(name, ()))}
    for name, other in pairs:
        kinds = len(source.moments.get(name, ())), len(target.moments.get(other, ()))
        if (kinds[0] != kinds[1] and all(kinds)) or (kinds[0] > kinds[1] and name not in idle):
            raise ValueError(
                f"{source.name} keeps {_KINDS[kinds[0]]} for {name}, but {target.name} keeps "
                f"{_KINDS[kinds[1]]} for {other}. The target is unchanged"
            )
    elements = sum(link.size for link in transfer.links)
    check_next_steps((source, target), (source.position, position), pairs, elements, idle)

    def converted(order: int) -> dict[str, Array]:
        def values(name: str) -> Array:
            found = held.get(name, [])
            return found[order] if order < len(found) else _zeros(transfer.source, name)

        return transfer.convert(values, lambda name: _zeros(transfer.target, name))

    orders = range(max(map(len, target.moments.values()), default=0))
    by_order, made = [converted(order) for order in orders], {b for a, b in pairs if held.get(a)}
    moments = {
        name: [arrays[name] for arrays in by_order[: len(own)]] if name in made else []
        for name, own in target.moments.items()
    }
    if position.steps is None and target.is_scheduled:
        warnings.warn(
            f"{source.name} does not count its steps, so the target's schedule stays where it is. "
            "Pass a torch optimizer as (optimizer, scheduler)",
            stacklevel=3,
        )
    return lambda: target.write(position, moments)


def _state_of(given: Any, model: Model, argument: str) -> OptimizerState:
    is_pair = isinstance(given, tuple | list) and len(given) == 2 and not hasattr(given, "init")
    first = given[0] if is_pair else given
    if hasattr(first, "param_groups") and model.framework == "torch":
        from parity._interop.torch_state import TorchState

        return TorchState(given, model, argument)
    if hasattr(first, "init" if is_pair else "opt_state") and model.framework == "jax":
        from parity._interop.optax_state import OptaxState

        return OptaxState(given, model, argument)
    kinds = {"torch": "a torch Optimizer", "jax": "an nnx.Optimizer, or optax's (tx, state)"}
    raise TypeError(
        f"{argument} is a {type(first).__name__}; for a model in {model.framework}, pass "
        f"{kinds[model.framework]}"
    )


def _check_one_to_one(transfer: Transfer) -> None:
    """Two weights in the place of one are each stepped, so they have no moments in common."""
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
    """float32 or wider, as the moments of 16-bit weights may be."""
    array = model.arrays[name]
    dtype = str(array.dtype).removeprefix("torch.")
    return np.broadcast_to(
        np.zeros((), dtype if array.dtype.itemsize > 2 else "float32"), array.shape
    )
