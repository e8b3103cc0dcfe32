"""AdamW over slab groups, on torch's fused kernel."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from torch_impl.optim._groups import Model, group_parameters, param_group
from torch_impl.optim._layouts import (
    batches,
    is_alike,
    laid_out_like,
    moment_dtype,
    suits_the_kernel,
    working_like,
)
from torch_impl.optim._meter import Member
from torch_impl.optim._shards import local, reduce_gradient_
from torch_impl.optim._state import FORMAT_VERSION, check_state
from torch_impl.optim._stats import make_meter
from torch_impl.optim._takeover import groups_by_parameter, settings_of, splits
from twinspec.optim import (
    AUTO_RULES,
    BETAS,
    EPS,
    LR,
    WEIGHT_DECAY,
    GroupRules,
    StepStats,
    check_adam_settings,
    describe_groups,
)

_MOMENTS = ("exp_avg", "exp_avg_sq")


class SlabAdamW(torch.optim.Optimizer):
    """AdamW (Loshchilov and Hutter, 2019) with a rate, a decay and statistics for each `slab/role`.

    At step `t`, counted from 0, a group's rate is `lr * lr_scale * min(1, (t + 1) / warmup)`. The
    last two are applied inside `step`, so a scheduler may set `lr` to anything.

    Example:
        >>> model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, batch_first=True), 2)
        >>> optimizer = SlabAdamW(model, lr=1e-3, lr_scales={"attn": 0.5})
        >>> model(torch.ones(1, 3, 8)).sum().backward()
        >>> optimizer.step_with_stats().groups["slab1/attn"].elements
        256

    Args:
        model: A module, or its named parameters.
        rules: The grouping.
        lr_scales: By role, slab, stack, group, or dotted prefix of names. All that match multiply.
        warmup: Steps of linear warm-up, by the same keys. The longest that matches counts.
        freeze: By pattern, how many steps to hold parameters still for; None for good.
        stats_every: Collect statistics at every n-th step, starting with the first.
    """

    def __init__(
        self,
        model: Model,
        lr: float = LR,
        weight_decay: float = WEIGHT_DECAY,
        betas: tuple[float, float] = BETAS,
        eps: float = EPS,
        rules: GroupRules = AUTO_RULES,
        lr_scales: Mapping[str, float] | None = None,
        warmup: Mapping[str, int] | None = None,
        stats_every: int | None = None,
        *,
        freeze: Mapping[str, int | None] | None = None,
    ) -> None:
        check_adam_settings(lr, weight_decay, betas, eps)
        if stats_every is not None and not (isinstance(stats_every, int) and stats_every >= 1):
            raise ValueError(f"stats_every is {stats_every}; pass an integer of 1 or more, or None")
        self.plan, tensors = group_parameters(
            model, rules, lr_scales=lr_scales, warmup=warmup, freeze=freeze
        )
        self.stats_every = stats_every
        self.last_stats: StepStats | None = None
        self._stats_requested = False
        self._to_thaw = {param for params in tensors for param in params if not param.requires_grad}
        groups = [
            param_group(group, params, weight_decay)
            | {
                "warmup": group.warmup,
                "thaw_steps": list(group.thaw_steps),
                "step": 0,
                "format_version": FORMAT_VERSION,
            }
            for group, params in zip(self.plan, tensors, strict=True)
        ]
        super().__init__(
            groups, {"lr": lr, "weight_decay": weight_decay, "betas": tuple(betas), "eps": eps}
        )
        # Finding no state, distributed checkpointing would take a step to make some.
        for param in (param for params in tensors for param in params if not param.is_meta):
            self._state_of(param)
        self._thaw()

    @classmethod
    def from_adamw(
        cls,
        model: torch.nn.Module,
        adamw: torch.optim.Optimizer,
        *,
        rules: GroupRules = AUTO_RULES,
        stats_every: int | None = None,
    ) -> Self:
        """Take over from a plain AdamW in mid-run, so that training goes on as it would have.

        Each parameter keeps its moments, rate and decay. Those that `adamw` lacks stay out. `adamw` is
        left as it is; a scheduler must be built anew, on the result.
        """
        source = groups_by_parameter(adamw)
        named = list(model.named_parameters(remove_duplicate=False))
        if strays := source.keys() - {param for _, param in named}:
            raise ValueError(
                f"adamw holds a tensor of shape {list(strays.pop().shape)} that is not the model's"
            )
        own = [(name, param) for name, param in named if param in source]
        # Those that are frozen now are members too, since `adamw` would train them once they thaw.
        frozen = [param for param in source if not param.requires_grad]
        try:
            for param in frozen:
                param.requires_grad_()
            scales = splits(*group_parameters(own, rules), source)
            optimizer = cls(own, rules=rules, lr_scales=scales, stats_every=stats_every)
        finally:
            for param in frozen:
                param.requires_grad_(False)
        steps = max((int(state["step"]) for state in adamw.state.values() if state), default=0)
        for group in optimizer.param_groups:
            group |= settings_of(source[group["params"][0]]) | {"step": steps}
            for param in group["params"]:
                for name, value in adamw.state.get(param, {}).items():
                    optimizer.state[param][name].copy_(value)
        return optimizer

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update. It sets `last_stats` only if they were requested or are due."""
        with torch.enable_grad():
            loss = closure() if closure else None
        due = self.stats_every is not None and self.param_groups[0]["step"] % self.stats_every == 0
        groups = ((group, _settings(group)) for group in self.param_groups)
        moving = {param: settings for group, settings in groups for param in _moving(group)}
        for param in moving:  # here, since later the ranks may take them in different orders
            reduce_gradient_(param)
        if due or self._stats_requested:
            self.last_stats = self._measured_update(moving)
            self._stats_requested = False
        else:
            self._update(moving)
        for group in self.param_groups:
            group["step"] += 1
        self._thaw()
        return loss

    def step_with_stats(self, closure: Callable[[], Any] | None = None) -> StepStats:
        self.request_stats()
        self.step(closure)
        return cast(StepStats, self.last_stats)

    def request_stats(self) -> None:
        """Have the next `step` set `last_stats`, for callers such as `Trainer` and `GradScaler`."""
        self._stats_requested = True

    def describe(self) -> str:
        """A table of the groups."""
        current = [
            replace(
                group,
                lr_scale=live["lr_scale"],
                warmup=live["warmup"],
                thaw_steps=live["thaw_steps"],
            )
            for group, live in zip(self.plan, self.param_groups, strict=True)
        ]
        return describe_groups(current, [group["weight_decay"] for group in self.param_groups])

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As in torch, the saved settings replace this optimizer's. Other groups are refused."""
        check_state(state_dict, self.param_groups)
        super().load_state_dict(state_dict)
        # That has rounded the moments to their parameters' dtype.
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], saved["params"], strict=True):
                if param.dtype != moment_dtype(param) and (state := state_dict["state"].get(key)):
                    wide = {m: state[m].to(param.device, moment_dtype(param)) for m in _MOMENTS}
                    self.state[param].update(wide)
        self._thaw()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) >= len(self.plan):
            raise ValueError(
                "SlabAdamW's groups are fixed; to bring parameters in later, use freeze="
            )
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        own = ("plan", "stats_every", "last_stats", "_stats_requested", "_to_thaw")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _measured_update(self, moving: Mapping[Tensor, "_Settings"]) -> StepStats:
        """Steps one of the meter's bundles at a time, so that only it needs a copy."""
        groups = enumerate(self.param_groups)
        members = [Member(index, param) for index, group in groups for param in group["params"]]
        meter = make_meter([param for _, param in members])
        for bundle in meter.bundles(members):
            stepped = [member for member in bundle if member.param in moving]
            before = meter.hold([param for _, param in bundle])
            self._update({param: moving[param] for _, param in stepped})
            meter.record_weights(bundle, before)
            del before
            # Last, since the update has brought them into the cache.
            meter.record_gradients(stepped, [cast(Tensor, param.grad) for _, param in stepped])
        return meter.summarise(self.plan)

    def _update(self, moving: Mapping[Tensor, "_Settings"]) -> None:
        alike: dict[tuple[_Settings, torch.dtype], list[Tensor]] = {}  # a call has a fixed cost
        for param, settings in moving.items():
            alike.setdefault((settings, param.dtype), []).append(param)
        for (settings, _), params in alike.items():
            # A rank's own parts, since one call cannot take tensors of several meshes.
            direct: list[tuple[Tensor, Tensor]] = []
            others: list[tuple[Tensor, Tensor]] = []
            for pair in ((param, local(param)) for param in params):
                (direct if suits_the_kernel(pair[1]) else others).append(pair)
            self._fused_step(direct, settings)
            for batch in batches(others):
                owners, own = map(list, zip(*batch, strict=True))
                working = [working_like(tensor) for tensor in own]
                torch._foreach_copy_(working, own)
                self._fused_step(list(zip(owners, working, strict=True)), settings)
                torch._foreach_copy_(own, working)
        # The kernel does not, and a backward pass that still needs the old weights must raise.
        torch.autograd.graph.increment_version(list(moving))

    def _fused_step(self, pairs: list[tuple[Any, Tensor]], settings: "_Settings") -> None:
        """Each pair is a parameter, and the tensor that holds its values for the kernel."""
        if not pairs:
            return
        states = [self._state_of(param, weights) for param, weights in pairs]
        adamw(
            [weights for _, weights in pairs],
            laid_out_like([x for _, x in pairs], [local(param.grad) for param, _ in pairs]),
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            maximize=False,
            **settings._asdict(),
        )

    def _state_of(self, param: Tensor, weights: Tensor | None = None) -> dict[str, Tensor]:
        state: dict[str, Tensor] = self.state[param]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
            state.update({moment: working_like(param).zero_() for moment in _MOMENTS})
        elif weights is not None and not (
            is_alike(weights, local(state["exp_avg"])) and state["step"].device == param.device
        ):
            # The model has been moved or cast, or the state has been loaded.
            state["step"] = state["step"].to(param.device)
            state.update({moment: working_like(param).copy_(state[moment]) for moment in _MOMENTS})
        return state

    def _thaw(self) -> None:
        """Switch gradients on, once, for parameters that came frozen and whose step is next."""
        for group in self.param_groups if self._to_thaw else ():
            for param, thaw_step in zip(group["params"], group["thaw_steps"], strict=True):
                if thaw_step <= group["step"] and param in self._to_thaw:
                    self._to_thaw.remove(param.requires_grad_())


class _Settings(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    weight_decay: float
    eps: float


def _settings(group: dict[str, Any]) -> _Settings:
    warmed = min(1, (group["step"] + 1) / max(group["warmup"], 1))
    rate = group["lr"] * group["lr_scale"] * warmed
    beta1, beta2 = group["betas"]
    return _Settings(rate, beta1, beta2, group["weight_decay"], group["eps"])


def _moving(group: dict[str, Any]) -> Iterator[Tensor]:
    """The parameters that have a gradient and are not held."""
    members = zip(group["params"], group["param_names"], group["thaw_steps"], strict=True)
    for param, name, thaw_step in members:
        if param.grad is not None and group["step"] >= thaw_step:
            if param.grad.is_sparse:
                raise TypeError(f"{name} has a sparse gradient, which AdamW cannot take")
            yield param
