"""A private copy of a torch module, as a function of its weights."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parity._backends.device import current_device
from parity._models.taps import Tap


class TorchModel:
    def __init__(self, module: nn.Module, call: Callable[..., Any] | None, train: bool) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"torch_module is a {type(module).__name__}; pass a torch.nn.Module")
        self.module = copy.deepcopy(module).cpu().train(train)
        self.signature = self.module.forward if call is None else partial(call, None)
        self._caller = _Caller(self.module, call)
        self._tap: Tap | None = None
        for name, layer in self.module.named_modules():
            if name and not isinstance(layer, torch.jit.ScriptModule):
                layer.forward = partial(self._visit, name, layer.forward)

    def run(
        self, weights: Mapping[str, Tensor], args: tuple[Any, ...], tap: Tap | None = None
    ) -> tuple[Any, dict[str, Tensor]]:
        """The output, and the weights as the call leaves them. Buffers follow the weights' dtype."""
        dtypes = [tensor.dtype for tensor in weights.values() if tensor.is_floating_point()]
        dtype = dtypes[0] if dtypes else torch.get_default_dtype()
        tensors = {
            name: buffer.to(
                current_device(), dtype if buffer.is_floating_point() else buffer.dtype, copy=True
            )
            for name, buffer in self.module.named_buffers()
        } | dict(weights)
        prefixed = {f"module.{name}": tensor for name, tensor in tensors.items()}
        fused = torch.backends.mha.get_fastpath_enabled()
        self._tap = tap
        torch.backends.mha.set_fastpath_enabled(False)  # it would pass the submodules by
        try:
            output = self._visit(
                "", lambda *a: torch.func.functional_call(self._caller, prefixed, a), *args
            )
        finally:
            torch.backends.mha.set_fastpath_enabled(fused)
            self._tap = None
        return output, {name: prefixed[f"module.{name}"] for name in weights}

    def _visit(self, name: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs) if self._tap is None else self._tap(name, call, args, kwargs)


class _Caller(nn.Module):
    """Puts the user's calling convention inside `functional_call`."""

    def __init__(self, module: nn.Module, call: Callable[..., Any] | None) -> None:
        super().__init__()
        self.module, self._call = module, call

    def forward(self, *args: Any) -> Any:
        return self.module(*args) if self._call is None else self._call(self.module, *args)
