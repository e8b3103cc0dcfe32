"""Reads, tries out and sets the state of a torch optimizer, and of its scheduler."""

import copy
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from parity._backends.torch_tensors import sharded_like, to_torch
from parity._core.arrays import Array
from parity._interop.optimizer_state import COVERED, Position, Trial
from parity._models.model import Model

# By all the keys of a parameter's state, those of its moments.
_MOMENTS: dict[frozenset[str], tuple[str, ...]] = {
    frozenset(): (),
    frozenset({"momentum_buffer"}): ("momentum_buffer",),
    frozenset({"step", "exp_avg", "exp_avg_sq"}): ("exp_avg", "exp_avg_sq"),
}


class TorchState:
    """An `OptimizerState`. Steps are tried on a copy whose parameters have one element each."""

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
        params = _params_of(optimizer)
        if strays := [param for param in params if param not in names]:
            raise ValueError(
                f"{argument} holds a tensor of shape {list(strays[0].shape)} that is not its model's"
            )
        self._names = [names[param] for param in params]
        self._untrained = set(model.frozen) - set(self._names)
        states = dict(zip(self._names, (optimizer.state.get(p, {}) for p in params), strict=True))
        self._keys = self._moment_keys(list(states.values()), argument)
        self.moments = {n: [state.get(key) for key in self._keys[n]] for n, state in states.items()}
        counts = {n: int(x.get("step", 0)) for n, x in states.items() if len(self._keys[n]) == 2}
        # A scheduler may be behind, if it is stepped once in an epoch or was made in mid-run.
        scheduled = getattr(scheduler, "last_epoch", None)
        known = [*counts.values(), *([] if scheduled is None else [scheduled])]
        steps = optimizer.param_groups[0].get("step", max(known, default=None))
        self.position = Position(steps, counts)
        self.is_scheduled = scheduler is not None
        self.foresight = math.inf if type(scheduler) is LambdaLR else 1 if scheduler else 0

    def frozen(self, position: Position) -> set[str]:
        optimizer, _ = self._miniature()
        self._load(optimizer, position, {})  # at which a `SlabAdamW` thaws what is due
        pairs = zip(self._names, _params_of(optimizer), strict=True)
        return self._untrained | {name for name, param in pairs if not param.requires_grad}

    def next_steps(self, trials: Sequence[Trial]) -> list[dict[str, list[float]]]:
        found = []
        for position, probe in trials:
            optimizer, scheduler = self._miniature()
            self._advance(scheduler, position)
            params = dict(zip(self._names, _params_of(optimizer), strict=True))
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
        params = dict(zip(self._names, _params_of(self._optimizer), strict=True))
        tensors = {
            name: [_laid_out_like(params[name], to_torch(array)) for array in arrays]
            for name, arrays in moments.items()
        }
        self._load(self._optimizer, position, tensors)
        self._advance(self._scheduler, position)
        return self._given

    def _moment_keys(self, states: list[Any], argument: str) -> dict[str, tuple[str, ...]]:
        """An optimizer that has taken no step shows what it keeps only by taking one."""
        optimizer, _ = self._miniature()
        params = _params_of(optimizer)
        for param in params:
            param.requires_grad_().grad = torch.ones_like(param)
        try:
            optimizer.step()
        except Exception as error:
            raise ValueError(
                f"{argument} is a {self.name}, which takes no plain step ({error}); {COVERED}"
            ) from error
        keys = [frozenset(x or optimizer.state[p]) for x, p in zip(states, params, strict=True)]
        if unknown := [sorted(found) for found in keys if found not in _MOMENTS]:
            raise ValueError(f"{argument} is a {self.name} that keeps {unknown[0]}; {COVERED}")
        return {name: _MOMENTS[found] for name, found in zip(self._names, keys, strict=True)}

    def _miniature(self) -> tuple[Optimizer, LRScheduler | None]:
        memo: dict[int, Any] = {id(self._optimizer.state): defaultdict(dict)}
        for param in _params_of(self._optimizer):
            dtype = torch.promote_types(param.dtype, torch.float64)
            one = torch.ones([1] * param.ndim, dtype=dtype, device=param.device)
            memo[id(param)] = nn.Parameter(one, param.requires_grad)
        return copy.deepcopy((self._optimizer, self._scheduler), memo)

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

    def _advance(self, scheduler: LRScheduler | None, position: Position) -> None:
        if scheduler is None or position.steps in (None, self.position.steps):
            return
        ahead = int(position.steps or 0) - (self.position.steps or 0)
        if type(scheduler) is LambdaLR:  # its rate depends on the step alone
            scheduler.last_epoch, ahead = max(scheduler.last_epoch + ahead, 0) - 1, 1
        elif ahead < 0:
            raise ValueError(
                f"the target's {type(scheduler).__name__} is at step {self.position.steps}, and "
                f"cannot go back to {position.steps}; build a new one"
            )
        with warnings.catch_warnings(action="ignore"):  # that the optimizer has not stepped
            for _ in range(ahead):
                scheduler.step()


def _params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _laid_out_like(param: Tensor, values: Tensor) -> Tensor:
    """A fused kernel walks a moment's memory in step with its parameter's."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    return torch.empty_like(param, dtype=dtype).copy_(sharded_like(param, values.to(param.device)))
