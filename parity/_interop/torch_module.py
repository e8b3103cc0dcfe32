"""A torch module as a JAX function of its parameters."""

import copy
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch
from torch import Tensor, nn

from parity._interop.dlpack import to_jax
from parity._interop.torch_function import wrap_function
from twinspec.optim import suggestion


def wrap_module(
    module: nn.Module, result_shapes: Any
) -> tuple[Callable[..., Any], dict[str, jax.Array]]:
    """Buffers, frozen parameters and each layer's mode stay as they are now."""
    trained = {name: param for name, param in module.named_parameters() if param.requires_grad}
    # Code that reads these after the call, as a checkpointed block does, then fails aloud.
    blanks = {id(p): nn.Parameter(torch.empty_like(p, device="meta")) for p in trained.values()}
    own, lock = copy.deepcopy(module, blanks), threading.RLock()

    def call(params: Mapping[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        if strays := sorted(params.keys() ^ trained.keys()):
            problem = "lacks" if strays[0] in trained else "has the unknown name"
            advice = "" if strays[0] in trained else suggestion(strays[0], trained)
            raise ValueError(f"params {problem} {strays[0]!r}{advice}")
        with lock:
            buffers = {name: buffer.clone() for name, buffer in own.named_buffers()}
            tensors = buffers | dict(params)
            result = torch.func.functional_call(own, tensors, args, kwargs)
        if changed := [name for name, x in buffers.items() if x._version or x is not tensors[name]]:
            warnings.warn(
                f"the module updates its buffer {changed[0]}, and as_jax does not keep that. Call "
                ".eval() first, or bridge a function that returns the new buffers",
                stacklevel=1,
            )
        return result

    params = {name: to_jax(param.detach().clone()) for name, param in trained.items()}
    return wrap_function(call, result_shapes), params
