"""Wraps a torch module as a JAX function of its parameters."""

import copy
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch
from torch import Tensor, nn

from parity._bridges.dlpack import main_device, to_jax
from parity._bridges.torch_call import Captured
from parity._bridges.torch_function import wrap_function
from parity._frameworks.torch_internals import version_of
from twinspec.optim import suggestion


def wrap_module(
    module: nn.Module, result_shapes: Any
) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """Return `(apply, params)`, with a snapshot of the buffers, frozen parameters and modes."""
    trained = {name: param for name, param in module.named_parameters() if param.requires_grad}
    # On the meta device, these raise if code reads them after the call, as a checkpointed block does.
    placeholders = {
        id(p): nn.Parameter(torch.empty_like(p, device="meta")) for p in trained.values()
    }
    devices = {name: param.device for name, param in trained.items()}
    stateless, lock = copy.deepcopy(module, placeholders), threading.RLock()

    def call(params: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if mismatched := sorted(params.keys() ^ trained.keys()):
            problem = "lacks" if mismatched[0] in trained else "has the unknown name"
            advice = "" if mismatched[0] in trained else suggestion(mismatched[0], trained)
            raise ValueError(f"params {problem} {mismatched[0]!r}{advice}")
        with lock:
            buffers = {name: buffer.clone() for name, buffer in stateless.named_buffers()}
            tensors = buffers | {name: x.to(devices[name]) for name, x in params.items()}
            result = torch.func.functional_call(stateless, tensors, args, kwargs)
        if changed := [
            name for name, x in buffers.items() if version_of(x) or x is not tensors[name]
        ]:
            raise ValueError(
                f"the module updates its buffer {changed[0]}, which `apply` cannot return. Call "
                ".eval() first; or bridge a function that calls the module, whose buffers are then "
                "updated as in torch"
            )
        return result

    params = {name: to_jax(param) for name, param in trained.items()}
    own = [*module.parameters(), *module.buffers()]
    return wrap_function(
        call, result_shapes, Captured((), main_device(own) if own else None)
    ), params
