"""Wraps a JAX module as a torch module that owns its weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import torch
from flax import linen, nnx
from torch import Tensor, nn

from parity._bridges.dlpack import to_tensor
from parity._bridges.jax_function import wrap_function
from parity._bridges.linearizing import is_inexact, replaced
from parity._models.pytree_models import is_numeric, to_dotted_name


def wrap_module(model: Any, *, jit: bool) -> nn.Module:
    if isinstance(model, nnx.Module):
        return NnxModule(model, jit)
    if isinstance(model, linen.Module):
        if model.scope is None:
            raise TypeError("a linen module needs its variables; pass (module, variables)")
        model = model.unbind()
    if not isinstance(model, tuple | list):  # an Equinox module
        return PytreeModule(lambda module, *args, **kwargs: module(*args, **kwargs), model, jit)
    apply, params = model
    if isinstance(apply, linen.Module):
        return PytreeModule(apply.apply, params, jit, lambda path: path[0].key == "params")
    return PytreeModule(apply, params, jit)


class PytreeModule(nn.Module):
    """Calls `apply(params, *args)`, and registers the arrays of `params` under their dotted names.

    `is_trained` takes a floating array's key path, and returns whether it is a parameter rather
    than a buffer.
    """

    def __init__(
        self,
        apply: Callable[..., Any],
        params: Any,
        jit: bool,
        is_trained: Callable[[tuple[Any, ...]], bool] = lambda _: True,
    ) -> None:
        super().__init__()
        keyed, structure = jax.tree.flatten_with_path(params)
        indices = [index for index, (_, leaf) in enumerate(keyed) if is_numeric(leaf)]
        rest = replaced([leaf for _, leaf in keyed], indices, [None] * len(indices))
        self._names = [to_dotted_name(keyed[index][0]) or "params" for index in indices]
        for name, (path, array) in zip(self._names, (keyed[i] for i in indices), strict=True):
            tensor = to_tensor(jax.numpy.asarray(array)).to(torch.get_default_device(), copy=True)
            is_parameter = is_inexact(array) and is_trained(path)
            self._register(name, nn.Parameter(tensor) if is_parameter else tensor)

        def call(arrays: list[jax.Array], /, *args: Any, **kwargs: Any) -> Any:
            return apply(
                jax.tree.unflatten(structure, replaced(rest, indices, arrays)), *args, **kwargs
            )

        self._call = wrap_function(call, jit=jit)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call([self._tensor(name) for name in self._names], *args, **kwargs)

    def _register(self, name: str, tensor: Tensor) -> None:
        *parents, leaf = name.split(".")
        owner: nn.Module = self
        for parent in parents:
            if parent not in dict(owner.named_children()):
                owner.add_module(parent, nn.Module())
            owner = owner.get_submodule(parent)
        if hasattr(owner, leaf):
            raise ValueError(f"the name {name!r} is taken in a torch module; rename that array")
        if isinstance(tensor, nn.Parameter):
            owner.register_parameter(leaf, tensor)
        else:
            owner.register_buffer(leaf, tensor)

    def _tensor(self, name: str) -> Tensor:
        """Look up a tensor. `get_parameter` would reject one that `functional_call` has swapped in."""
        parent, _, leaf = name.rpartition(".")
        tensor: Tensor = getattr(self.get_submodule(parent), leaf)
        return tensor


class NnxModule(PytreeModule):
    """An nnx module that follows `train()` and `eval()`, and updates its running statistics.

    Its random streams are reseeded from torch's generator, so that a fixed seed or a checkpointed
    block reproduces the same dropout masks.
    """

    def __init__(self, module: nnx.Module, jit: bool) -> None:
        parts: Any = nnx.split(module, nnx.RngState, ...)
        graph, streams, state = parts
        trained = {
            to_dotted_name(path)
            for path, _ in jax.tree.leaves_with_path(nnx.state(module, nnx.Param))
        }
        super().__init__(_run_nnx, state, jit, lambda path: to_dotted_name(path) in trained)
        self._streams = jax.tree.map(lambda leaf: leaf, streams)  # copies the variables
        self._graphs: dict[bool | None, Any] = {None: graph}
        for mode in True, False:
            copy: Any = nnx.clone(module)
            (copy.train if mode else copy.eval)()
            self._graphs[mode] = nnx.graphdef(copy)
        self._mode: bool | None = None  # None keeps the mode that the module came in

    def train(self, mode: bool = True) -> Self:
        self._mode = mode
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        seed = torch.randint(2**31, (), dtype=torch.int32) if self._streams else None
        # The buffers are updated in place below, so the backward pass needs copies of them.
        buffers = dict(self.named_buffers())
        tensors = [
            self._tensor(n).clone() if n in buffers else self._tensor(n) for n in self._names
        ]
        graph = self._graphs[self._mode]
        output, changed = self._call(tensors, graph, self._streams, seed, args, kwargs)
        if unknown := changed.keys() - buffers.keys():
            raise TypeError(f"the module updates {min(unknown)}, which holds no array; give it one")
        with torch.no_grad():
            for name, value in changed.items():
                buffers[name].copy_(value)
        return output


def _run_nnx(
    state: nnx.State[Any, Any], graph: Any, streams: Any, seed: Any, args: Any, kwargs: Any
) -> tuple[Any, dict[str, jax.Array]]:
    """Return the module's output, and the variables that the call has updated."""
    reseed = partial(jax.random.fold_in, data=seed)
    streams = jax.tree.map(
        lambda x: x if is_numeric(x) else jax.numpy.vectorize(reseed)(x), streams
    )
    module = nnx.merge(graph, streams, state, copy=True)
    output = module(*args, **kwargs)
    before = {to_dotted_name(path): x for path, x in jax.tree.leaves_with_path(state)}
    after = jax.tree.leaves_with_path(nnx.state(module, nnx.Not(nnx.Any(nnx.Param, nnx.RngState))))
    changed = {
        to_dotted_name(path): x for path, x in after if x is not before.get(to_dotted_name(path), x)
    }
    return output, jax.lax.stop_gradient(changed)
