"""Runs the steps of a torch training loop, widened or as written."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from parity._backends.torch_tensors import to_torch
from parity._backends.torch_widening import Target, Widening
from parity._core.arrays import FLOAT64, Array
from parity._core.side import UNCHANGED, Mode
from parity._frameworks.torch_internals import pytree
from parity._isolation.devices import has_float64
from parity._isolation.streams import running_checked_code


class TorchRuntime:
    def __init__(self, device: str, is_widened: bool) -> None:
        on_host = is_widened and not has_float64(device)
        self.factor, self._device, self._is_widened = 1.0, "cpu" if on_host else device, is_widened
        mode = Mode(widen=FLOAT64) if is_widened else UNCHANGED
        self._widening = Widening(mode, Target(default_float64=is_widened, on_host=on_host))

    def array(self, array: Array) -> Tensor:
        return to_torch(array.copy()).to(self._device)

    @contextmanager
    def running(self) -> Iterator[None]:
        backward = torch.autograd.backward

        def scaled(losses: Any, *args: Any, **kwargs: Any) -> None:
            # Under a mode, `backward` calls itself again by name.
            with patch.object(torch.autograd, "backward", backward):
                backward(pytree.tree_map(lambda loss: self.factor * loss, losses), *args, **kwargs)

        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
            stack.enter_context(running_checked_code())
            widening = self._widening
            stack.enter_context(widening.active(()) if self._is_widened else widening.kernels())
            if self.factor != 1:
                stack.enter_context(patch.object(torch.autograd, "backward", scaled))
            yield
