"""Whole modules: copying their weights, comparing them, and finding the layer at fault."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

from parity._checks import fresh_weights
from parity._checks.converter import Converter
from parity._checks.module_stages import compare_pair
from parity._checks.unlinked import check_unlinked
from parity._core.accept import Accept, checked_accept
from parity._core.arrays import is_array, to_numpy
from parity._core.comparison import compare_sides
from parity._core.inputs import Constant
from parity._core.isolation import preserve_rng
from parity._core.pytrees import OUTPUT, KeyPath, map_leaves
from parity._models import Layout, framework_of, load_model
from parity._models.model import Call, Model
from parity._models.names import Rename, renamer
from parity._pairing.by_execution import values_of
from parity._pairing.by_name import pair_by_name
from parity._pairing.links import assemblies, taken_back
from parity._pairing.pair import Giver, ModulePair, can_run, has_channels, move_channels
from parity._pairing.weight_map import weight_map
from parity._report import Report
from twinspec.checks import check_integer

Weights = Literal["auto", "loaded"] | Callable[[dict[str, Any]], Any]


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
    weights: Weights = "auto",
) -> Report:
    """Check a model against another, on a copy of the second that is given the first's weights.

    The weights are paired by name and, where names do not settle it, by running both models.
    Outputs are compared first and, if they agree, the gradients of inputs and parameters.
    `report.origin` gives the lines of source at fault, `report.first_divergence` the submodule, and
    `report.weight_map` the pairing. Neither model is changed.

    Example:
        >>> import numpy as np, torch
        >>> from flax import nnx
        >>> rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(size=(2, 4))
        >>> original = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8))
        >>> port = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs))
        >>> compare_modules(original, port, x).first_divergence
        '1'

    Args:
        torch_module: The original: a torch, nnx or Equinox module; a linen module, bound, as
            `(module, variables)`, or with `variables=`; or `(apply, params)`, which is called as
            `apply(params, *args)`.
        flax_module: The port, of any of these kinds. Across frameworks, the report uses the torch
            model's names, whichever comes first.
        args: As for `compare`, in the original's layout.
        layout: With "channels_last", floating inputs and outputs of three or more axes have their
            channels last on the JAX side. "same" moves nothing. "auto" finds out which.
        torch_call: `torch_call(module, *args)` for a torch model, where the plain call will not do.
        jax_call: The same for a JAX model. A linen module comes bound, and `apply` with its params.
        rename: From torch's names to Flax's or, in one framework, from the first's to the second's:
            a mapping of whole dotted segments, or a function.
        train: Run in training mode, and compare the updated running statistics too.
        variables: The variables of a linen module that comes without them.
        accept: Differences to allow.
        seed: Chooses the random cotangents and probes.
        weights: "auto" pairs and copies them. With "loaded", the port holds its own already. Or a
            converter, from the original's state dict of NumPy arrays to the port's params, to a
            module that holds them, or to a dict by the names in `weight_map`. With either of these,
            the report lists the port's arrays that do not hold what they are used as.

    Raises:
        ValueError: Listing the weights that have no counterpart, with a converter to start from.
    """
    check_integer("seed", seed)
    accept = checked_accept(accept)
    if not (callable(weights) or (isinstance(weights, str) and weights in ("auto", "loaded"))):
        raise ValueError(
            f'weights is {weights!r:.60}; pass "auto", "loaded" or a converter function'
        )
    first, second = torch_module, flax_module
    if variables is not None:
        first, second = _with_variables([first, second], variables)
    original, port = _loaded([first, second], torch_call, jax_call, train)
    converter = Converter(original, port, weights) if callable(weights) else None

    def check() -> tuple[ModulePair, Report]:
        if converter:
            converter.load()
        pair = _paired(original, port, args, layout, rename, copies=weights == "auto")
        if converter and pair.audit.unchecked and pair.right is port:
            pair.refine(converter.wide())
        report = compare_pair(pair, seed, accept)
        if report.verdict != "differ":
            check_unlinked(pair, converter, report, seed, accept)
        report.weight_map = weight_map(
            pair.right, pair.pairing.links, is_reversed=pair.left is port
        )
        return pair, report

    pair, report = check()
    if report.verdict == "differ" or weights == "loaded":
        return report
    if fresh := fresh_weights.randomised(original, seed):
        original.hold(fresh)
        if (
            _differs_now(pair, converter, seed, accept)
            and (second := check()[1]).verdict == "differ"
        ):
            second.notes.insert(0, fresh_weights.NOTE)
            return second
    return report


def copy_weights(
    source: Any,
    target: Any,
    *example_args: Any,
    rename: Rename = None,
    layout: Layout = "auto",
    torch_call: Callable[..., Any] | None = None,
    jax_call: Callable[..., Any] | None = None,
) -> Any:
    """Copy parameters and running statistics from one model to another, in any frameworks.

    A torch or nnx `target` is changed in place and returned, keeping its dtypes. Any other is
    returned anew, in the form in which it came. On an error nothing is changed.

    Args:
        source: A model, as `compare_modules` takes it.
        target: Another.
        example_args: With these, the weights are paired as in `compare_modules`, and a warning says
            if a fault in the port left some to be paired by order. Without, names alone pair them.
        rename: From torch's names to JAX's, in either direction of copying.
        layout: As in `compare_modules`.
        torch_call: As in `compare_modules`.
        jax_call: As in `compare_modules`.
    """
    original, port = _loaded([source, target], torch_call, jax_call, False)
    left, right = (port, original) if _is_reversed(original, port) else (original, port)
    if example_args:
        pairing = _paired(original, port, example_args, layout, rename, copies=True).pairing
        links = pairing.links
        if doubts := [*map(str, pairing.findings), *filter(None, [pairing.doubt, pairing.advice])]:
            warnings.warn(" ".join([*doubts, "Run compare_modules on the two."]), stacklevel=2)
    else:
        names = renamer(rename, [*left.aliases, *left.layers])
        links, problems = named = pair_by_name(left, right, names, is_checked=False)
        if problems:
            raise named.error("Pass example inputs, so that running the models can pair them")
    if left is port:
        return port.assign(taken_back(links, partial(values_of, left), partial(values_of, right)))
    state = {name: values_of(left, name) for link in links for name in link.sources}
    return port.assign(
        {name: make(state).copy() for name, make in assemblies(links, port.arrays).items()}
    )


def _loaded(models: list[Any], torch_call: Call, jax_call: Call, train: bool) -> list[Model]:
    return [
        load_model(model, torch_call if framework_of(model) == "torch" else jax_call, train)
        for model in models
    ]


def _is_reversed(original: Model, port: Model) -> bool:
    return (original.framework, port.framework) == ("jax", "torch")


def _paired(
    original: Model,
    port: Model,
    args: tuple[Any, ...],
    layout: Layout,
    rename: Rename,
    *,
    copies: bool,
) -> ModulePair:
    if not _is_reversed(original, port):
        return ModulePair(original, port, args, layout, rename, "left" if copies else "both")

    def channels_first(path: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, Constant):
            return Constant(map_leaves(channels_first, leaf.value, path))
        return move_channels(to_numpy(leaf), -1, 1) if is_array(leaf) else leaf

    moved = map_leaves(channels_first, args, OUTPUT)
    with preserve_rng():
        moves = layout == "channels_last" or (
            layout == "auto" and has_channels(port) and can_run(port, moved)
        )
    giver: Giver = "right" if copies else "both"
    return ModulePair(port, original, moved if moves else args, layout, rename, giver)


def _differs_now(pair: ModulePair, converter: Converter | None, seed: int, accept: Accept) -> bool:
    """In the outputs, after the original's weights have changed."""
    if converter:
        converter.load()
        pair.unlink()
        pair.refine(converter.wide() if pair.right is converter.port else {})
    else:
        pair.reload()
    found = compare_sides(*pair.sides(), pair.inputs, seed=seed, accept=accept, gradients=False)
    return found.report.verdict == "differ"


def _with_variables(models: list[Any], variables: Mapping[str, Any]) -> list[Any]:
    unbound = [framework_of(m) == "jax" and getattr(m, "scope", 0) is None for m in models]
    if not any(unbound):
        raise TypeError("variables is given, but neither model is a linen module without them")
    return [(m, variables) if lacks else m for m, lacks in zip(models, unbound, strict=True)]
