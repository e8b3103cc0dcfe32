"""Compares two models, and finds the first layer that differs."""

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
    """Check that a port of a model gives the same outputs and gradients as the original.

    By default a copy of the port gets the original's weights. They are paired by name or, where names
    are not enough, by running both models. The outputs are then compared as in `compare`. If they
    agree, so are the gradients of the inputs and the parameters. Neither model is modified.

    Args:
        torch_module: The original. It can be a torch, nnx or Equinox module; a linen module that is
            bound, is given as `(module, variables)`, or comes with `variables=`; or a tuple
            `(apply, params)`, which is called as `apply(params, *args)`.
        flax_module: The port, which can be any of the same kinds. If only one model is in torch, the
            report uses that model's names, whichever argument it is.
        *args: The inputs, in the original's layout. They are handled as in `compare`.
        layout: With "channels_last", the JAX model has the channels last in floating inputs and
            outputs of three or more axes. With "same", no axis is moved. "auto" detects the layout.
        torch_call: A function `(module, *args)` that calls a torch model, for instance to pass
            keyword arguments or to select one output.
        jax_call: The same for a JAX model. It receives a linen module already bound, and `apply`
            with its `params` already applied.
        rename: Maps the torch model's names to the JAX model's or, within one framework, the
            original's to the port's. A dict replaces whole dotted segments, and a function receives
            each full name.
        train: Whether to run in training mode. The updated running statistics are then compared too.
        variables: The variables of a linen module that is given without them.
        accept: Differences to allow.
        seed: The seed for the random cotangents and perturbations.
        weights: "auto" pairs the weights and copies them. "loaded" uses those that the port already
            holds. A function is a converter: it receives the original's state dict as NumPy arrays,
            and returns the port's params, a module that holds them, or a dict keyed by the names in
            `weight_map`. With "loaded" or a converter, the report also lists the port's arrays that
            hold the wrong values.

    Returns:
        A report in which `first_divergence` names the first submodule that differs, `origin` gives
        the source lines, and `weight_map` shows how the weights were paired.

    Raises:
        ValueError: If some weights cannot be paired. The message lists them, and includes a
            converter to start from.

    Examples:
        The default epsilon of a layer norm is 1e-5 in torch and 1e-6 in Flax:

        >>> import numpy as np, torch
        >>> from flax import nnx
        >>> from parity import compare_modules
        >>> rngs, x = nnx.Rngs(0), np.random.default_rng(0).normal(size=(2, 4))
        >>> original = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8))
        >>> port = nnx.Sequential(nnx.Linear(4, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs))
        >>> report = compare_modules(original, port, x)
        >>> report.verdict, report.first_divergence
        ('differ', '1')
        >>> print(report.hints[0])
        Likely the norm's epsilon: 1e-05 in torch and 1e-06 in JAX.
        Pass `epsilon=1e-05` to the Flax layer.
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
            pair.restore_precision(converter.in_float64())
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
    if arrays := fresh_weights.randomised(original, seed):
        original.set_arrays(arrays)
        if _outputs_differ(pair, converter, seed, accept):
            _, repeated = check()
            if repeated.verdict == "differ":
                repeated.notes.insert(0, fresh_weights.NOTE)
                return repeated
    return report


def _outputs_differ(
    pair: ModulePair, converter: Converter | None, seed: int, accept: Accept
) -> bool:
    """Whether the outputs differ, now that the original's weights have changed."""
    if converter:
        converter.load()
        pair.unlink()
        pair.restore_precision(converter.in_float64() if pair.right is converter.port else {})
    else:
        pair.reload()
    found = compare_sides(*pair.sides(), pair.inputs, seed=seed, accept=accept, gradients=False)
    return found.report.verdict == "differ"


def _with_variables(models: list[Any], variables: Mapping[str, Any]) -> list[Any]:
    unbound = [framework_of(m) == "jax" and getattr(m, "scope", 0) is None for m in models]
    if not any(unbound):
        raise TypeError("variables is given, but neither model is an unbound linen module")
    return [
        (m, variables) if is_unbound else m for m, is_unbound in zip(models, unbound, strict=True)
    ]
