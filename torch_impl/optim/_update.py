"""One AdamW update on torch's fused kernel, with or without statistics."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from torch_impl.optim._layouts import (
    batches,
    empty_working_copy,
    has_same_layout,
    is_fusable,
    match_layouts,
)
from torch_impl.optim._meter import Member
from torch_impl.optim._shards import local
from torch_impl.optim._stats import make_meter
from twinspec.optim import Group, StepStats

MOMENTS = ("exp_avg", "exp_avg_sq")

State = Mapping[Tensor, dict[str, Tensor]]  # An optimizer's `state`, which is a defaultdict.


class Hyperparameters(NamedTuple):
    """The keyword arguments of torch's functional `adamw`."""

    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float


def hyperparameters(group: dict[str, Any]) -> Hyperparameters:
    warmup_factor = min(1, (group["step"] + 1) / max(group["warmup"], 1))
    lr = group["lr"] * group["lr_scale"] * warmup_factor
    beta1, beta2 = group["betas"]
    return Hyperparameters(lr, beta1, beta2, group["weight_decay"], group["eps"])


def params_to_update(group: dict[str, Any]) -> Iterator[Tensor]:
    """Yields the parameters that have a gradient and are not frozen at this step."""
    members = zip(group["params"], group["param_names"], group["thaw_steps"], strict=True)
    for param, name, thaw_step in members:
        if param.grad is not None and group["step"] >= thaw_step:
            if param.grad.is_sparse:
                raise TypeError(f"{name} has a sparse gradient, which AdamW does not support")
            yield param


def update(state: State, to_update: Mapping[Tensor, Hyperparameters]) -> None:
    # Each call of the kernel has a fixed cost, so groups with equal settings share one.
    by_settings: dict[tuple[Hyperparameters, torch.dtype], list[Tensor]] = {}
    for param, settings in to_update.items():
        by_settings.setdefault((settings, param.dtype), []).append(param)
    for (settings, _), params in by_settings.items():
        # The kernel gets local shards, since one call cannot take DTensors of several meshes.
        in_place: list[tuple[Tensor, Tensor]] = []
        copied: list[tuple[Tensor, Tensor]] = []
        for pair in ((param, local(param)) for param in params):
            (in_place if is_fusable(pair[1]) else copied).append(pair)
        _fused_step(state, in_place, settings)
        for batch in batches(copied):
            owners, shards = map(list, zip(*batch, strict=True))
            working = [empty_working_copy(shard) for shard in shards]
            torch._foreach_copy_(working, shards)
            _fused_step(state, list(zip(owners, working, strict=True)), settings)
            torch._foreach_copy_(shards, working)
    # The kernel leaves the versions alone, but a backward pass that needs the old weights must raise.
    torch.autograd.graph.increment_version(list(to_update))


def update_with_stats(
    state: State,
    to_update: Mapping[Tensor, Hyperparameters],
    param_groups: Sequence[dict[str, Any]],
    plan: tuple[Group, ...],
) -> StepStats:
    """Updates one of the meter's buckets at a time, so that only that bucket needs a copy."""
    groups = enumerate(param_groups)
    members = [Member(index, param) for index, group in groups for param in group["params"]]
    meter = make_meter([param for _, param in members])
    for bucket in meter.buckets(members):
        stepped = [member for member in bucket if member.param in to_update]
        before = meter.snapshot([param for _, param in bucket])
        update(state, {param: to_update[param] for _, param in stepped})
        meter.record_weights(bucket, before)
        del before
        # The gradients come last, since the update has brought them into the cache.
        meter.record_gradients(stepped, [cast(Tensor, param.grad) for _, param in stepped])
    return meter.summarise(plan)


def state_of(state: State, param: Tensor, weights: Tensor | None = None) -> dict[str, Tensor]:
    """Returns a parameter's state, after creating it or converting it to the layout of `weights`."""
    entry = state[param]
    if not entry:
        entry["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
        entry.update({name: empty_working_copy(param).zero_() for name in MOMENTS})
    elif weights is not None and not (
        has_same_layout(weights, local(entry["exp_avg"])) and entry["step"].device == param.device
    ):
        # The model has been moved or cast, or the state has been loaded.
        entry["step"] = entry["step"].to(param.device)
        entry.update({name: empty_working_copy(param).copy_(entry[name]) for name in MOMENTS})
    return entry


def _fused_step(state: State, pairs: list[tuple[Any, Tensor]], settings: Hyperparameters) -> None:
    """Each pair is a parameter, and the tensor that holds its values for the kernel."""
    if not pairs:
        return
    entries = [state_of(state, param, weights) for param, weights in pairs]
    adamw(
        [weights for _, weights in pairs],
        match_layouts([x for _, x in pairs], [local(param.grad) for param, _ in pairs]),
        [local(entry["exp_avg"]) for entry in entries],
        [local(entry["exp_avg_sq"]) for entry in entries],
        [],
        [entry["step"] for entry in entries],
        fused=True,
        amsgrad=False,
        maximize=False,
        **settings._asdict(),
    )
