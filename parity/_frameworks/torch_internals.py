"""Every private API of torch that gradtwin's harness and bridges use. Each has a test of its own."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["TorchDispatchMode", "pytree"]

ITEM = torch.ops.aten._local_scalar_dense.default
CAST = torch.ops.aten._to_copy.default
without_function_modes = torch._C.DisableTorchFunction


@contextmanager
def without_modes() -> Iterator[None]:
    with without_function_modes(), _disable_current_modes():
        yield


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def store_under(prefix: str) -> Any:
    """A part of the key-value store through which the ranks found each other."""
    c10d: Any = torch.distributed.distributed_c10d
    return c10d.PrefixStore(prefix, c10d._get_default_store())


def schema_of(op: Any) -> Any:
    """An operator's schema. A higher-order operator has None."""
    return getattr(op, "_schema", None)


def swapped(module: nn.Module, tensors: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """Let the module hold other tensors. Unlike `functional_call`, it can span a backward pass."""
    return _reparametrize_module(module, dict(tensors))


def is_compiled_in_place(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


def is_under_compile() -> bool:
    """Whether a compiled function is on the stack, although it may be running eagerly."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in ("compile_wrapper", "_evaluate"):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "compile_wrapper"


def is_under_functorch() -> bool:
    return torch._C._are_functorch_transforms_active()


def version_of(tensor: Tensor) -> int:
    """How often a tensor has been written to in place. One from inference mode keeps no count."""
    return 0 if tensor.is_inference() else tensor._version
