"""Reads, probes and writes the state of a torch optimizer and its scheduler."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    CosineAnnealingLR,
    LambdaLR,
    LRScheduler,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
)

from parity._backends.torch_tensors import sharded_like, to_torch
from parity._core.arrays import Array
from parity._isolation import silenced
from parity._isolation.devices import has_float64
from parity._models.model import Model
from parity._transfer.optimizer_state import SUPPORTED, Position, Trial

_ENDLESS = 10**7  # steps. A scheduler with a larger setting means "never".

# Maps the keys of a parameter's state to the keys of its moments.
_MOMENTS: dict[frozenset[str], tuple[str, ...]] = {
    frozenset(): (),
    frozenset({"momentum_buffer"}): ("momentum_buffer",),
    frozenset({"step", "exp_avg", "exp_avg_sq"}): ("exp_avg", "exp_avg_sq"),
}


class TorchState:
    """The `OptimizerState` of torch. Trials run on a copy whose parameters have one element each."""

    tolerance = 1e-6

    def __init__(self, given: Any, model: Model, argument: str) -> None:
        self._given = given
        optimizer, scheduler = given if isinstance(given, tuple | list) else (given, None)
        if not isinstance(scheduler, LRScheduler | None) or isinstance(
            scheduler, ReduceLROnPlateau
        ):
            raise TypeError(
                f"{argument} comes with a {type(scheduler).__name__}; pass a scheduler that is "
                "stepped after each step, or the optimizer alone"
            )
        self._optimizer, self._scheduler, self.name = optimizer, scheduler, type(optimizer).__name__
        names = {model.arrays[name]: name for name in model.parameters}
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if foreign := [param for param in params if param not in names]:
            raise ValueError(
                f"{argument} holds a tensor of shape {list(foreign[0].shape)} that is not its model's"
            )
        self._names = [names[param] for param in params]  # by index in the state dict
        self._params = dict(zip(self._names, params, strict=True))
        self._untrained = set(model.frozen) - set(self._names)
        states = {name: optimizer.state.get(param, {}) for name, param in self._params.items()}
        self._keys = self._moment_keys(states, argument)
        self.moments = {n: [state.get(key) for key in self._keys[n]] for n, state in states.items()}
        counts = {n: int(x.get("step", 0)) for n, x in states.items() if len(self._keys[n]) == 2}
        # A scheduler may be behind, if it is stepped once in an epoch or was created during the run.
        scheduled = _last_epoch(scheduler)
        known = [*counts.values(), *([] if scheduled is None else [scheduled])]
        steps = optimizer.param_groups[0].get("step", max(known, default=None))
        self.position = Position(steps, counts)
        self.is_endless = self.lacks_scheduler = scheduler is None
        # One that is behind may be stepped once in an epoch.
        self.is_predictable = scheduled in (None, steps) or type(scheduler) is LambdaLR
        self.longest_setting = _longest_setting(scheduler)

    def curve(self, position: Position, steps: int, *, stops_at_end: bool) -> Array:
        optimizer, scheduler, _ = self._scalar_copy()
        if scheduler is None:
            return np.ones(steps + 1)
        self._advance(scheduler, position.steps, self.position.steps)
        coming = _coming_rates(optimizer, scheduler)
        rates = [next(coming)]
        # A scheduler may raise after its last step, and warns that the optimizer has not stepped.
        with suppress(Exception), silenced():
            for _ in range(min(steps, _steps_left(scheduler)) if stops_at_end else steps):
                rates.append(next(coming))
                if stops_at_end and rates[-2] and not rates[-1]:
                    break
        return np.array(rates)

    def frozen(self, position: Position) -> set[str]:
        optimizer, _, params = self._scalar_copy()
        self._load(optimizer, position, {})  # makes a `SlabAdamW` unfreeze the slabs that are due
        return self._untrained | {name for name, param in params.items() if not param.requires_grad}

    def next_steps(self, trials: Sequence[Trial]) -> list[dict[str, list[float]]]:
        found, reached = [], self.position.steps
        optimizer, scheduler, params = self._scalar_copy()
        for position, probe in trials:
            self._advance(scheduler, position.steps, reached)
            reached = position.steps
            moments = {n: [torch.full_like(p, x) for x in probe[n][2:]] for n, p in params.items()}
            self._load(optimizer, position, moments)
            for name, param in params.items():
                param.detach().fill_(probe[name].weight)
                gradient = torch.full_like(param, probe[name].gradient)
                param.grad = gradient if param.requires_grad else None
            optimizer.step()
            found.append(
                {
                    name: [param.item() - probe[name].weight]
                    + [optimizer.state[param][key].item() for key in self._keys[name]]
                    for name, param in params.items()
                }
            )
        return found

    def write(self, position: Position, moments: Mapping[str, Sequence[Array]]) -> Any:
        tensors = {
            name: [_laid_out_like(self._params[name], to_torch(array)) for array in arrays]
            for name, arrays in moments.items()
        }
        self._load(self._optimizer, position, tensors)
        self._advance(self._scheduler, position.steps, self.position.steps)
        return self._given

    def _moment_keys(self, states: Mapping[str, Any], argument: str) -> dict[str, tuple[str, ...]]:
        """Return each parameter's moment keys. A new optimizer has none, so a copy takes one step."""
        optimizer, _, params = self._scalar_copy()
        for param in params.values():
            param.requires_grad_().grad = torch.ones_like(param)
        try:
            optimizer.step()
        except Exception as error:
            raise ValueError(
                f"{argument} is a {self.name}, whose step() without arguments fails ({error}); {SUPPORTED}"
            ) from error
        keys = {name: frozenset(states[name] or optimizer.state[p]) for name, p in params.items()}
        if unknown := [sorted(found) for found in keys.values() if found not in _MOMENTS]:
            raise ValueError(f"{argument} is a {self.name} that keeps {unknown[0]}; {SUPPORTED}")
        return {name: _MOMENTS[found] for name, found in keys.items()}

    def _scalar_copy(self) -> tuple[Optimizer, LRScheduler | None, dict[str, Tensor]]:
        """Copy the optimizer and scheduler, with an empty state and one-element float64 parameters."""
        memo: dict[int, Any] = {id(self._optimizer.state): defaultdict(dict)}
        params: dict[str, Tensor] = {}
        for name, param in self._params.items():
            dtype = torch.promote_types(param.dtype, torch.float64)
            device = param.device if has_float64(str(param.device)) else "cpu"
            one = torch.ones([1] * param.ndim, dtype=dtype, device=device)
            memo[id(param)] = params[name] = nn.Parameter(one, param.requires_grad)
        optimizer, scheduler = copy.deepcopy((self._optimizer, self._scheduler), memo)
        return optimizer, scheduler, params

    def _load(
        self, optimizer: Optimizer, position: Position, moments: Mapping[str, Sequence[Tensor]]
    ) -> None:
        saved = optimizer.state_dict()
        saved["state"] = {}
        for index, name in enumerate(self._names):
            if state := dict(zip(self._keys[name], moments.get(name, ()), strict=False)):
                count = torch.tensor(float(position.counts.get(name, 0)))
                saved["state"][index] = state | ({"step": count} if len(state) == 2 else {})
        for group in saved["param_groups"]:
            if "step" in group and position.steps is not None:
                group["step"] = position.steps
        optimizer.load_state_dict(saved)

    def _advance(self, scheduler: LRScheduler | None, step: int | None, now: int | None) -> None:
        if scheduler is None or step is None or step == now:
            return
        ahead = step - (now or 0)
        if ahead < 0 and type(scheduler) is not LambdaLR:
            raise ValueError(
                f"the target's {type(scheduler).__name__} is at step {now}, and "
                f"cannot go back to {step}; build a new one"
            )
        _step(scheduler, ahead)


def _coming_rates(optimizer: Optimizer, scheduler: LRScheduler) -> Iterator[float]:
    """Yield the sum of the groups' learning rates, scaled to show their momentum, from this step on."""

    def scale(group: Mapping[str, Any]) -> float:
        return float(1 + group.get("betas", [group.get("momentum", 0)])[0])

    def rate() -> float:
        return sum(float(group["lr"]) * scale(group) for group in optimizer.param_groups)

    yield rate()
    if type(scheduler) is not LambdaLR:
        while True:
            scheduler.step()
            yield rate()
    # Hundreds of groups may share one function, which `step` would call for each of them.
    shares: dict[int, float] = defaultdict(float)
    functions = {id(function): function for function in scheduler.lr_lambdas}
    for function, initial, group in zip(
        scheduler.lr_lambdas, scheduler.base_lrs, optimizer.param_groups, strict=True
    ):
        shares[id(function)] += float(initial) * scale(group)
    for step in itertools.count(scheduler.last_epoch + 1):
        yield sum(share * float(functions[key](step)) for key, share in shares.items())


def _step(scheduler: LRScheduler, steps: int) -> None:
    if type(scheduler) is LambdaLR:  # its learning rate depends on the step alone
        scheduler.last_epoch, steps = max(scheduler.last_epoch + steps, 0) - 1, 1
    with silenced():  # torch warns that the optimizer has not stepped
        for _ in range(steps):
            scheduler.step()


def _longest_setting(value: Any) -> int:
    """Return the largest integer in a scheduler's state, such as its last milestone."""
    if isinstance(value, LRScheduler):
        value = vars(value)
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return max(map(_longest_setting, value), default=0)
    return value if isinstance(value, int) and value < _ENDLESS else 0


def _last_epoch(scheduler: LRScheduler | None) -> int | None:
    if isinstance(scheduler, ChainedScheduler):  # it keeps no count of its own
        return _last_epoch(scheduler._schedulers[0])
    return getattr(scheduler, "last_epoch", None)


def _steps_left(scheduler: LRScheduler) -> int:
    """Return the steps until a schedule ends. After that, torch's cosine rises and optax's is flat."""
    if isinstance(scheduler, ChainedScheduler):
        return min(map(_steps_left, scheduler._schedulers))
    if isinstance(scheduler, SequentialLR):
        last = scheduler._schedulers[-1]  # its `last_epoch` is -1 until the step of its milestone
        waiting = max([0, *(step - 1 - scheduler.last_epoch for step in scheduler._milestones)])
        return waiting + _steps_left(last)
    if isinstance(scheduler, OneCycleLR):
        return scheduler.total_steps - 1 - scheduler.last_epoch
    if isinstance(scheduler, CosineAnnealingLR) and scheduler.last_epoch <= scheduler.T_max:
        return scheduler.T_max - scheduler.last_epoch
    return _ENDLESS


def _laid_out_like(param: Tensor, values: Tensor) -> Tensor:
    """Give a moment its parameter's sharding and strides, which fused kernels assume."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    return torch.empty_like(param, dtype=dtype).copy_(
        sharded_like(param, values.to(dtype).to(param.device))
    )
