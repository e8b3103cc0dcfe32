"""One optimizer step over micro-batches and devices, and the state that a run resumes from."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.tree_util import keystr

from jax_impl.balance import Balancer
from jax_impl.optim import SlabTransformation
from jax_impl.training._base import VisionLanguageModel
from jax_impl.training._batches import Batch
from jax_impl.training._checkpoint import Arrays, as_read, check_path
from jax_impl.training._loader import SeededLoader
from jax_impl.training._mesh import broadcast_batch, on_first, shard_micro_batches
from jax_impl.training._step import RunState, Stepper, evaluate
from twinspec.training import (
    CheckpointFolder,
    StepReport,
    TokenCounts,
    check_model,
    check_same_run,
    describe_run,
    drained,
    interrupt_deferred,
    unsound_loss,
    unsound_step,
)

_METHODS = (
    "training_step",
    "trainable",
    "on_train_start",
    "on_after_backward",
    "on_before_zero_grad",
)


class Learner:
    """Trains a `VisionLanguageModel` in place, with a step that is compiled for each shape of batch.

    Every process makes the same calls, and the methods are those of `torch_impl.training.Learner`.

    Args:
        model: As `parallelize` returns it.
        optimizer: An optax transformation, with the schedule inside it. It gets the loss as `value`,
            which `reduce_on_plateau` reads. A line search is not supported.
        balancer: Its terms are the model's `losses`. Without one they are added.
        loader: Only so that its position is saved.

    Attributes:
        steps: How many have been taken.
        last_checkpoint: The last that this run saved or resumed. It saves after no other.
        optimizer_state: Sharded as the parameters are.
    """

    def __init__(
        self,
        model: VisionLanguageModel,
        optimizer: optax.GradientTransformation,
        *,
        balancer: Balancer | None = None,
        loader: SeededLoader | None = None,
        mesh: Mesh | None = None,
    ) -> None:
        check_model(model, _METHODS)
        if mesh is None and jax.process_count() > 1:
            raise ValueError(
                f"mesh is None, but there are {jax.process_count()} processes; pass the model's mesh"
            )
        self.model, self.optimizer, self.balancer = model, optimizer, balancer
        self.loader, self.mesh = loader, mesh
        self.steps, self._started = 0, False
        self.last_checkpoint: Path | None = None
        self.optimizer_state = self._placed(optimizer.init(nnx.state(model, nnx.Param)))
        self.balancer_state = self._placed(balancer and balancer.init())
        stepper = Stepper(optimizer, balancer)
        # Left to itself XLA may move the state, and the second step would compile again.
        whole = mesh and NamedSharding(mesh, PartitionSpec())
        kept = mesh and (jax.tree.map(lambda x: x.sharding, self._state), whole, whole)
        self._step = jax.jit(stepper.step, static_argnums=(0, 4), out_shardings=kept)
        self._evaluate = jax.jit(evaluate, static_argnums=0, out_shardings=whole)

    def step(self, batches: Batch | Sequence[Batch], *, stats: bool = False) -> StepReport:
        """One update from this process's batch, or from a list of micro-batches.

        Raises:
            ValueError: On every process and before the update, if a loss or gradient is not finite.
        """
        if stats and not isinstance(self.optimizer, SlabTransformation):
            raise TypeError(
                "stats needs the optimizer to be a slab_adamw, outside any chain; "
                "clip in the model's on_after_backward"
            )
        if not self._started:
            self._started = True
            self.model.on_train_start()
        state, *found = self._step(
            nnx.graphdef(self.model), self._state, self._share(batches), np.int32(self.steps), stats
        )
        report, finite = jax.device_get(found)
        metrics = {name: float(value) for name, value in report.metrics.items()}
        if report.balance:  # it knows which terms are active
            report.balance.check()
        elif not math.isfinite(metrics["loss"]):
            raise unsound_loss(self.steps, metrics)
        for path, _ in (leaf for leaf in jax.tree.leaves_with_path(finite) if not leaf[1]):
            raise unsound_step(
                self.steps, f"the gradient of {keystr(path[:-1], simple=True, separator='.')}"
            )
        self._state, self.steps = state, self.steps + 1
        return StepReport(metrics, TokenCounts(*(x.item() for x in report.counts)), *report[2:])

    def evaluate(self, batches: Batch | Iterable[Batch]) -> dict[str, float]:
        """`validation_step`'s metrics, as means over all the batches' tokens on all processes."""
        shared = self._share(drained(batches))
        metrics = self._evaluate(nnx.graphdef(self.model), *self._state[:2], shared)
        return {name: float(value) for name, value in metrics.items()}

    def save(
        self,
        folder: str | os.PathLike[str],
        settings: Mapping[str, Any] | None = None,
        *,
        keep: int = 2,
    ) -> Path:
        """Add a checkpoint to the folder, which all processes must see, and drop all but the last `keep`."""
        check_path(folder)
        state: dict[str, Any] = {"run": self._describe()}
        if self.balancer:
            state["balancer"] = self.balancer.state_dict(self.balancer_state)
        if self.loader:
            state["loader"] = self.loader.state_dict()
        checkpoints = CheckpointFolder(folder, settings, "jax", on_first)
        try:
            with interrupt_deferred():
                write = self._arrays().write
                return checkpoints.save(self.steps, state, write, keep, own=self.last_checkpoint)
        finally:
            self.last_checkpoint = checkpoints.published or self.last_checkpoint

    def resume(
        self, folder: str | os.PathLike[str], settings: Mapping[str, Any] | None = None
    ) -> bool:
        """Go on from the folder's last whole checkpoint, on any mesh. False if it has none.

        A damaged one is set aside with a warning.
        """
        check_path(folder)
        found = CheckpointFolder(folder, settings, "jax", on_first).latest()
        if found is None:
            return False
        path, manifest = found
        saved = manifest["state"]
        ours = self._describe()
        check_same_run(as_read(saved["run"], ours), ours)
        balanced = self._placed(self.balancer and self.balancer.load_state_dict(saved["balancer"]))
        if self.loader:
            self.loader.load_state_dict(saved["loader"])
        self._state = self._arrays().read(path)._replace(balancer=balanced)
        self.steps, self.last_checkpoint = manifest["step"], path.parent
        return True

    @property
    def _state(self) -> RunState:
        return RunState.of(self.model, self.optimizer_state, self.balancer_state)

    @_state.setter
    def _state(self, state: RunState) -> None:
        nnx.update(self.model, state.params, state.variables)
        self.optimizer_state, self.balancer_state = state.optimizer, state.balancer

    def _arrays(self) -> Arrays:
        return Arrays(self._state._replace(balancer=None))

    def _describe(self) -> dict[str, str]:
        parts = [name for name in ("balancer", "loader") if getattr(self, name)]
        return self._arrays().describe() | describe_run(self.model, parts)

    def _placed(self, tree: Any) -> Any:
        """What is not on the mesh yet, such as a count, is copied to all its devices."""
        if self.mesh is None:
            return tree
        whole = NamedSharding(self.mesh, PartitionSpec())
        return jax.tree.map(
            lambda x: (
                x if isinstance(x.sharding, NamedSharding) else jax.device_put(np.asarray(x), whole)
            ),
            tree,
        )

    def _share(self, batches: Batch | Sequence[Batch]) -> Batch:
        return shard_micro_batches(broadcast_batch(batches, self.mesh), self.mesh)
