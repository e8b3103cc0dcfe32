"""One optimizer step over micro-batches and ranks, and the state that a run resumes from."""

import contextlib
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from torch_impl._sums import wide_dtype
from torch_impl.balance import Balancer, BalanceReport
from torch_impl.devices import on_accelerator
from torch_impl.optim import SlabAdamW
from torch_impl.optim._shards import local
from torch_impl.training._base import VisionLanguageModel
from torch_impl.training._batches import Batch, own_counts, summarise
from torch_impl.training._checkpoint import Arrays
from torch_impl.training._loader import SeededLoader
from torch_impl.training._mesh import broadcast_batch, gather_over_data, on_first, world
from twinspec.training import (
    CheckpointFolder,
    StepReport,
    TokenCounts,
    check_model,
    check_same_run,
    describe_run,
    drained,
    interrupt_deferred,
    micro_batches,
    unsound_loss,
    unsound_step,
)

_METHODS = ("training_step", "on_train_start", "on_after_backward", "on_before_zero_grad")


class Learner:
    """Trains a `VisionLanguageModel`. Every rank makes the same calls.

    Args:
        model: As `parallelize` returns it.
        scheduler: Stepped after each optimizer step.
        balancer: Its terms are the model's `losses`. Without one they are added.
        loader: Only so that its position is saved.

    Attributes:
        steps: How many have been taken.
        last_checkpoint: The last that this run saved or resumed. It saves after no other.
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
        check_model(model, _METHODS)
        if mesh is None and world()[1] > 1:
            raise ValueError(
                f"mesh is None, but there are {world()[1]} processes; pass the model's mesh"
            )
        if hasattr(model, "_orig_mod"):
            raise TypeError(
                "torch.compile's wrapper passes training_step by; call model.compile() instead"
            )
        if isinstance(scheduler, ReduceLROnPlateau):
            raise TypeError("ReduceLROnPlateau needs a metric; leave it out, and step it yourself")
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.balancer, self.loader, self.mesh = balancer, loader, mesh
        self.steps, self._started = 0, False
        self.last_checkpoint: Path | None = None

    def step(self, batches: Batch | Sequence[Batch], *, stats: bool = False) -> StepReport:
        """One update from this rank's batch, or from a list of micro-batches.

        Args:
            stats: Collect slab statistics, for which the optimizer must be a `SlabAdamW`.

        Raises:
            ValueError: On every rank and before the update, if a loss or gradient is not finite.
        """
        if stats and not isinstance(self.optimizer, SlabAdamW):
            raise TypeError(f"stats needs a SlabAdamW, not a {type(self.optimizer).__name__}")
        if not self._started:
            self._started = True
            self.model.on_train_start()
        parts, counts = self._share(batches)
        self.model.zero_grad()
        with self._undone_on_error():
            figures, balance = self._backward(parts, counts.normalizer)
            self.model.on_after_backward()
            metrics = self._averaged(figures)
            if not (self.balancer or math.isfinite(metrics["loss"])):  # a balancer checks its own
                raise unsound_loss(self.steps, metrics)
            self._require_finite_gradients()
        optimizer: Any = self.optimizer
        measured = optimizer.step_with_stats() if stats else optimizer.step()
        self.model.on_before_zero_grad()
        self.model.zero_grad()
        torch.clear_autocast_cache()  # an enclosing autocast would go on with the old weights
        if self.scheduler:
            self.scheduler.step()
        self.steps += 1
        return StepReport(metrics, counts, balance, measured)

    def evaluate(self, batches: Batch | Iterable[Batch]) -> dict[str, float]:
        """`validation_step`'s metrics, as means over all the batches' tokens on all ranks."""
        parts, counts = self._share(drained(batches))
        return self._averaged(
            [self.model.validation_step(part, counts.normalizer).metrics for part in parts]
        )

    def save(
        self,
        folder: str | os.PathLike[str],
        settings: Mapping[str, Any] | None = None,
        *,
        keep: int = 2,
    ) -> Path:
        """Add a checkpoint to the folder, which all ranks must see, and drop all but the last `keep`.

        Args:
            settings: JSON data that `resume` must be given again.
        """
        state = {name: part.state_dict() for name, part in self._plain_parts().items()}
        checkpoints = CheckpointFolder(folder, settings, "torch", on_first)
        state["run"] = self._describe()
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

        A damaged one is set aside with a warning. The files use pickle, so they must be trusted.
        """
        found = CheckpointFolder(folder, settings, "torch", on_first).latest()
        if found is None:
            return False
        path, manifest = found
        check_same_run(manifest["state"]["run"], self._describe())
        for name, part in self._plain_parts().items():
            part.load_state_dict(manifest["state"][name])
        self._arrays().read(path)
        self.steps, self.last_checkpoint = manifest["step"], path.parent
        return True

    def _arrays(self) -> Arrays:
        return Arrays(self.model, self.optimizer, self.scheduler)

    def _plain_parts(self) -> dict[str, Any]:
        parts = {"balancer": self.balancer, "loader": self.loader}
        return {name: part for name, part in parts.items() if part is not None}

    def _describe(self) -> dict[str, str]:
        return self._arrays().describe() | describe_run(self.model, self._plain_parts())

    def _share(self, batches: Batch | Sequence[Batch]) -> tuple[list[Batch], TokenCounts[float]]:
        parts = micro_batches(broadcast_batch(batches, self.mesh))
        by_rank = gather_over_data(own_counts(parts), self.mesh)
        if len(set(numbers := by_rank[:, 0].tolist())) > 1:
            raise ValueError(
                f"the ranks hold {numbers} micro-batches; give all the same number, empty ones if need be"
            )
        return parts, summarise(by_rank)

    def _backward(
        self, parts: list[Batch], normalizer: float
    ) -> tuple[list[Mapping[str, Tensor]], BalanceReport | None]:
        figures, report = [], None
        for number, part in enumerate(parts, 1):
            last = number == len(parts)
            waits = hasattr(self.model, "no_sync") and (self.balancer or not last)
            with self.model.no_sync() if waits else contextlib.nullcontext():  # type: ignore[operator]
                metrics, loss, losses = self.model.training_step(part, normalizer)
                if self.balancer:
                    report = self.balancer.backward(losses, self.model, step=self.steps, last=last)
                else:
                    loss.backward()
            figures.append(metrics)
            del loss, losses  # frees the graph that a balancer keeps
        return figures, report

    def _averaged(self, figures: list[Mapping[str, Tensor]]) -> dict[str, float]:
        names = list(figures[0])
        own = torch.stack([torch.stack([part[name] for name in names]) for part in figures]).sum(0)
        return dict(zip(names, gather_over_data(own, self.mesh).mean(0).tolist(), strict=True))

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        balanced = self.balancer and self.balancer.state_dict()
        try:
            yield
        except Exception as error:
            _abandon_pass(self.model, error)
            self.model.zero_grad()
            for buffer, before in buffers:
                buffer.detach().copy_(before)
            if self.balancer and balanced:
                self.balancer.load_state_dict(balanced)
            raise

    def _require_finite_gradients(self) -> None:
        """With a flag for every parameter, since ranks may differ in which have a gradient."""
        named = dict(self.model.named_parameters())
        faults = _faulty_gradients(list(named.values())).int()
        if self.mesh is not None:
            torch.distributed.all_reduce(faults)
        for index in faults.nonzero()[:1, 0].tolist():
            raise unsound_step(self.steps, f"the gradient of {list(named)[index]}")


def _abandon_pass(model: torch.nn.Module, error: Exception) -> None:
    """FSDP2 would take a backward pass that has raised to be going on, and spoil the next step."""
    if not isinstance(model, FSDPModule):
        return
    if hasattr(model, "reset_iter_state"):
        model.zero_grad()  # of the gathered parameters, which the reset hides but does not clear
        model.reset_iter_state()
    elif not isinstance(error, ValueError):  # ours are raised between the passes
        warnings.warn(
            f"FSDP2 in torch {torch.__version__} cannot recover from an error in a backward pass; "
            "start again from a checkpoint, or upgrade torch",
            stacklevel=4,
        )


def _faulty_gradients(params: Sequence[Tensor]) -> Bool[Tensor, " params"]:
    """A sum is finite only if all its terms are."""
    grads = {
        index: local(param.grad) for index, param in enumerate(params) if param.grad is not None
    }
    by_dtype: dict[torch.dtype, list[int]] = {}
    for index, grad in grads.items():
        by_dtype.setdefault(grad.dtype, []).append(index)
    sums = [torch.zeros((), device=params[0].device)] * len(params)
    for dtype, indices in by_dtype.items():
        wide = wide_dtype(dtype)
        alike = [
            x.coalesce().values() if x.is_sparse else x for x in map(grads.__getitem__, indices)
        ]
        if on_accelerator(alike[0]):
            found = list(torch._foreach_norm(alike, 1, dtype=wide))
        else:
            found = [grad.sum(dtype=wide) for grad in alike]
        for index, total in zip(indices, found, strict=True):
            sums[index] = total
    return ~torch.stack(sums).isfinite()
