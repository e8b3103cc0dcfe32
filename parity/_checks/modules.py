"""Compares two models, and finds the first layer that differs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from parity._checks.beyond import judge_beyond, report_on_failure
from parity._checks.judging import judge
from parity._checks.location import locate
from parity._checks.structure import (
    outputs_differ,
    report_on_buffers,
    report_on_dropout,
    report_on_weights,
    withhold_verdict,
)
from parity._core.accept import Accept, checked_accept
from parity._core.errors import SideError
from parity._hints.functions import with_exception_hints
from parity._hints.hint import Hint
from parity._isolation import isolated
from parity._models import Layout, captures_of, framework_of
from parity._models.model import Call
from parity._models.names import Rename
from parity._pairing.matching import (
    Convert,
    Weights,
    by_framework,
    converter_faults,
    load_models,
    pair_models,
)
from parity._pairing.pair import Pair
from parity._pairing.weight_map import weight_map
from parity._report import Report
from twinspec.checks import check_integer

_WRONG_CALL = Hint(
    "wrong_call",
    "If the model takes other arguments than the inputs, pass a function `(module, *args)` that calls "
    "it as `torch_call` or `jax_call` (`--torch-call` or `--jax-call` on the command line).",
)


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
    calls: Sequence[Callable[..., Any] | None] | None = None,
    explore: bool = True,
    partial_weights: Convert | None = None,
) -> Report:
    """Check that a port of a model gives the same outputs and gradients as the original.

    By default a copy of the port gets the original's weights. They are paired by name or, where names
    are not enough, by running both models. The outputs are then compared as in `compare`. If they
    agree, so are the gradients of the inputs and the parameters. Both are then compared again on
    random weights, since those of a new model hide faults. Last, the outputs are compared on variations
    of the inputs: other batch sizes, padded, longer, and with activations that reach every clamp.
    Neither model is modified.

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
        train: Whether to run in training mode. The updated buffers are then compared too.
        variables: The variables of a linen module that is given without them.
        accept: Differences to allow.
        seed: The seed for the random cotangents, perturbations and weights.
        weights: "auto" pairs the weights and copies them. "loaded" uses those that the port already
            holds. A function is a converter: it receives the original's state dict as NumPy arrays,
            and returns the port's params, a module that holds them, or a dict keyed by the names in
            `weight_map`. With "loaded" or a converter, the report also lists the port's arrays that
            hold the wrong values.
        calls: A function `(module, *args)` or None for each model, in their order. It takes the place
            of `torch_call` and `jax_call`, and lets two models of one framework be called differently.
        explore: Whether to try the variations.
        partial_weights: A converter that returns only some of the port's arrays, in a dict by their
            names in `weight_map`. The others are paired as with "auto".

    Returns:
        A report in which `first_divergence` names the first submodule that differs, `origins` gives
        the source lines of each fault, and `weight_map` shows how the weights were paired.
        `counterexample` holds the arguments of a variation that differs, and `untested` says what no
        input exercised.

    Raises:
        ValueError: If some weights cannot be paired. The message lists them, and includes a
            `partial_weights` to start from.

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
    models = [torch_module, flax_module]
    models = models if variables is None else _with_variables(models, variables)
    options = layout, torch_call, jax_call, calls, rename, weights, partial_weights
    with paired(models, args, *options, checked_accept(accept), seed, train=train) as pair:
        return report_on(pair, explores=explore)


@contextmanager
def paired(
    models: list[Any],
    args: tuple[Any, ...],
    layout: Layout,
    torch_call: Call,
    jax_call: Call,
    calls: Sequence[Call] | None,
    rename: Rename,
    weights: Weights,
    partial_weights: Convert | None,
    accept: Accept,
    seed: int,
    *,
    train: bool = False,
    others: Sequence[Any] = (),
) -> Iterator[Pair]:
    """The scope of a check on two models. `others` are the user's other functions that it will call."""
    check_integer("seed", seed)
    if not (callable(weights) or (isinstance(weights, str) and weights in ("auto", "loaded"))):
        raise ValueError(
            f'weights is {weights!r:.60}; pass "auto", "loaded" or a converter function'
        )
    if partial_weights is not None and weights != "auto":
        raise ValueError("partial_weights is given together with weights; pass only one")
    if calls is None:
        calls = by_framework(models, torch_call, jax_call)
    elif torch_call or jax_call:
        raise ValueError("calls is given together with torch_call or jax_call; pass only calls")
    elif not (
        isinstance(calls, Sequence) and [x is None or callable(x) for x in calls] == [True] * 2
    ):
        raise TypeError(f"calls is {calls!r:.60}; pass two functions, either of which may be None")
    with isolated(*calls, *others, *captures_of(*models), args=args, models=models):
        original, port = load_models(models, calls, train)
        yield pair_models(
            original, port, args, layout, rename, weights, seed, accept, partial_weights
        )


def report_on(given: Pair, *, explores: bool) -> Report:
    (pair, comparison, _), failure = judge_beyond(judge(given), explores=explores)
    report = comparison.report
    is_converted = pair.converter and outputs_differ(report)
    faults = converter_faults(pair) if is_converted else pair.audit.faults * outputs_differ(report)
    if comparison.runs and not any(finding.kind == "exception" for finding in report.findings):
        try:
            locate(pair, comparison, is_explained=bool(faults or pair.pairing.findings))
        except SideError as error:
            report.notes.append(f"The layers' activations could not be compared: {error}")
    if given.converter:  # it may fill the caller's own port, which must not keep random weights
        given.converter.filled_port()
    if failure:
        report_on_failure(failure, report)
    is_loaded = not (given.copies or given.given)
    if pair.pairing.doubt and outputs_differ(report) and not (is_loaded and pair is given):
        withhold_verdict(report, pair.pairing.doubt)
        faults = [] if is_loaded else faults  # they rest on the same guess
    report_on_weights(pair, report, faults)
    report.notes += pair.left.notes + pair.right.notes
    report_on_buffers(given, report)
    report_on_dropout(pair, report)
    report.weight_map = weight_map(
        pair.right, pair.pairing.links, pair.pairing.computed, is_reversed=pair.is_reversed
    )
    return with_exception_hints(report, _WRONG_CALL)


def _with_variables(models: list[Any], variables: Mapping[str, Any]) -> list[Any]:
    unbound = [framework_of(m) == "jax" and getattr(m, "scope", 0) is None for m in models]
    if not any(unbound):
        raise TypeError("variables is given, but neither model is an unbound linen module")
    return [
        (m, variables) if is_unbound else m for m, is_unbound in zip(models, unbound, strict=True)
    ]
