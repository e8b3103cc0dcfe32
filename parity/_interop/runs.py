"""Moves a whole run from one side's `Learner` to the other's."""

import copy
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from parity._interop.optimizers import plan_move
from parity._interop.weights import plan_transfer
from parity._models import Layout, framework_of
from parity._models.names import Rename
from twinspec.training import check_same_run, describe_run

_PARTS = ("balancer", "loader")


def copy_run(
    source_learner: Any,
    target_learner: Any,
    *example_args: Any,
    rename: Rename = None,
    layout: Layout = "auto",
    torch_call: Callable[..., Any] | None = None,
    jax_call: Callable[..., Any] | None = None,
) -> Any:
    """Move a run's weights, moments, schedule, balancer and loader position to another `Learner`.

    Build the target with the same settings, on either side and on any mesh. Every process makes the
    call. Random generators are not moved, since the frameworks have none in common.

    Args:
        source_learner: A `Learner` of `torch_impl.training` or `jax_impl.training`.
        target_learner: Another.
        example_args: As in `copy_weights`, for unsharded models whose names differ.
        rename: As in `copy_weights`.
        layout: As in `copy_weights`.
        torch_call: As in `copy_weights`.
        jax_call: As in `copy_weights`.

    Returns:
        The target, changed in place.

    Raises:
        ValueError: Naming a setting or part that differs. The target is then left as it was.
    """
    source = _Run(source_learner, "source_learner")
    target = _Run(target_learner, "target_learner")
    check_same_run(source.describe(), target.describe(), "source_learner")
    transfer = plan_transfer(
        source.model, target.model, example_args, rename, layout, torch_call, jax_call
    )
    move_optimizer = plan_move(source.optimizer, target.optimizer, transfer)
    weights, states = transfer.weights(), source.states()
    for name, state in states.items():
        copy.copy(getattr(target_learner, name)).load_state_dict(state)  # which checks it

    transfer.target.assign(weights)
    target.load(move_optimizer(), states)
    target_learner.steps = source_learner.steps
    target_learner.last_checkpoint = source_learner.last_checkpoint
    return target_learner


class _Run:
    """A learner of either side. JAX's holds the states that torch's parts hold themselves."""

    def __init__(self, learner: Any, argument: str) -> None:
        if not all(hasattr(learner, name) for name in ("model", "optimizer", "steps", *_PARTS)):
            raise TypeError(
                f"{argument} is a {type(learner).__name__}; pass a Learner, or move a loop of your "
                "own with copy_weights and copy_optimizer_state"
            )
        self._learner, self._is_jax = learner, framework_of(learner.model) == "jax"
        self._parts = {n: part for n in _PARTS if (part := getattr(learner, n)) is not None}
        self.model = learner.model if self._is_jax else _unwrapped(learner.model)
        state = learner.optimizer_state if self._is_jax else learner.scheduler
        self.optimizer = learner.optimizer, state

    def describe(self) -> dict[str, str]:
        found = describe_run(self.model, self._parts)
        if balancer := self._parts.get("balancer"):
            for name in "weighting", "combiner", "seed":
                found[f"the balancer's {name}"] = _setting(getattr(balancer, name))
            found |= {f"the term {term.name}": _setting(term) for term in balancer.terms}
        return found

    def states(self) -> dict[str, Any]:
        arguments = {"balancer": [self._learner.balancer_state]} if self._is_jax else {}
        return {
            name: part.state_dict(*arguments.get(name, ())) for name, part in self._parts.items()
        }

    def load(self, optimizer: Any, states: dict[str, Any]) -> None:
        loaded = {name: self._parts[name].load_state_dict(state) for name, state in states.items()}
        if self._is_jax:
            import jax

            from parity._models.pytree_models import placed_like

            learner = self._learner
            learner.optimizer_state = optimizer[1]
            balanced = loaded.get("balancer")
            learner.balancer_state = jax.tree.map(placed_like, learner.balancer_state, balanced)


def _unwrapped(model: Any) -> Any:
    """Without DDP's wrapper, and with FSDP2's shards in the place of any gathered copies."""
    import torch

    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in (one for one in model.modules() if isinstance(one, fsdp.FSDPModule)):
            module.reshard()
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def _setting(value: Any) -> str:
    """Each side has its own version of a user's function, so those cannot be compared."""
    if dataclasses.is_dataclass(value):
        fields = (f"{x.name}={_setting(getattr(value, x.name))}" for x in dataclasses.fields(value))
        return f"{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, int | float) and value == float(value):
        return repr(float(value)).removesuffix(".0")
    return "a function" if callable(value) else repr(value)
