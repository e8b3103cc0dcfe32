"""One run of a user's training loop, a step at a time, on a private copy of its model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from parity._core.arrays import (
    FLOAT64,
    Array,
    at_precision,
    is_array,
    is_inexact,
    narrowest,
    precision_of,
    to_numpy,
    widened,
)
from parity._core.errors import raising_side_errors
from parity._core.inputs import jitter
from parity._core.pytrees import OUTPUT, map_leaves
from parity._core.side import Side
from parity._models.model import Model
from parity._training.ranks import Ranks, Weights

Loop = Callable[[Any, list[Any]], Iterator[Any]]

_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")  # of DDP, compile and others


class Runtime(Protocol):
    """What a framework does for one run. Every gradient that the loop takes is times `factor`."""

    factor: float

    def array(self, array: Array) -> Any: ...

    def running(self) -> AbstractContextManager[None]: ...


@dataclass(frozen=True)
class Trainee:
    """A model, its loop, and the values that it starts from."""

    model: Model
    side: Side
    loop: Loop
    start: Mapping[str, Array]
    batches: Sequence[Any]
    ranks: Ranks


class Training:
    """One run. `weights` are those after the last step that was taken.

    Args:
        nudge: The relative size of a random change to the first weights and to the batches.
        scales: Whether `advance` may be given a factor.
    """

    def __init__(
        self,
        trainee: Trainee,
        *,
        is_widened: bool = True,
        nudge: float = 0.0,
        seed: int = 0,
        scales: bool = False,
    ) -> None:
        self.trainee, self.steps = trainee, 0
        model, rng = trainee.model, np.random.default_rng(seed)

        def prepared(array: Array) -> Array:
            array = widened(array) if is_widened else array
            return jitter(array, nudge, rng) if nudge and array.dtype.kind in "fc" else array

        own = {name: x.astype(model.values(name).dtype) for name, x in trainee.start.items()}
        self.start = {n: prepared(x) for n, x in (trainee.start if is_widened else own).items()}
        self.weights: Weights = self.start
        weights = (own[name] for name in model.parameters)
        precision = narrowest(*map(precision_of, filter(is_inexact, weights)))

        def batch(_: Any, leaf: Any) -> Any:
            if not is_array(leaf):
                return leaf
            # NumPy makes float64 by default, which is meant for a model of any dtype.
            is_default = (array := to_numpy(leaf)).dtype == FLOAT64 and not is_widened
            return prepared(at_precision(array, precision) if is_default else array)

        self._batches = map_leaves(batch, [*trainee.batches], OUTPUT)
        self._runtime = _runtime_for(model, is_widened, scales)
        self._generator: Iterator[Any] | None = None

    def advance(self, factor: float = 1.0) -> bool:
        """Take a step, if the loop has another.

        Raises:
            SideError: If the loop raises, on any rank.
        """
        self._runtime.factor = factor
        with raising_side_errors(self.trainee.side):
            found = self.trainee.ranks.together(self._step)
        if found is not None:
            self.weights, self.steps = found, self.steps + 1
        return found is not None

    def after(self, steps: int) -> "Training":
        while self.steps < steps and self.advance():
            pass
        return self

    def _step(self) -> Weights | None:
        model, runtime = self.trainee.model, self._runtime
        with runtime.running(), model.training():
            if self._generator is None:
                copy = model.copy_with({n: runtime.array(x) for n, x in self.start.items()})
                batches = map_leaves(
                    lambda _, x: runtime.array(x) if is_array(x) else x, self._batches, OUTPUT
                )
                self._generator = iter(self.trainee.loop(copy, batches))
            yielded = next(self._generator, self)
        if yielded is self:
            return None
        held = model.held_by(yielded)
        arrays = {model.aliases.get(bare := _unwrapped(n), bare): x for n, x in held.items()} | held
        saved = [name for name in self.start if name not in model.non_persistent]
        if missing := [name for name in saved if name not in arrays]:
            raise TypeError(
                f"the loop yields a {type(yielded).__name__} without {missing[0]}; yield a model of "
                "the kind that it was given"
            )
        return self.start | {name: to_numpy(arrays[name]) for name in saved}


def _runtime_for(model: Model, is_widened: bool, scales: bool) -> Runtime:
    if model.framework == "torch":
        from parity._backends.torch_training import TorchRuntime

        return TorchRuntime(model.device, is_widened)
    from parity._backends.jax_training import JaxRuntime

    has_float64 = any(model.values(name).dtype == FLOAT64 for name in model.parameters)
    return JaxRuntime(is_widened, scales, has_float64)


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
