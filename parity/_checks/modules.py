"""Whole modules: copying their weights, comparing them, and finding the layer at fault."""

from collections.abc import Callable, Mapping
from typing import Any

from parity._models import Layout
from parity._models.names import Rename
from parity._report import Report
from twinspec.checks import check_integer


def compare_modules(
    torch_module: Any,
    flax_module: Any,
    *args: Any,
    layout: Layout = "auto",
    torch_call: Callable[..., Any] | None = None,
    jax_call: Callable[..., Any] | None = None,
    rename: Rename = None,
    train: bool = False,
    variables: Mapping[str, Any] | None = None,
    seed: int = 0,
) -> Report:
    """Check a Flax port of a torch module, on a copy that is given the torch weights.

    Outputs are compared first and, if they agree, the gradients of inputs and parameters.
    `report.first_divergence` names the submodule at fault. Neither module is changed.

    Example:
        >>> import numpy as np, torch
        >>> from flax import nnx
        >>> rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(size=(2, 4))
        >>> original = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8))
        >>> port = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs))
        >>> compare_modules(original, port, x).first_divergence
        '1'

    Args:
        torch_module: The original.
        flax_module: An `nnx.Module`; or a linen module, bound, as `(module, variables)`, or with
            `variables=`.
        args: As for `compare`, in torch's layout.
        layout: With "channels_last", floating inputs and outputs of three or more axes have their
            channels last on the Flax side. "same" moves nothing. "auto" finds out which.
        torch_call: `torch_call(module, *args)`, where the plain call will not do.
        jax_call: `jax_call(module, *args)`. A linen module comes bound.
        rename: From torch's names to Flax's: a mapping of whole dotted segments, or a function.
        train: Run in training mode, and compare the updated running statistics too.
        variables: A linen module's variables.
        seed: Chooses the random cotangents and probes.

    Raises:
        ValueError: Listing every weight that has no counterpart, or has another shape.
    """
    check_integer("seed", seed)
    from parity._checks.module_stages import compare_pair  # these import both frameworks
    from parity._models.flax_models import load_flax
    from parity._models.pair import ModulePair
    from parity._models.torch_model import TorchModel

    torch_model = TorchModel(torch_module, torch_call, train)
    flax_model = load_flax(
        flax_module if variables is None else (flax_module, variables), jax_call, train
    )
    return compare_pair(ModulePair(torch_model, flax_model, args, layout, rename), seed)


def copy_weights(source: Any, target: Any, *example_args: Any, rename: Rename = None) -> Any:
    """Copy parameters and running statistics from torch to Flax, or from Flax to torch.

    A torch or nnx `target` is changed in place and returned, keeping its dtypes. A linen one is
    returned anew, in the form in which it came. On an error nothing is changed.

    Args:
        source: A torch module, or a Flax module as `compare_modules` takes it.
        target: The other one.
        example_args: Inputs of a linen module. Needed only to learn `transpose_kernel` of a
            `ConvTranspose` with as many channels in as out.
        rename: From torch's names to Flax's, in either direction of copying.
    """
    from parity._models.copying import copy_between

    return copy_between(source, target, example_args, rename)
