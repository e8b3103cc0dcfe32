"""Restores the modules and tensors that a function closes over, such as a norm's running statistics.

They are found by following references from the function: its closure, the globals that it names, and
the attributes and items of those.
"""

import gc
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from parity._frameworks import is_imported

_MAX_OBJECTS = 200_000  # ends the walk where a function refers to a whole dataset
_MAX_LOOSE_BYTES = 1 << 26  # a larger tensor outside any module is data, and too costly to copy
_LIBRARIES = ("torch", "jax", "jaxlib", "flax", "numpy", "scipy", "optax", "logging", "_pytest")
_LEAVES = (type, ModuleType, CodeType, str, bytes, int, float, type(None))

_REBINDERS: ContextVar[Sequence[Callable[[], None]]] = ContextVar("rebinders", default=())


@contextmanager
def restoring_captured(functions: Iterable[Any]) -> Iterator[None]:
    found = list(reachable(functions))
    with ExitStack() as stack:
        for tensor in (tensor for value in found for tensor in _tensors_of(value)):
            stack.callback(_tensor_restorer(tensor))
        rebinders = [rebind for value in found for rebind in _rebinders(value)]
        stack.callback(_REBINDERS.reset, _REBINDERS.set(rebinders))
        stack.callback(restore_attributes)
        yield


def restore_attributes() -> None:
    """Give the captured modules their own members back. One from a widened run would break the next."""
    for rebind in _REBINDERS.get():
        rebind()


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    waiting, seen = deque(roots), dict[int, Any]()
    while waiting and len(seen) < _MAX_OBJECTS:
        value = waiting.popleft()
        if id(value) in seen or isinstance(value, _LEAVES):
            continue
        seen[id(value)] = value
        yield value
        if isinstance(value, FunctionType):
            waiting += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            if str(value.__module__).partition(".")[0] not in _LIBRARIES:
                waiting += _named_globals(value)
        else:
            waiting += gc.get_referents(value)
            waiting += [vars(type(value)).get(method) for method in ("__call__", "forward")]


def _named_globals(function: FunctionType) -> list[Any]:
    """The globals that a function's code names, and the attributes of modules that it names."""
    codes, names = [function.__code__], list[str]()
    for code in codes:
        names += code.co_names
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    found = [function.__globals__.get(name) for name in names]
    holders = [vars(value) for value in found if isinstance(value, ModuleType | type)]
    return found + [holder[name] for holder in holders for name in names if name in holder]


def _rebinders(value: Any) -> Iterator[Callable[[], None]]:
    if is_imported("flax.nnx"):
        from flax import nnx

        if isinstance(value, nnx.Variable):
            yield partial(_restore_variable, value, value.get_raw_value())
        elif isinstance(value, nnx.Module):
            yield partial(_refill, vars(value), dict(vars(value)))
    if is_imported("torch"):
        import torch

        if isinstance(value, torch.nn.Module):
            # The inner dicts hold its parameters, buffers and submodules.
            for table in (vars(value), *(x for x in vars(value).values() if type(x) is dict)):
                yield partial(_refill, table, dict(table))


def _tensors_of(value: Any) -> list[Any]:
    """A small tensor itself, or the large ones of a module. Its small ones are reached in turn."""
    if not is_imported("torch"):
        return []
    import torch

    if not isinstance(value, torch.nn.Module):
        return [value] if 0 < _stored_bytes(value) <= _MAX_LOOSE_BYTES else []
    own = (*value.parameters(recurse=False), *value.buffers(recurse=False))
    return [tensor for tensor in own if _stored_bytes(tensor) > _MAX_LOOSE_BYTES]


def _restore_variable(variable: Any, value: Any) -> None:
    if variable.get_raw_value() is not value:
        variable.set_raw_value(value)


def _refill(table: dict[str, Any], saved: dict[str, Any]) -> None:
    for key in table.keys() - saved.keys():
        del table[key]
    table.update(saved)


def _stored_bytes(value: Any) -> int:
    """The size of a plain tensor's storage, or 0 for anything else."""
    import torch

    is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return value.untyped_storage().nbytes() if is_plain and not value.is_meta else 0


def _tensor_restorer(tensor: Any) -> Callable[[], None]:
    import torch

    data, storage = tensor.data, tensor.untyped_storage()
    raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
    saved = raw.clone()
    gradient = tensor.grad.clone() if tensor.is_leaf and tensor.grad is not None else None

    def restore() -> None:
        if not torch.equal(raw, saved):  # its memory may be read-only
            raw.copy_(saved)
        if tensor.untyped_storage() is not storage:
            tensor.data = data
        if tensor.is_leaf and (
            gradient is None or tensor.grad is None or not tensor.grad.equal(gradient)
        ):
            tensor.grad = gradient

    return restore
