"""Copies a training run from one `Learner` to another, in either framework."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Collection
from typing import Any

from parity._models import Layout, framework_of
from parity._models.names import Rename
from parity._transfer.next_steps import Difference, Leeway
from parity._transfer.optimizers import plan_optimizer_copy
from parity._transfer.weights import plan_transfer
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
    total_steps: int | None = None,
    allow: Collection[Difference] = (),
) -> Any:
    """Copy a training run from one `Learner` to another, in either framework.

    The weights, optimizer moments, schedule position, balancer state, loader position and step
    count are copied. Random generators are not, since the frameworks have none in common.

    Build the target with the same settings as the source. Either may be sharded over any mesh;
    every process must then make the call, and holds the whole state in host memory.

    Args:
        source_learner: A `Learner` of `torch_impl.training` or `jax_impl.training`.
        target_learner: The `Learner` to write, of either package.
        *example_args: Inputs to run both models on, if names alone do not pair their weights. The
            models must then be unsharded.
        rename: Maps torch's names to JAX's, as in `copy_weights`.
        layout: Where inputs and outputs have their channels, as in `copy_weights`.
        torch_call: Runs a torch model as `torch_call(module, *args)`.
        jax_call: Runs a JAX model as `jax_call(module, *args)`.
        total_steps: The length of the whole run, as in `copy_optimizer_state`.
        allow: The differences between the optimizers that are meant, as in `copy_optimizer_state`.

    Returns:
        `target_learner`, changed in place.

    Raises:
        TypeError: If either of the two is not a `Learner`.
        ValueError: If their settings or parts differ, or `copy_optimizer_state` would refuse their
            optimizers. The message names the difference, and the target is unchanged.

    Examples:
        A run that has taken one step in torch continues from there in JAX:

        >>> import torch
        >>> from flax import nnx
        >>> from jax_impl import models as jax_models, training as jax_training
        >>> from parity import copy_run
        >>> from torch_impl import models, training
        >>> model = models.SlabVLM(vocabulary=8, width=16, slabs=1)
        >>> source = training.Learner(model, model.configure_optimizer(1e-3))
        >>> _ = source.step({"tokens": torch.tensor([[1, 2, 3]])})
        >>> port = jax_models.SlabVLM(vocabulary=8, width=16, slabs=1, rngs=nnx.Rngs(0))
        >>> target = jax_training.Learner(port, port.configure_optimizer(1e-3))
        >>> copy_run(source, target).steps
        1
    """
    source = _Run(source_learner, "source_learner")
    target = _Run(target_learner, "target_learner")
    check_same_run(source.describe(), target.describe(), "source_learner")
    transfer = plan_transfer(
        source.model, target.model, example_args, rename, layout, torch_call, jax_call
    )
    move_optimizer = plan_optimizer_copy(
        source.optimizer, target.optimizer, transfer, Leeway(total_steps, allow)
    )
    weights, states = transfer.weights(), source.states()
    for name, state in states.items():
        copy.copy(getattr(target_learner, name)).load_state_dict(state)  # validates the state

    transfer.target.assign(weights)
    target.load(move_optimizer(), states)
    target_learner.steps = source_learner.steps
    target_learner.last_checkpoint = source_learner.last_checkpoint
    return target_learner


class _Run:
    """A learner of either framework. In JAX the learner holds its parts' states; in torch they do."""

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
                found[f"the balancer's {name}"] = _format_setting(getattr(balancer, name))
            found |= {f"the term {term.name}": _format_setting(term) for term in balancer.terms}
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

            from parity._models.pytree_models import cast_and_shard_like

            learner = self._learner
            learner.optimizer_state = optimizer[1]
            balancer_state = loaded.get("balancer")
            learner.balancer_state = jax.tree.map(
                cast_and_shard_like, learner.balancer_state, balancer_state
            )


def _unwrapped(model: Any) -> Any:
    """Remove DDP's wrapper, and replace any parameters that FSDP2 has gathered by their shards."""
    import torch

    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in (m for m in model.modules() if isinstance(m, fsdp.FSDPModule)):
            module.reshard()
    return model.module if isinstance(model, torch.nn.parallel.DistributedDataParallel) else model


def _format_setting(value: Any) -> str:
    """Format a setting for comparison. User functions differ by framework, so they all compare equal."""
    if dataclasses.is_dataclass(value):
        fields = (
            f"{x.name}={_format_setting(getattr(value, x.name))}" for x in dataclasses.fields(value)
        )
        return f"{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, int | float) and value == float(value):
        return repr(float(value)).removesuffix(".0")
    return "a function" if callable(value) else repr(value)
