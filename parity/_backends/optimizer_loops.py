"""Each framework's training loop over given gradients, as a function for the harness.

Both return each parameter's value after every step.
"""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from parity._core.pytrees import OUTPUT, leaves, map_leaves


class TorchRun:
    def __init__(
        self, factory: Callable[[list[Any]], Any], absent: Bool[np.ndarray, "steps leaves"]
    ) -> None:
        self._factory, self._absent = factory, absent
        self.optimizer: Any = None  # the latest one, whose settings the hints read
        self.scheduler: Any = None

    def __call__(
        self, start: list[Tensor], gradients: list[Float[Tensor, "steps ..."]]
    ) -> list[Tensor]:
        params = [torch.nn.Parameter(value.clone()) for value in start]
        built = self._factory(list(params))
        parts = built if isinstance(built, tuple | list) else [built]
        self.optimizer, self.scheduler, clip = (*parts, None, None)[:3]
        trajectories: list[list[Tensor]] = [[] for _ in params]
        for step, absent in enumerate(self._absent):
            for param, gradient, missing in zip(params, gradients, absent, strict=True):
                param.grad = None if missing else gradient[step].clone()
            if clip is not None:
                clip(*([params] if inspect.signature(clip).parameters else []))
            self.optimizer.step()
            if self.scheduler is not None:
                self.scheduler.step()
            for trajectory, param in zip(trajectories, params, strict=True):
                trajectory.append(param.detach().clone())
        return [torch.stack(trajectory) for trajectory in trajectories]


def jax_run(transformation: Any, pytree: Any) -> Callable[..., Any]:
    paths = list(leaves(pytree, OUTPUT))

    def as_pytree(arrays: list[jax.Array]) -> Any:
        by_path = dict(zip(paths, arrays, strict=True))
        return map_leaves(lambda path, _: by_path[path], pytree, OUTPUT)

    def step(carry: Any, gradients: Any) -> Any:
        params, state = carry
        updates, state = transformation.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), params

    @jax.jit
    def run(start: list[jax.Array], gradients: list[jax.Array]) -> list[jax.Array]:
        params = as_pytree(start)
        state = transformation.init(params)
        try:
            # optax divides its int32 step count in float32; a wider one keeps schedules in float64.
            wide = jax.tree.map(lambda leaf: leaf.astype(int) if _is_int32(leaf) else leaf, state)
            _, trajectory = jax.lax.scan(step, (params, wide), as_pytree(gradients))
        except TypeError:  # a transformation that insists on int32
            _, trajectory = jax.lax.scan(step, (params, state), as_pytree(gradients))
        visited = leaves(trajectory, OUTPUT)
        return [visited[path] for path in paths]

    return run


def _is_int32(leaf: Any) -> bool:
    return bool(getattr(leaf, "dtype", None) == jnp.int32)
