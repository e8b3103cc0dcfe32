"""Converts the frameworks' arrays and containers, for code that must work without either of them.

An object of a framework exists only once that framework is imported, so nothing here imports one first.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import ml_dtypes

Flattened = tuple[Sequence[Hashable], Sequence[Any], Callable[[list[Any]], Any]]


def is_imported(library: str) -> bool:
    return library in sys.modules


def on_host(value: Any) -> Any:
    """An array in a form that NumPy reads. A sharded one is gathered, so every process must call."""
    if is_imported("torch"):
        import torch

        if isinstance(value, torch.Tensor):
            tensor = value.detach()
            tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()
            if dtype := getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None):
                raw = torch.int16 if tensor.itemsize == 2 else torch.uint8
                return tensor.resolve_neg().view(raw).numpy(force=True).view(dtype)
            return tensor.numpy(force=True)
    if not getattr(value, "is_fully_addressable", True):
        from jax.experimental.multihost_utils import process_allgather

        return process_allgather(value, tiled=True)
    return value


def flatten_registered(value: Any) -> Flattened | None:
    """The keys, children and constructor of a class that is a pytree in JAX, torch or optree."""

    def is_child(node: Any) -> bool:
        return node is not value

    if is_imported("jax"):
        import jax

        jax_spec: Any
        keyed, jax_spec = jax.tree.flatten_with_path(value, is_child)
        if not keyed or keyed[0][0]:
            keys = [_plain_key(path[0]) for path, _ in keyed]
            return keys, [child for _, child in keyed], jax_spec.unflatten
    libraries: list[Any] = []
    if is_imported("torch"):
        from parity._frameworks.torch_internals import pytree

        libraries.append(pytree)
    for library in filter(None, [*libraries, sys.modules.get("optree")]):
        children, spec = library.tree_flatten(value, is_child)
        if not spec.is_leaf():
            return range(len(children)), children, spec.unflatten
    return None


def jax_in_float64() -> AbstractContextManager[Any]:
    """Enable JAX's 64-bit types in this thread, for code that may call JAX."""
    if not is_imported("jax"):
        return nullcontext()
    import jax

    return jax.enable_x64(True)  # type: ignore[no-any-return]


def default_jax_device() -> Any:
    """Where JAX computes, unless an argument is committed to another device."""
    import jax

    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


def _plain_key(entry: Any) -> Any:
    """The name or index in one of JAX's key entries."""
    return next((getattr(entry, a) for a in ("key", "name", "idx") if hasattr(entry, a)), entry)
