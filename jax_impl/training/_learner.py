"""The training loop's steps, and the checkpoints that a run resumes from."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_impl.balance import Balancer
from jax_impl.optim import SlabTransformation
from jax_impl.training._base import VisionLanguageModel
from jax_impl.training._batches import Batch
from jax_impl.training._checkpoint import Arrays, check_path, migrate_description
from jax_impl.training._loader import SeededLoader
from jax_impl.training._mesh import broadcast_batch, on_rank_zero, shard_micro_batches
from jax_impl.training._step import RunState, check_finite, evaluate, train_step
from twinspec.training import (
    CheckpointFolder,
    StepReport,
    TokenCounts,
    check_model,
    check_same_run,
    collect_batches,
    defer_interrupt,
    describe_run,
)

_MODEL_METHODS = (
    "training_step",
    "trainable",
    "on_train_start",
    "on_after_backward",
    "on_before_zero_grad",
)


class Learner:
    """Trains a `VisionLanguageModel` in place, and saves and resumes the run.

    A step accumulates gradients over micro-batches and devices, and checks that they are finite
    before it updates the weights. It is compiled once for each shape of batch. Every process
    must make the same calls.

    Args:
        model: The model, as `parallelize` returns it.
        optimizer: An optax transformation, with the schedule inside it. It gets the loss as `value`,
            which `reduce_on_plateau` reads. A line search is not supported.
        balancer: Combines the model's named `losses`. Without one they are summed.
        loader: A loader whose position is saved and resumed. The learner does not read from it.
        mesh: The model's mesh. It is required when there are several processes.

    Attributes:
        steps (int): The number of steps taken, including those before a resume.
        last_checkpoint (Path | None): The checkpoint that this run last saved or resumed.
        optimizer_state (Any): The optimizer's state, sharded as the parameters are.
        balancer_state (Any): The balancer's state, or None.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from flax import nnx
        >>> from jax_impl.training import Learner, VisionLanguageModel
        >>> class Bigram(nnx.Module):  # starts from uniform predictions over 4 tokens
        ...     def __init__(self):
        ...         self.table = nnx.Param(jnp.zeros((4, 4)))
        ...     def __call__(self, tokens, attention_mask, prefix, prefix_mask):
        ...         return self.table[tokens]
        >>> parts = nnx.identity, nnx.identity, Bigram()
        >>> model = VisionLanguageModel(*parts, frame_shape=(1, 2, 2))
        >>> learner = Learner(model, optax.sgd(1.0))
        >>> batch = {"tokens": jnp.array([[1, 2]])}
        >>> round(learner.step(batch).metrics["loss"], 4)  # log(4)
        1.3863
        >>> round(learner.evaluate(batch)["loss"], 4)  # log(1 + 3 / e)
        0.7437
        >>> learner.save("run").name
        'step-00000001'
        >>> learner.resume("run")
        True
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
        check_model(model, _MODEL_METHODS)
        processes = jax.process_count()
        if mesh is None and processes > 1:
            raise ValueError(
                f"mesh is None, but there are {processes} processes; pass the model's mesh"
            )
        self.model, self.optimizer, self.balancer = model, optimizer, balancer
        self.loader, self.mesh = loader, mesh
        self.steps, self._started = 0, False
        self.last_checkpoint: Path | None = None
        self.optimizer_state = self._replicate(optimizer.init(nnx.state(model, nnx.Param)))
        self.balancer_state = self._replicate(balancer and balancer.init())
        # Without `out_shardings` XLA may reshard the state, and the second step would compile again.
        replicated = mesh and NamedSharding(mesh, PartitionSpec())
        state_shardings = mesh and jax.tree.map(lambda x: x.sharding, self._state)
        shardings = mesh and (state_shardings, replicated, replicated)
        self._step = jax.jit(
            partial(train_step, optimizer, balancer), static_argnums=(0, 4), out_shardings=shardings
        )
        self._evaluate = jax.jit(evaluate, static_argnums=0, out_shardings=replicated)

    def step(self, batches: Batch | Sequence[Batch], *, stats: bool = False) -> StepReport:
        """Take one optimizer step on the mean loss of all tokens.

        Args:
            batches: This process's batch, or a list of its micro-batches.
            stats: Whether to collect slab statistics. The optimizer must then be a `slab_adamw`.

        Returns:
            The metrics and token counts of the whole step, the same on every process.

        Raises:
            ValueError: If a loss or a gradient is not finite. It is raised on every process, and
                the weights are left as they were.
        """
        if stats and not isinstance(self.optimizer, SlabTransformation):
            raise TypeError(
                "stats needs the optimizer to be a slab_adamw, outside any chain; "
                "clip in the model's on_after_backward"
            )
        if not self._started:
            self._started = True
            self.model.on_train_start()
        parts = self._distribute(batches)
        state, *outputs = self._step(
            nnx.graphdef(self.model), self._state, parts, np.int32(self.steps), stats
        )
        report, finite = jax.device_get(outputs)
        metrics = {name: float(value) for name, value in report.metrics.items()}
        check_finite(self.steps, metrics, report.balance, finite)
        self._state, self.steps = state, self.steps + 1
        return StepReport(metrics, TokenCounts(*(x.item() for x in report.counts)), *report[2:])

    def evaluate(self, batches: Batch | Iterable[Batch]) -> dict[str, float]:
        """Run the model's `validation_step`, and average its metrics over all tokens.

        Args:
            batches: This process's batch, or an iterable of batches such as a loader. All of them
                are held in memory at once.

        Returns:
            The metrics by name, including "accuracy", over the batches of all processes.
        """
        parts = self._distribute(collect_batches(batches))
        metrics = self._evaluate(nnx.graphdef(self.model), *self._state[:2], parts)
        return {name: float(value) for name, value in metrics.items()}

    def save(
        self,
        folder: str | os.PathLike[str],
        settings: Mapping[str, Any] | None = None,
        *,
        keep: int = 2,
    ) -> Path:
        """Add a checkpoint to a folder atomically, and delete the older ones.

        It holds the model, the optimizer, the schedule, the balancer, the random state and the
        loader's position. Saving the same step again replaces its checkpoint.

        Args:
            folder: The run's folder, which all processes must see.
            settings: JSON data that `resume` must be given again, such as the learning rate.
            keep: How many of the newest checkpoints to keep.

        Returns:
            The checkpoint's path, `folder/step-N`.

        Raises:
            ValueError: If another run is saving in the folder, or has a newer checkpoint there.
            OSError: If writing fails. The earlier checkpoints are kept.
        """
        check_path(folder)
        state: dict[str, Any] = {"run": self._describe()}
        if self.balancer:
            state["balancer"] = self.balancer.state_dict(self.balancer_state)
        if self.loader:
            state["loader"] = self.loader.state_dict()
        checkpoints = CheckpointFolder(folder, settings, "jax", on_rank_zero)
        try:
            with defer_interrupt():
                write = self._arrays().write
                return checkpoints.save(
                    self.steps, state, write, keep, previous=self.last_checkpoint
                )
        finally:
            self.last_checkpoint = checkpoints.published or self.last_checkpoint

    def resume(
        self, folder: str | os.PathLike[str], settings: Mapping[str, Any] | None = None
    ) -> bool:
        """Load the newest intact checkpoint of a folder. The mesh may differ from the saved run's.

        A damaged checkpoint is renamed, with a warning.

        Args:
            folder: The folder that was given to `save`.
            settings: The JSON data that was given to `save`.

        Returns:
            True, or False if the folder has no checkpoint or does not exist.

        Raises:
            ValueError: If the checkpoint is from other settings, another kind of run or the other
                framework, or if every checkpoint is damaged.
        """
        check_path(folder)
        latest = CheckpointFolder(folder, settings, "jax", on_rank_zero).latest()
        if latest is None:
            return False
        path, manifest = latest
        saved = manifest["state"]
        current = self._describe()
        check_same_run(migrate_description(saved["run"], current), current)
        balancer_state = self._replicate(
            self.balancer and self.balancer.load_state_dict(saved["balancer"])
        )
        if self.loader:
            self.loader.load_state_dict(saved["loader"])
        self._state = self._arrays().read(path)._replace(balancer=balancer_state)
        self.steps, self.last_checkpoint = manifest["step"], path.parent
        return True

    def _arrays(self) -> Arrays:
        return Arrays(self.model, self.optimizer_state)

    def _json_parts(self) -> list[str]:
        return [name for name in ("balancer", "loader") if getattr(self, name)]

    def _describe(self) -> dict[str, str]:
        return self._arrays().describe() | describe_run(self.model, self._json_parts())

    def _distribute(self, batches: Batch | Sequence[Batch]) -> Batch:
        return shard_micro_batches(broadcast_batch(batches, self.mesh), self.mesh)

    def _replicate(self, tree: Any) -> Any:
        """Copy the arrays that are not on the mesh yet, such as step counts, to all its devices."""
        if self.mesh is None:
            return tree
        replicated = NamedSharding(self.mesh, PartitionSpec())

        def replicate(x: Any) -> Any:
            on_mesh = isinstance(x.sharding, NamedSharding)
            return x if on_mesh else jax.device_put(np.asarray(x), replicated)

        return jax.tree.map(replicate, tree)

    @property
    def _state(self) -> RunState:
        return RunState.of(self.model, self.optimizer_state, self.balancer_state)

    @_state.setter
    def _state(self, state: RunState) -> None:
        nnx.update(self.model, state.params, state.variables)
        self.optimizer_state, self.balancer_state = state.optimizer, state.balancer
