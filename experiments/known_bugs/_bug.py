"""A reported bug, and the two checks that are made on each version of it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

import parity

TOLERANCE = 1e-4  # for rtol and atol alike; every case is in float32

Params = dict[str, jax.Array]
Port = nn.Module | tuple[Callable[..., jax.Array], Params]


@dataclass(frozen=True)
class Trial:
    check: partial[parity.Report]
    outputs: Callable[[], tuple[Any, Any]]
    """Both sides' forward outputs, for the check's example and on the same weights."""

    def allclose_fails(self) -> bool:
        with torch.no_grad():
            expected, found = map(np.asarray, self.outputs())
        return not np.allclose(found, expected, TOLERANCE, TOLERANCE)


@dataclass(frozen=True)
class Bug:
    name: str
    link: str
    trial: Callable[[bool], Trial]
    """Builds the faulty version if given True, and otherwise the fixed one."""


def params_of(model: nn.Module) -> Params:
    return {name: jnp.asarray(value.numpy()) for name, value in model.state_dict().items()}


def forward(model: Port, *example: Tensor) -> Any:
    if isinstance(model, nn.Module):
        return model(*example)
    apply, params = model
    return apply(params, *(jnp.asarray(x.numpy()) for x in example))


def on_models(
    check: Callable[..., parity.Report],
    original: nn.Module,
    port: Port,
    *example: Tensor,
    **options: Any,
) -> Trial:
    """A port in JAX must already hold the original's weights, as `params_of` gives them."""

    def outputs() -> tuple[Any, Any]:
        # Passed for this call only, so that the harness sees the weights that the port was built with.
        if isinstance(port, nn.Module):
            found = torch.func.functional_call(port, original.state_dict(), example)
            return original(*example), found
        return original(*example), forward(port, *example)

    return Trial(partial(check, original, port, *example, **options), outputs)
