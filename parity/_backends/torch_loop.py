"""Steps a torch optimizer through a plan."""

import bisect
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parity._core.arrays import Array
from parity._core.training_loop import EPS_IN_ROOT, LR_FACTOR, Plan, objective

Factory = Callable[[list[Any]], Any]


class Setting(NamedTuple):
    """A key of the parameter groups and, if it holds a tuple, an index into that."""

    key: str
    position: int | None = None


class Built(NamedTuple):
    params: list[Any]
    optimizer: Any
    scheduler: Any = None
    clip: Any = None

    def group_of(self, leaf: int) -> dict[str, Any]:
        groups = self.optimizer.param_groups
        return next((g for g in groups if any(p is self.params[leaf] for p in g["params"])), {})


def build(factory: Factory, params: list[Any]) -> Built:
    built = factory(list(params))
    return Built(params, *(built[:3] if isinstance(built, tuple | list) else [built]))


def build_on_zeros(factory: Factory, arrays: list[Array]) -> Built:
    zeros = [torch.nn.Parameter(torch.zeros(a.shape, dtype=torch.float64)) for a in arrays]
    return build(factory, zeros)


def needs_objective(built: Built) -> bool:
    closure = inspect.signature(built.optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Schedule:
    """A scheduler's changes to the parameter groups over a long run, recorded once for replay."""

    def __init__(self, built: Built, steps: int) -> None:
        groups = built.optimizer.param_groups
        self._changes: dict[tuple[int, str], tuple[list[int], list[Any]]] = {}
        self.learning_rates = np.empty((len(groups), steps))
        latest: list[dict[str, Any]] = [{} for _ in groups]
        for step in range(steps):
            for index, (group, known) in enumerate(zip(groups, latest, strict=True)):
                for key, value in group.items():
                    if known.get(key) is not value or isinstance(value, Tensor):
                        known[key] = value
                        when, values = self._changes.setdefault((index, key), ([], []))
                        when.append(step)
                        values.append(value.clone() if isinstance(value, Tensor) else value)
                self.learning_rates[index, step] = group["lr"]
            if step + 1 < steps:
                built.scheduler.step()

    def apply(self, groups: list[dict[str, Any]], step: int) -> None:
        for (index, key), (when, values) in self._changes.items():
            if len(when) > 1:
                groups[index][key] = values[bisect.bisect(when, step) - 1]


@dataclass
class TorchLoop:
    """A loop for `Plan`. `overrides` replaces settings in every group, to test a hint."""

    factory: Factory
    plan: Plan
    schedule: Schedule | None = None
    overrides: Mapping[Setting, Any] = field(default_factory=dict)

    def __call__(
        self, start: list[Tensor], gradients: list[Float[Tensor, "steps ..."]]
    ) -> list[Tensor]:
        params = [torch.nn.Parameter(value.clone()) for value in start]
        _, optimizer, scheduler, clip = build(self.factory, params)
        if self.overrides and optimizer.state:
            _rebuild_state(optimizer, self.overrides)

        def set_gradients() -> Any:
            loss = objective(params, start, gradients) if self.plan.uses_objective else None
            given = (
                [g[row] for g in gradients] if loss is None else torch.autograd.grad(loss, params)
            )
            for param, gradient, absent in zip(params, given, self.plan.absent[row], strict=True):
                param.grad = None if absent else gradient.clone()
            if clip is not None:
                clip(*([params] if inspect.signature(clip).parameters else []))
            return loss if loss is None else loss.detach()

        counters: list[tuple[dict[str, Any], str]] = []
        trajectory, skipped = [], self.plan.skipped
        for row in range(len(gradients[0])):
            if skipped[row]:
                counters = counters or _counters(optimizer, row)
                for holder, key in counters:
                    holder[key] = holder[key] + int(skipped[row])
            if self.schedule is not None:
                self.schedule.apply(optimizer.param_groups, self.plan.steps[row])
            with _overridden(optimizer.param_groups, self.overrides):
                if self.plan.uses_objective:
                    optimizer.step(torch.enable_grad()(set_gradients))
                else:
                    set_gradients()
                    optimizer.step()
            if scheduler is not None and self.schedule is None:
                scheduler.step()
            trajectory.append([param.detach().clone() for param in params])
        return [torch.stack(values) for values in zip(*trajectory, strict=True)]


def _counters(optimizer: Any, taken: int) -> list[tuple[dict[str, Any], str]]:
    """The step counters: entries named "step", and integers that equal the number of steps taken."""
    holders = [vars(optimizer), *optimizer.param_groups, *optimizer.state.values()]
    return [
        (holder, key)
        for holder in holders
        if isinstance(holder, dict)
        for key, value in holder.items()
        if (key == "step" and not callable(value))
        or (type(value) is int and value == taken and key not in optimizer.defaults)
    ]


def _rebuild_state(optimizer: Any, overrides: Mapping[Setting, Any]) -> None:
    """Build the state again, for a setting such as Adagrad's that only the constructor reads."""
    accepted = inspect.signature(type(optimizer)).parameters
    options = optimizer.defaults | {s.key: v for s, v in overrides.items() if s.position is None}
    groups = [{"params": group["params"]} for group in optimizer.param_groups]
    optimizer.state = type(optimizer)(
        groups, **{k: v for k, v in options.items() if k in accepted}
    ).state


@contextmanager
def _overridden(groups: list[dict[str, Any]], overrides: Mapping[Setting, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for (key, position), value in overrides.items():
            if key == EPS_IN_ROOT:
                stack.enter_context(_AddUnderRoot(value))
            for group in groups:
                name = {LR_FACTOR: "lr", EPS_IN_ROOT: "eps"}.get(key, key)
                old = group[name]
                stack.callback(group.__setitem__, name, old)
                if position is not None:
                    group[name] = (*old[:position], value, *old[position + 1 :])
                elif key == LR_FACTOR:
                    group[name] = old * value
                else:
                    group[name] = 0.0 if key == EPS_IN_ROOT else value
        yield


class _AddUnderRoot(TorchFunctionMode):
    def __init__(self, eps: float) -> None:
        self._eps = eps

    def __torch_function__(self, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if fn in (Tensor.sqrt, Tensor.sqrt_, torch.sqrt):
            return torch.sqrt(args[0] + self._eps)
        if getattr(fn, "__name__", "") in (
            "_foreach_sqrt",
            "_foreach_sqrt_",
        ):  # the default on a GPU
            roots = [torch.sqrt(tensor + self._eps) for tensor in args[0]]
            if fn.__name__.endswith("_"):
                return [tensor.copy_(root) for tensor, root in zip(args[0], roots, strict=True)]
            return roots
        return fn(*args, **(kwargs or {}))
