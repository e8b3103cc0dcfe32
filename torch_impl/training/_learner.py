"""The training loop's steps, and the checkpoints that a run resumes from."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torch_impl.balance import Balancer
from torch_impl.optim import SlabAdamW
from torch_impl.training._base import VisionLanguageModel
from torch_impl.training._batches import Batch, local_counts, reduce_counts
from torch_impl.training._checkpoint import Arrays
from torch_impl.training._loader import SeededLoader
from torch_impl.training._mesh import (
    broadcast_batch,
    gather_over_data,
    on_rank_zero,
    rank_and_world_size,
)
from torch_impl.training._step import evaluate, train_step
from twinspec.training import (
    CheckpointFolder,
    StepReport,
    TokenCounts,
    check_model,
    check_same_run,
    collect_batches,
    defer_interrupt,
    describe_run,
    micro_batches,
)

_MODEL_METHODS = ("training_step", "on_train_start", "on_after_backward", "on_before_zero_grad")


class Learner:
    """Trains a `VisionLanguageModel` in place, and saves and resumes the run.

    A step accumulates gradients over micro-batches and ranks, and checks that they are finite
    before it updates the weights. Every rank must make the same calls.

    Args:
        model: The model, as `parallelize` returns it.
        optimizer: Any optimizer over its parameters that needs no closure.
        scheduler: Is stepped after each optimizer step. `ReduceLROnPlateau` is refused.
        balancer: Combines the model's named `losses`. Without one they are summed.
        loader: A loader whose position is saved and resumed. The learner does not read from it.
        mesh: The model's mesh. It is required when there are several processes.

    Attributes:
        steps (int): The number of steps taken, including those before a resume.
        last_checkpoint (Path | None): The checkpoint that this run last saved or resumed.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from torch_impl.training import Learner, VisionLanguageModel
        >>> class Bigram(nn.Module):  # starts from uniform predictions over 4 tokens
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.table = nn.Parameter(torch.zeros(4, 4))
        ...     def forward(self, tokens, attention_mask, prefix, prefix_mask):
        ...         return self.table[tokens]
        >>> parts = nn.Flatten(2), nn.Identity(), Bigram()
        >>> model = VisionLanguageModel(*parts, frame_shape=(1, 2, 2))
        >>> learner = Learner(model, torch.optim.SGD(model.parameters(), lr=1.0))
        >>> batch = {"tokens": torch.tensor([[1, 2]])}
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
        optimizer: torch.optim.Optimizer,
        scheduler: LRScheduler | None = None,
        *,
        balancer: Balancer | None = None,
        loader: SeededLoader | None = None,
        mesh: DeviceMesh | None = None,
    ) -> None:
        check_model(model, _MODEL_METHODS)
        _, processes = rank_and_world_size()
        if mesh is None and processes > 1:
            raise ValueError(
                f"mesh is None, but there are {processes} processes; pass the model's mesh"
            )
        if hasattr(model, "_orig_mod"):
            raise TypeError(
                "torch.compile's wrapper does not compile training_step; call model.compile() instead"
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TypeError("ReduceLROnPlateau needs a metric; leave it out, and step it yourself")
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.balancer, self.loader, self.mesh = balancer, loader, mesh
        self.steps, self._started = 0, False
        self.last_checkpoint: Path | None = None
        self._hyperparameters = _hyperparameters(optimizer, scheduler)

    def step(self, batches: Batch | Sequence[Batch], *, stats: bool = False) -> StepReport:
        """Take one optimizer step on the mean loss of all tokens.

        Args:
            batches: This rank's batch, or a list of its micro-batches. All ranks need the same
                number of micro-batches.
            stats: Whether to collect slab statistics. The optimizer must then be a `SlabAdamW`.

        Returns:
            The metrics and token counts of the whole step, the same on every rank.

        Raises:
            ValueError: If a loss or a gradient is not finite. It is raised on every rank, and
                the weights are left as they were.
        """
        if stats and not isinstance(self.optimizer, SlabAdamW):
            raise TypeError(f"stats needs a SlabAdamW, not a {type(self.optimizer).__name__}")
        if not self._started:
            self._started = True
            self.model.on_train_start()
        parts, counts = self._distribute(batches)
        report = train_step(
            self.optimizer, self.balancer, self.model, parts, self.steps, stats, counts, self.mesh
        )
        if self.scheduler:
            self.scheduler.step()
        self.steps += 1
        return report

    def evaluate(self, batches: Batch | Iterable[Batch]) -> dict[str, float]:
        """Run the model's `validation_step`, and average its metrics over all tokens.

        Args:
            batches: This rank's batch, or an iterable of batches such as a loader. All of them
                are held in memory at once.

        Returns:
            The metrics by name, including "accuracy", over the batches of all ranks.
        """
        parts, counts = self._distribute(collect_batches(batches))
        return evaluate(self.model, parts, counts, self.mesh)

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
            folder: The run's folder, which all ranks must see.
            settings: JSON data that `resume` must be given again, such as the learning rate.
            keep: How many of the newest checkpoints to keep.

        Returns:
            The checkpoint's path, `folder/step-N`.

        Raises:
            ValueError: If another run is saving in the folder, or has a newer checkpoint there.
            OSError: If writing fails. The earlier checkpoints are kept.
        """
        state = {name: part.state_dict() for name, part in self._json_parts().items()}
        state |= {"run": self._describe(), "hyperparameters": self._hyperparameters}
        checkpoints = CheckpointFolder(folder, settings, "torch", on_rank_zero)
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

        A damaged checkpoint is renamed, with a warning. The files use pickle, so resume only from
        a folder that you trust.

        Args:
            folder: The folder that was given to `save`.
            settings: The JSON data that was given to `save`.

        Returns:
            True, or False if the folder has no checkpoint or does not exist.

        Raises:
            ValueError: If the checkpoint is from other settings, another kind of run or the other
                framework, or if every checkpoint is damaged.
        """
        latest = CheckpointFolder(folder, settings, "torch", on_rank_zero).latest()
        if latest is None:
            return False
        path, manifest = latest
        saved = manifest["state"]
        check_same_run(saved["run"], self._describe())
        # Loading restores these, so a change would be undone without a word.
        before, now = saved.get("hyperparameters", {}), self._hyperparameters
        if changed := [name for name in before if now.get(name, before[name]) != before[name]]:
            raise ValueError(
                f"{changed[0]} was {before[changed[0]]} and is now {now[changed[0]]}. Resume with the "
                "old value, and change it afterwards"
            )
        for name, part in self._json_parts().items():
            part.load_state_dict(saved[name])
        self._arrays().read(path)
        self.steps, self.last_checkpoint = manifest["step"], path.parent
        return True

    def _arrays(self) -> Arrays:
        return Arrays(self.model, self.optimizer, self.scheduler)

    def _json_parts(self) -> dict[str, Any]:
        parts = {"balancer": self.balancer, "loader": self.loader}
        return {name: part for name, part in parts.items() if part is not None}

    def _describe(self) -> dict[str, str]:
        return self._arrays().describe() | describe_run(self.model, self._json_parts())

    def _distribute(
        self, batches: Batch | Sequence[Batch]
    ) -> tuple[list[Batch], TokenCounts[float]]:
        parts = micro_batches(broadcast_batch(batches, self.mesh))
        by_rank = gather_over_data(torch.tensor([len(parts), *local_counts(parts)]), self.mesh)
        if len(set(numbers := by_rank[:, 0].tolist())) > 1:
            raise ValueError(
                f"the ranks hold {numbers} micro-batches; "
                "give each the same number, with empty ones if necessary"
            )
        return parts, reduce_counts(by_rank[:, 1:])


def _hyperparameters(
    optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None
) -> dict[str, str]:
    """The settings that the two were built with, without those that change from step to step."""
    found: dict[str, Any] = {}
    for index, group in enumerate(optimizer.param_groups):
        settings = {name: group.get(name) for name in ("weight_decay", "eps", "lr_scale", "warmup")}
        settings["lr"] = float(group.get("initial_lr", group["lr"]))
        if "max_momentum" not in group:
            settings |= {name: group.get(name) for name in ("betas", "momentum")}
        found |= {f"the {name} of group {index}": x for name, x in settings.items()}
    for name, value in scheduler.state_dict().items() if scheduler else ():
        if not name.startswith("_") and name not in ("last_epoch", "T_cur", "T_i"):
            found[f"the scheduler's {name}"] = value
    return {name: json.dumps(x, default=lambda _: None, skipkeys=True) for name, x in found.items()}
