"""Whole modules: copying their weights, comparing them, and finding the layer at fault."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from parity._checks.module_stages import compare_pair
from parity._core.accept import Accept, checked_accept
from parity._core.arrays import is_array, to_numpy
from parity._core.inputs import Constant
from parity._core.isolation import preserve_rng
from parity._core.pytrees import OUTPUT, KeyPath, map_leaves
from parity._models import Layout, framework_of, load_model
from parity._models.names import Rename
from parity._models.pair import ModulePair, can_run, has_channels, move_channels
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
    accept: Accept | None = None,
    seed: int = 0,
) -> Report:
    """Check a model against another, on a copy of the second that is given the first's weights.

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
        torch_module: The original: a torch module; an `nnx.Module`; or a linen module, bound, as
            `(module, variables)`, or with `variables=`.
        flax_module: The port, of any of these kinds. Across frameworks, the report uses the torch
            model's names, whichever comes first.
        args: As for `compare`, in the original's layout.
        layout: With "channels_last", floating inputs and outputs of three or more axes have their
            channels last on the Flax side. "same" moves nothing. "auto" finds out which.
        torch_call: `torch_call(module, *args)` for a torch model, where the plain call will not do.
        jax_call: The same for a Flax model. A linen module comes bound.
        rename: From torch's names to Flax's or, in one framework, from the first's to the second's:
            a mapping of whole dotted segments, or a function.
        train: Run in training mode, and compare the updated running statistics too.
        variables: The variables of a linen module that comes without them.
        accept: Differences to allow.
        seed: Chooses the random cotangents and probes.

    Raises:
        ValueError: Listing every weight that has no counterpart, or has another shape.
    """
    check_integer("seed", seed)
    accept = checked_accept(accept)
    first, second = torch_module, flax_module
    if variables is not None:
        first, second = _with_variables([first, second], variables)
    if (framework_of(first), framework_of(second)) == ("jax", "torch"):
        first, second, args = _torch_first(
            first, second, args, layout, rename, (torch_call, jax_call)
        )
    left, right = (
        load_model(model, torch_call if framework_of(model) == "torch" else jax_call, train)
        for model in (first, second)
    )
    return compare_pair(ModulePair(left, right, args, layout, rename), seed, accept)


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


def _with_variables(models: list[Any], variables: Mapping[str, Any]) -> list[Any]:
    unbound = [framework_of(m) == "jax" and getattr(m, "scope", 0) is None for m in models]
    if not any(unbound):
        raise TypeError("variables is given, but neither model is a linen module without them")
    return [(m, variables) if lacks else m for m, lacks in zip(models, unbound, strict=True)]


def _torch_first(
    flax: Any, module: Any, args: tuple[Any, ...], layout: Layout, rename: Rename, calls: Any
) -> tuple[Any, Any, tuple[Any, ...]]:
    """A copy of the torch port with the Flax weights, the Flax model, and `args` as torch has them."""
    from parity._models.copying import copy_to_torch

    def channels_first(path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Constant):
            return Constant(map_leaves(channels_first, leaf.value, path))
        return move_channels(to_numpy(leaf), -1, 1) if is_array(leaf) else leaf

    source, moved = load_model(flax, calls[1]), map_leaves(channels_first, args, OUTPUT)
    with preserve_rng():
        can_run(source, args)  # a linen module shows its layers only by running
        port = copy_to_torch(source, copy.deepcopy(module), rename)
        model = load_model(port, calls[0])
        moves = layout == "channels_last" or (
            layout == "auto" and has_channels(model) and can_run(model, moved)
        )
    return port, flax, moved if moves else args
