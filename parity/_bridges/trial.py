"""Learns the shapes of a torch function's results, and whether it has effects, by a trial call."""

import threading
from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from parity._bridges.dlpack import main_device, to_tensor, torch_dtype
from parity._bridges.effects import DrawDetector, Effects, keeping_buffers
from parity._bridges.torch_call import TorchCall
from parity._isolation import silenced
from parity._isolation.streams import restored_streams

# A trial changes settings of the whole process, and restores them.
_ONE_AT_A_TIME = threading.RLock()
_ADVICE = (
    "as_jax ran the function on zeros, to learn its results' shapes. If the zeros are at fault, "
    "call it once outside jit and vmap, or pass result_shapes."
)


def run_on_trial(
    call: TorchCall, types: Sequence[jax.ShapeDtypeStruct], given: list[Tensor] | None
) -> tuple[Any, bool]:
    """Return the result, and whether the function has effects. Those of this call are undone.

    Without `given`, it runs on zeros. Code that validates its values may reject them, and is then run
    on the meta device.
    """
    modules = call.captured.modules

    def zeros(device: torch.device | str) -> list[Tensor]:
        return [torch.zeros(x.shape, dtype=torch_dtype(x.dtype), device=device) for x in types]

    # The function may call JAX in turn.
    with _ONE_AT_A_TIME, silenced(), restored_streams(), jax.core.eval_context():
        tensors = zeros(to_tensor(jax.device_put(0.0)).device) if given is None else given
        with keeping_buffers(modules):
            effects = Effects(modules, call.captured.device or main_device(tensors))
            try:
                return call.run(tensors)[1], effects.has_drawn() or effects.has_updated()
            except Exception as error:
                if given is not None:
                    raise
                try:
                    with torch.compiler.set_stance("force_eager"), _OnMeta() as mode:
                        return call.run(zeros("meta"))[1], mode.may_draw or effects.has_updated()
                except Exception:
                    error.add_note(_ADVICE)
                    raise error from error.__cause__


class _OnMeta(DrawDetector):
    """Moves the function's own tensors to the meta device when an operation mixes the two."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = args, kwargs or {}
        if any(isinstance(x, Tensor) and x.is_meta for x in jax.tree.leaves(operands)):
            operands = jax.tree.map(
                lambda x: x.to("meta") if isinstance(x, Tensor) else x, operands
            )
        return super().__torch_dispatch__(op, types, *operands)
