"""Infers the shapes of a torch function's results from the shapes of its arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from parity._bridges.dlpack import to_tensor, torch_dtype
from parity._bridges.generators import generator_state
from parity._frameworks.torch_internals import TorchDispatchMode
from parity._isolation import silenced
from parity._isolation.streams import restored_streams

_ADVICE = (
    "as_jax ran the function on zeros, to learn its results' shapes. If the zeros are at fault, "
    "call it once outside jit and vmap, or pass result_shapes."
)


def run_on_placeholders(
    call: Callable[[list[Tensor]], Any],
    types: Sequence[jax.ShapeDtypeStruct],
    device: torch.device | None,
) -> tuple[Any, bool]:
    """Return the result on placeholder inputs, and whether the function draws random numbers.

    Most code runs on zeros. Code that validates its values may reject them, and is then run on the
    meta device.
    """

    def zeros(device: torch.device | str) -> list[Tensor]:
        return [torch.zeros(x.shape, dtype=torch_dtype(x.dtype), device=device) for x in types]

    # The function may call JAX in turn.
    with silenced(), restored_streams(), jax.core.eval_context():
        tensors = zeros(device or to_tensor(jax.device_put(0.0)).device)
        before = generator_state(tensors)
        try:
            return call(tensors), not torch.equal(before, generator_state(tensors))
        except Exception as error:
            try:
                with torch.compiler.set_stance("force_eager"), _OnMeta() as mode:
                    return call(zeros("meta")), mode.is_random
            except Exception:
                error.add_note(_ADVICE)
                raise error from error.__cause__


class _OnMeta(TorchDispatchMode):
    """Moves the function's own tensors to the meta device when an operation mixes the two."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_random = False

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags
        operands = args, kwargs or {}
        if any(isinstance(x, Tensor) and x.is_meta for x in jax.tree.leaves(operands)):
            operands = jax.tree.map(
                lambda x: x.to("meta") if isinstance(x, Tensor) else x, operands
            )
        return op(*operands[0], **operands[1])
