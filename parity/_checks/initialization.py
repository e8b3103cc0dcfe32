"""Compares the distributions from which two models drew their weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from parity._checks.modules import paired
from parity._checks.structure import withhold_verdict
from parity._core.accept import NOTHING, Accept, checked_accept
from parity._core.arrays import is_array, is_constant, is_inexact
from parity._models import Layout
from parity._models.names import Rename
from parity._pairing.by_name import join_names
from parity._pairing.matching import Convert
from parity._pairing.pair import Pair
from parity._report import Finding, Report
from parity._training.weights import Alignment

_FALSE_ALARMS = 5e-5  # for a whole call, which its tests share
_FEWEST = 128  # elements; with fewer, a scale that is twice as large may pass


def compare_initialization(
    original: Any,
    port: Any,
    *example: Any,
    layout: Layout = "auto",
    torch_call: Callable[..., Any] | None = None,
    jax_call: Callable[..., Any] | None = None,
    calls: Sequence[Callable[..., Any] | None] | None = None,
    rename: Rename = None,
    partial_weights: Convert | None = None,
    accept: Accept | None = None,
    seed: int = 0,
) -> Report:
    """Check that two newly built models draw each weight from the same distribution.

    Each pair of weights must hold the same constant, or pass three tests on ranks: of the whole
    distribution, of the scale, and of the tails. Models that match fail fewer than one call in 10,000.

    Args:
        original: A model of any kind that `compare_modules` takes, with its initial weights.
        port: The other model, with its own.
        *example: Inputs of the models, which serve only to pair their weights.
        layout: As for `compare_modules`.
        torch_call: As for `compare_modules`.
        jax_call: As for `compare_modules`.
        calls: As for `compare_modules`.
        rename: As for `compare_modules`.
        partial_weights: As for `compare_modules`.
        accept: `ignore` takes the names of weights. Its other fields do not apply.
        seed: The seed for the pairing, and for the samples of large weights.

    Returns:
        A report with a finding for each weight that differs, whose hint names an initializer for
        the port. Weights that are too small to tell are listed in `untested`.

    Examples:
        >>> import numpy as np, torch
        >>> from flax import nnx
        >>> from parity import compare_initialization
        >>> models = torch.nn.Embedding(40, 256), nnx.Embed(40, 256, rngs=nnx.Rngs(0))
        >>> report = compare_initialization(*models, np.array([3, 1, 4]))
        >>> report.verdict, report.findings[0].where
        ('differ', 'weight')
    """
    allowed = checked_accept(accept)
    if allowed != Accept(ignore=allowed.ignore) or allowed.only_at is not None:
        raise ValueError("accept can only ignore weights here, since no values are compared")
    options = layout, torch_call, jax_call, calls, rename, "auto", partial_weights
    with paired([original, port], example, *options, NOTHING, seed) as pair:  # type: ignore[arg-type]
        return _compare(replace(pair, accept=allowed))


def _compare(pair: Pair) -> Report:
    from parity._training.distributions import TESTS, chance_of, describe, initializer_for

    models = (
        pair.own_left,
        pair.converter.port if pair.converter and not pair.is_reversed else pair.right,
    )
    if not all(is_array(array) for model in models for array in model.arrays.values()):
        raise ValueError("a model is abstract, and has no initial weights to compare")
    alignment, names = Alignment(pair), [side.name for side in pair.sides]
    ours, theirs = (
        alignment.aligned(side, {name: model.values(name) for name in model.arrays})
        for side, model in enumerate(models)
    )
    report = Report(
        title=f"{names[0]}'s initial weights against {names[1]}'s", notes=pair.accept.notes()
    )
    rng, small = np.random.default_rng(pair.seed), []
    for name in (name for name, array in ours.items() if is_inexact(array) and array.size):
        both = ours[name], theirs[name]
        if chance_of(*both, rng) < _FALSE_ALARMS / (TESTS * len(ours)):
            is_matrix = pair.left.input_axis(name) == "last" and not pair.is_reversed
            fan_in = math.prod(pair.left.arrays[name].shape[1:]) if is_matrix else None
            port = not pair.is_reversed
            call = initializer_for(both[not port], models[port].framework, fan_in)
            report.findings.append(
                Finding(
                    kind="output",
                    where=name,
                    message=f"{names[0]} starts from {describe(both[0])}, and {names[1]} from "
                    + describe(both[1]),
                    cause="initializer",
                    hint=f"For the port's {name}, use `{call}`.",
                )
            )
        elif both[0].size < _FEWEST and not (
            np.array_equal(*both) or is_constant(both[0]) * both[0].size > 1
        ):
            small.append(name)
    if small:
        report.untested.append(f"{join_names(small, 6)} are too small to tell. Build wider models.")
    if alignment.unlinked:
        report.untested.append(f"{join_names(alignment.unlinked, 6)} have no counterpart.")
    if pair.pairing.doubt and report.findings:
        withhold_verdict(report, pair.pairing.doubt)
    return report
