"""A training step and an evaluation, over a list of micro-batches."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from torch_impl._sums import wide_dtype
from torch_impl.balance import Balancer, BalanceReport
from torch_impl.devices import on_accelerator
from torch_impl.optim._shards import local
from torch_impl.training._base import VisionLanguageModel
from torch_impl.training._batches import Batch
from torch_impl.training._mesh import gather_over_data
from twinspec.optim import StepStats
from twinspec.training import StepReport, TokenCounts, non_finite_loss, non_finite_step

_CORRUPTED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class BackwardOutput(NamedTuple):
    """What the backward passes of a step give besides the gradients."""

    metrics: list[Mapping[str, Tensor]]  # of each micro-batch
    balance: BalanceReport | None


def train_step(
    optimizer: torch.optim.Optimizer,
    balancer: Balancer | None,
    model: VisionLanguageModel,
    batches: list[Batch],
    step: int,
    stats: bool,
    counts: TokenCounts[float],
    mesh: DeviceMesh | None,
) -> StepReport:
    """Update the model in place, unless `check_finite` raises."""
    if model in _CORRUPTED:
        raise RuntimeError(
            f"FSDP2 in torch {torch.__version__} cannot recover from an error in a backward pass; "
            "build the model again and resume from a checkpoint, or upgrade torch"
        )
    model.zero_grad()
    with _roll_back_on_error(model, balancer):
        backward = _accumulate_gradients(balancer, model, batches, counts.normalizer, step)
        model.on_after_backward()
        metrics = _reduce_metrics(backward.metrics, mesh)
        check_finite(step, metrics, backward.balance, model, mesh)
    statistics = _update(optimizer, stats)
    model.on_before_zero_grad()
    model.zero_grad()
    torch.clear_autocast_cache()  # an enclosing autocast would keep using the old weights
    return StepReport(metrics, counts, backward.balance, statistics)


def evaluate(
    model: VisionLanguageModel,
    batches: list[Batch],
    counts: TokenCounts[float],
    mesh: DeviceMesh | None,
) -> dict[str, float]:
    metrics = [model.validation_step(batch, counts.normalizer).metrics for batch in batches]
    return _reduce_metrics(metrics, mesh)


def check_finite(
    step: int,
    metrics: Mapping[str, float],
    balance: BalanceReport | None,
    model: nn.Module,
    mesh: DeviceMesh | None,
) -> None:
    """Raise on every rank if the loss or a gradient is not finite."""
    if balance is None and not math.isfinite(metrics["loss"]):  # a balancer has checked its terms
        raise non_finite_loss(step, metrics)
    # Every parameter has a flag, since ranks may differ in which have a gradient.
    named = dict(model.named_parameters())
    flags = _non_finite(list(named.values())).int()
    if mesh is not None:
        torch.distributed.all_reduce(flags)
    if indices := flags.nonzero()[:1, 0].tolist():
        raise non_finite_step(step, f"the gradient of {list(named)[indices[0]]}")


def _accumulate_gradients(
    balancer: Balancer | None,
    model: VisionLanguageModel,
    batches: list[Batch],
    normalizer: float,
    step: int,
) -> BackwardOutput:
    """Add the gradients of all micro-batches to `.grad`."""
    all_metrics, balance = [], None
    for number, batch in enumerate(batches, 1):
        last = number == len(batches)
        defer_sync = hasattr(model, "no_sync") and (balancer or not last)
        with model.no_sync() if defer_sync else contextlib.nullcontext():  # type: ignore[operator]
            metrics, loss, losses = model.training_step(batch, normalizer)
            if balancer:
                balance = balancer.backward(losses, model, step=step, last=last)
            else:
                loss.backward()
        all_metrics.append(metrics)
        del loss, losses  # frees the graph that a balancer keeps
    return BackwardOutput(all_metrics, balance)


def _reduce_metrics(
    metrics: list[Mapping[str, Tensor]], mesh: DeviceMesh | None
) -> dict[str, float]:
    """Sum over the micro-batches, and average over the ranks."""
    names = list(metrics[0])
    sums = torch.stack([torch.stack([part[name] for name in names]) for part in metrics]).sum(0)
    return dict(zip(names, gather_over_data(sums, mesh).mean(0).tolist(), strict=True))


def _update(optimizer: Any, stats: bool) -> StepStats | None:
    statistics: StepStats | None = optimizer.step_with_stats() if stats else optimizer.step()
    return statistics


def _non_finite(params: Sequence[Tensor]) -> Bool[Tensor, " params"]:
    """Flag each parameter whose gradient has no finite sum, which any NaN or infinity causes."""
    grads = {
        index: local(param.grad) for index, param in enumerate(params) if param.grad is not None
    }
    by_dtype: dict[torch.dtype, list[int]] = {}
    for index, grad in grads.items():
        by_dtype.setdefault(grad.dtype, []).append(index)
    sums = [torch.zeros((), device=params[0].device)] * len(params)
    for dtype, indices in by_dtype.items():
        sum_dtype = wide_dtype(dtype)
        group = [
            x.coalesce().values() if x.is_sparse else x for x in map(grads.__getitem__, indices)
        ]
        if on_accelerator(group[0]):
            totals = list(torch._foreach_norm(group, 1, dtype=sum_dtype))
        else:
            totals = [grad.sum(dtype=sum_dtype) for grad in group]
        for index, total in zip(indices, totals, strict=True):
            sums[index] = total
    return ~torch.stack(sums).isfinite()


@contextlib.contextmanager
def _roll_back_on_error(model: nn.Module, balancer: Balancer | None) -> Iterator[None]:
    """After an error, clear the gradients and restore the buffers and the balancer's state."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    balancer_state = balancer and balancer.state_dict()
    try:
        yield
    except Exception as error:
        _reset_fsdp(model, error)
        model.zero_grad()
        for buffer, saved in buffers:
            buffer.detach().copy_(saved)
        if balancer and balancer_state:
            balancer.load_state_dict(balancer_state)
        raise


def _reset_fsdp(model: nn.Module, error: Exception) -> None:
    """FSDP2 would treat a backward pass that raised as still running, and corrupt the next step."""
    if not isinstance(model, FSDPModule):
        return
    if hasattr(model, "reset_iter_state"):
        model.zero_grad()  # of the unsharded parameters, which the reset hides but does not clear
        model.reset_iter_state()
    elif not isinstance(error, ValueError):  # ours are raised between the passes
        _CORRUPTED.add(model)
