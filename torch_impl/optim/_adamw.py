"""AdamW over slab groups, on torch's fused kernel."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self, cast

import torch
import torch.distributed as dist

from torch_impl.optim._groups import Model, group_parameters, named_tensors, param_group
from torch_impl.optim._layouts import (
    moment_dtype,
)
from torch_impl.optim._shards import reduce_gradient_
from torch_impl.optim._state import FORMAT_VERSION, check_state
from torch_impl.optim._takeover import (
    groups_by_parameter,
    move_scheduler,
    settings_of,
    splitting_scales,
)
from torch_impl.optim._update import (
    MOMENTS,
    hyperparameters,
    params_to_update,
    state_of,
    update,
    update_with_stats,
)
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


class SlabAdamW(torch.optim.Optimizer):
    """AdamW with a learning rate, a weight decay and statistics for each `slab/role` group.

    A slab is one repeated block of the model, such as a transformer layer, and a role is one kind of
    parameter in it. At step `t`, counted from 0, the `n`-th update of a parameter `p` with gradient `g` is:

        lr_t = lr * lr_scale * min(1, (t + 1) / warmup)
        m    = beta1 * m + (1 - beta1) * g
        v    = beta2 * v + (1 - beta2) * g**2
        u    = m / (1 - beta1**n) / (sqrt(v / (1 - beta2**n)) + eps)
        p    = p - lr_t * (u + weight_decay * p)

    The scale and the warm-up are applied inside `step`, so a scheduler may set `lr` to anything. A
    parameter without a gradient is skipped. The moments are at least float32.

    Args:
        model: A module, or its named parameters. One with `requires_grad=False` is left out, unless
            `freeze` gives it a step at which to start training.
        lr: The base learning rate.
        weight_decay: The decoupled weight decay. The roles in `rules.no_decay` get none.
        betas: The decay rates of the first and second moments.
        eps: The constant in the denominator.
        rules: The rules that assign each parameter a slab and a role.
        lr_scales: Learning rate factors, keyed by role, slab, stack, group, or dotted prefix of
            parameter names. Any other key is a pattern, as in `Rule`. All that match a parameter are
            multiplied.
        warmup: Numbers of linear warm-up steps, with the same keys. The longest that matches is used.
        stats_every: Collect statistics at every n-th step, starting with the first.
        freeze: For each pattern, as in `Rule`, the number of steps for which the matching parameters
            are not updated, or None for all steps, which clears their `requires_grad`. The longest
            that matches is used.

    Attributes:
        plan: The groups as they were built, in the order of `param_groups`.
        last_stats: The latest statistics that were collected, or None.

    Raises:
        ValueError: If a key or a pattern matches no parameter, or if every parameter is frozen.

    Examples:
        Adam's first step moves each weight by its learning rate, and these weights start at 1.

        >>> import torch
        >>> from torch_impl.optim import SlabAdamW
        >>> params = {f"layers.{i}.attn.weight": torch.ones(2, 2, requires_grad=True) for i in (0, 1)}
        >>> optimizer = SlabAdamW(params, lr=0.1, weight_decay=0.0, lr_scales={"slab1": 0.5})
        >>> print(optimizer.describe())
        group       tensors  elements  lr scale  decay  warm-up  thaws at
        slab0/attn        1         4         1      0        -         -
        slab1/attn        1         4       0.5      0        -         -
        >>> sum(param.sum() for param in params.values()).backward()
        >>> stats = optimizer.step_with_stats()
        >>> {name: round(group.update_ratio_l2, 4) for name, group in stats.groups.items()}
        {'slab0/attn': 0.1, 'slab1/attn': 0.05}

        If other code calls `step`, request the statistics beforehand.

        >>> optimizer.request_stats()
        >>> optimizer.step()
        >>> round(optimizer.last_stats.slabs["slab0"].weight_norm, 4)
        1.6

    References:
        Loshchilov and Hutter, [Decoupled Weight Decay Regularization](https://arxiv.org/abs/1711.05101),
        2019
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
        named = named_tensors(model)
        self.plan, tensors = group_parameters(
            named, rules, lr_scales=lr_scales, warmup=warmup, freeze=freeze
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
        # If there were no state, distributed checkpointing would take a step to create it.
        for param in (param for params in tensors for param in params if not param.is_meta):
            state_of(self.state, param)
        self._thaw()
        grouped = {param for params in tensors for param in params}
        for param in {param for _, param in named if param.requires_grad} - grouped:
            if _is_replicated(param):  # DDP may already wait for its gradient
                param.register_hook(torch.zeros_like)
            else:
                param.requires_grad_(False)

    @classmethod
    def from_adamw(
        cls,
        model: torch.nn.Module,
        adamw: torch.optim.Optimizer,
        *,
        rules: GroupRules = AUTO_RULES,
        stats_every: int | None = None,
        scheduler: Any = None,
    ) -> Self:
        """Continues the run of a plain AdamW, so that training goes on as it would have.

        Each parameter keeps its moments, learning rate and weight decay, and those that `adamw` lacks
        are left out. `adamw` is not changed.

        Args:
            model: The module that `adamw` trains.
            adamw: A `torch.optim.AdamW`, or an `Adam` whose weight decay is 0 or decoupled.
            rules: The rules that assign each parameter a slab and a role.
            stats_every: Collect statistics at each step that is a multiple of this.
            scheduler: The scheduler of `adamw`, if it has one. From now on it drives the result.

        Returns:
            The new optimizer. A group is split if its parameters had different settings.

        Raises:
            ValueError: If `adamw` uses `amsgrad`, `maximize` or coupled weight decay, or holds a
                tensor that is not the model's.

        Examples:
            >>> import torch
            >>> from torch_impl.optim import SlabAdamW
            >>> model = torch.nn.Linear(2, 1, bias=False)
            >>> adamw = torch.optim.AdamW(model.parameters(), lr=0.01)
            >>> model(torch.ones(2)).backward()
            >>> adamw.step()
            >>> optimizer = SlabAdamW.from_adamw(model, adamw)
            >>> optimizer.param_groups[0]["lr"], optimizer.state[model.weight]["exp_avg"]
            (0.01, tensor([[0.1000, 0.1000]]))
        """
        source = groups_by_parameter(adamw)
        if scheduler is None and any("initial_lr" in group for group in adamw.param_groups):
            raise ValueError(
                "adamw has a scheduler, and a new one might repeat its last decay; pass it as scheduler="
            )
        named = list(model.named_parameters(remove_duplicate=False))
        if unknown := source.keys() - {param for _, param in named}:
            raise ValueError(
                f"adamw holds a tensor of shape {list(unknown.pop().shape)} that is not the model's"
            )
        own = [(name, param) for name, param in named if param in source]
        # Frozen parameters join the groups too, since `adamw` would train them once unfrozen.
        frozen = [param for param in source if not param.requires_grad]
        try:
            for param in frozen:
                param.requires_grad_()
            scales = splitting_scales(*group_parameters(own, rules), source, scheduler is not None)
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
        if scheduler is not None:
            move_scheduler(scheduler, adamw, optimizer)
        return optimizer

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step. It sets `last_stats` only if statistics were requested or are due."""
        with torch.enable_grad():
            loss = closure() if closure else None
        due = self.stats_every is not None and self.param_groups[0]["step"] % self.stats_every == 0
        groups = ((group, hyperparameters(group)) for group in self.param_groups)
        to_update = {
            param: settings for group, settings in groups for param in params_to_update(group)
        }
        # This comes first, since the ranks may update the parameters in different orders.
        for param in to_update:
            reduce_gradient_(param)
        if due or self._stats_requested:
            self.last_stats = update_with_stats(self.state, to_update, self.param_groups, self.plan)
            self._stats_requested = False
        else:
            update(self.state, to_update)
        for group in self.param_groups:
            group["step"] += 1
        self._thaw()
        return loss

    def step_with_stats(self, closure: Callable[[], Any] | None = None) -> StepStats:
        """Takes one step, and collects its statistics.

        Args:
            closure: Evaluates the model again and computes the gradients, as for `step`.

        Returns:
            The statistics, which also become `last_stats`.
        """
        self.request_stats()
        self.step(closure)
        return cast(StepStats, self.last_stats)

    def request_stats(self) -> None:
        """Makes the next `step` set `last_stats`, for when `Trainer` or `GradScaler` calls it."""
        self._stats_requested = True

    def describe(self) -> str:
        """Describes the groups, with their current settings.

        Returns:
            A text table of each group's size, learning rate scale, weight decay, warm-up, and the steps
            at which its frozen parameters start to train.
        """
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
        """Loads a state, including its settings. Raises `ValueError` if it is from other groups."""
        check_state(state_dict, self.param_groups)
        super().load_state_dict(state_dict)
        # torch has cast the moments to their parameters' dtype, so restore their precision.
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], saved["params"], strict=True):
                if param.dtype != moment_dtype(param) and (state := state_dict["state"].get(key)):
                    moments = {m: state[m].to(param.device, moment_dtype(param)) for m in MOMENTS}
                    self.state[param].update(moments)
        self._thaw()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Raises `ValueError`, since the groups are fixed when the optimizer is built."""
        if len(self.param_groups) >= len(self.plan):
            raise ValueError(
                "SlabAdamW's groups are fixed; to start training parameters later, use freeze="
            )
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        own = ("plan", "stats_every", "last_stats", "_stats_requested", "_to_thaw")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _thaw(self) -> None:
        """Sets `requires_grad` on the parameters that came frozen and train from the next step on."""
        if any(map(_is_replicated, self._to_thaw)):
            raise ValueError(
                "freeze would thaw a parameter that has requires_grad=False, whose gradient DDP would "
                "never average; leave requires_grad on from the start, and let freeze hold it still"
            )
        for group in self.param_groups if self._to_thaw else ():
            for param, thaw_step in zip(group["params"], group["thaw_steps"], strict=True):
                if thaw_step <= group["step"] and param in self._to_thaw:
                    self._to_thaw.remove(param.requires_grad_())


def _is_replicated(param: torch.Tensor) -> bool:
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    return ranks > 1 and not hasattr(param, "placements")
