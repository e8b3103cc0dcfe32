"""The second question: unchanged and at the inputs' own dtype, is each side accurate enough?"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from parity._core.accept import Accept, accepted_precision
from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    epsilon,
    is_inexact,
    largest,
    narrowest,
)
from parity._core.inputs import Inputs
from parity._core.runs import Quantity, Run, coarsest, inputs_for
from parity._core.side import UNCHANGED
from parity._core.tolerance import (
    Allowance,
    Gap,
    distance,
    relative_allowance,
    strict_gap,
    worst_gap,
)
from parity._report import Finding

_BEYOND_CONDITIONING = 8
_BEYOND_OTHER_SIDE = 16
_NOISE = 16  # a value within this many of its own errors has no digit that counts

Culprits = dict[Quantity, tuple[Run, Gap]]


class _Standard(NamedTuple):
    """What the sides are held to."""

    precision: Precision
    rtol: float


def find_inaccuracies(
    pair: tuple[Run, Run], inputs: Inputs, quantities: Collection[Quantity], accept: Accept
) -> Culprits:
    """Each quantity in which one side, unchanged, strays from its own run in `pair`, and that side.

    Raises:
        SideError: If a side cannot run at the inputs' own dtype.
    """
    if not any(run.is_widened or run.inputs.precision != inputs.precision for run in pair):
        return {}
    # Nobody asks more than float32 of a model, whatever the dtype of the array that it is given.
    precision = narrowest(inputs.precision, FLOAT32, accepted_precision(accept))
    standard = _Standard(precision, accept.rtol or 0.0)
    culprits = _culprits(pair, inputs, quantities, standard)
    if not culprits:
        return {}
    # Rounding can tip one side over a non-differentiable point. That does not repeat nearby.
    rng = np.random.default_rng(pair[0].seed)
    nearby = inputs_for(inputs, culprits).jittered(4 * epsilon(precision), rng)
    left, right = (Run(run.side, nearby, run.seed, run.inputs.precision) for run in pair)
    again = _culprits((left, right), nearby, culprits, standard)
    return {
        quantity: (run, gap)
        for quantity, (run, gap) in culprits.items()
        if quantity in again and again[quantity][0].side is run.side
    }


def precision_findings(culprits: Culprits, inputs: Inputs) -> list[Finding]:
    runs = dict.fromkeys(run for run, _ in culprits.values())
    causes = {run: _cause(run, inputs) for run in runs}
    return [
        Finding(
            kind="precision",
            where=quantity.path.name,
            message=f"in {inputs.precision}, {run.name}'s {quantity.kind} "
            + (
                "overflows or gives NaN"
                if gap.error == np.inf
                else "loses more digits than the other side"
            ),
            error=gap.error,
            tolerance=gap.tolerance,
            index=quantity.element(gap.at),
            hint=causes[run],
        )
        for quantity, (run, gap) in culprits.items()
    ]


def _cause(run: Run, inputs: Inputs) -> str:
    roundings = run.inspect(inputs, UNCHANGED).roundings
    if cast := coarsest(roundings, narrowest(inputs.precision, FLOAT32)):
        return (
            f"The mathematics agrees, but {run.name} narrows to {cast.precision} ({cast.operation}). "
            f'If that is meant, pass `accept=parity.Accept(precision="{cast.precision}")`.'
        )
    return (
        f"The mathematics agrees, so {run.name} likely has an unstable formula: variance "
        "as E[x^2] - E[x]^2 (in Flax's norms, pass use_fast_variance=False), log(1 + x) for log1p, "
        "exp before subtracting the maximum, or a sum in a 16-bit type. Code that depends on the "
        "dtype has the same effect."
    )


def _culprits(
    pair: tuple[Run, Run], inputs: Inputs, quantities: Collection[Quantity], standard: _Standard
) -> Culprits:
    precision = standard.precision
    actual = {run: run.evaluate(inputs, mode=UNCHANGED) for run in pair}
    suspects: dict[Quantity, tuple[Run, Array]] = {}
    for quantity in quantities:
        exact = pair[0].results[quantity]
        values = {run: actual[run].pop(quantity, None) for run in pair}
        results = {run: a for run, a in values.items() if a is not None and a.shape == exact.shape}
        if not is_inexact(exact) or len(results) < 2:
            continue
        gaps = {run: strict_gap(run.results[quantity], results[run], precision) for run in pair}
        excess = {run: gap.measurement(quantity.kind, "").excess for run, gap in gaps.items()}
        better, worse = sorted(excess, key=excess.__getitem__)
        if excess[worse] > max(_BEYOND_CONDITIONING, _BEYOND_OTHER_SIDE * excess[better]):
            suspects[quantity] = worse, results[worse]

    culprits: Culprits = {}
    for quantity, (run, result) in suspects.items():
        exact = run.results[quantity]
        moved = run.sensitivity(precision, suspects)[quantity]
        allowed = _BEYOND_CONDITIONING * Allowance(exact, precision, [moved]).array()
        allowed = allowed + relative_allowance(exact, standard.rtol)
        error = distance(result, exact)
        if (error > allowed).any():
            allowed = allowed + _noise_around_zero(pair, run, quantity, moved, precision)
        if (gap := worst_gap(error, allowed)).exceeded:
            culprits[quantity] = run, gap
    return culprits


def _noise_around_zero(
    pair: tuple[Run, Run], run: Run, quantity: Quantity, moved: Array, precision: Precision
) -> Array:
    """The rounding noise to expect where the true value is 0, and so has no digits to lose.

    An attention key's bias has such a gradient. Its noise in float64 shows how large the terms
    are that cancel; should they cancel exactly there, they are taken to be like the other results.
    """
    ours, theirs = (side.results[quantity] for side in pair)
    size = np.minimum(np.abs(ours), np.abs(theirs))
    is_zero = size <= _NOISE * np.maximum(distance(ours, theirs), moved)
    if run.inputs.precision != FLOAT64 or not is_zero.any():
        return np.zeros(size.shape)
    wide_noise = largest(run.sensitivity(FLOAT64, [quantity])[quantity][is_zero])
    alike = [array for other, array in run.results.items() if other.kind == quantity.kind]
    terms = max(wide_noise / epsilon(FLOAT64), *map(largest, filter(is_inexact, alike)))
    return np.asarray(is_zero * _NOISE * epsilon(precision) * terms)
