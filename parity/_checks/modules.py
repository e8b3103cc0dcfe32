"""Whole modules: comparing them, and finding the layer at fault."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

from parity._checks import fresh_weights
from parity._checks.converter import Converter
from parity._checks.module_stages import compare_pair
from parity._checks.unlinked import check_unlinked
from parity._core.accept import Accept, checked_accept
from parity._core.comparison import compare_sides
from parity._models import Layout, framework_of
from parity._models.names import Rename
from parity._pairing.direction import load_models, pair_models
from parity._pairing.pair import ModulePair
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
    original, port = load_models([first, second], torch_call, jax_call, train)
    converter = Converter(original, port, weights) if callable(weights) else None

    def check() -> tuple[ModulePair, Report]:
        if converter:
            converter.load()
        pair = pair_models(original, port, args, layout, rename, copies=weights == "auto")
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
