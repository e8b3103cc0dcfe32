"""The second question: at the inputs' own dtype, is each side as accurate as it should be?"""

import numpy as np

from parity._core.arrays import FLOAT64, Precision, epsilon, is_inexact
from parity._core.inputs import Inputs
from parity._core.runs import Quantity, Run, inputs_for
from parity._core.tolerance import Gap, distance, strict_gap, tolerance, worst_gap
from parity._report import Finding

_BEYOND_CONDITIONING = 8
_BEYOND_OTHER_SIDE = 16

Culprits = dict[Quantity, tuple[Run, Gap]]


def find_inaccuracies(left: Run, right: Run, inputs: Inputs) -> Culprits:
    """Each quantity in which one side strays from its float64 run, and that side.

    Raises:
        SideError: If a side cannot run at the inputs' own dtype.
    """
    if FLOAT64 not in (left.inputs.precision, right.inputs.precision):
        return {}
    culprits = _culprits(left, right, inputs)
    if not culprits:
        return {}
    # Rounding can tip one side's activation over a kink. That is luck, and does not repeat nearby.
    rng = np.random.default_rng(left.seed)
    nearby = inputs_for(inputs, culprits).jittered(4 * epsilon(inputs.precision), rng)
    left, right = (Run(run.side, nearby, run.seed) for run in (left, right))
    again = _culprits(left, right, nearby)
    return {
        quantity: (run, gap)
        for quantity, (run, gap) in culprits.items()
        if quantity in again and again[quantity][0].side is run.side
    }


def precision_finding(quantity: Quantity, run: Run, gap: Gap, precision: Precision) -> Finding:
    what = (
        "overflows or gives NaN" if gap.error == np.inf else "loses more digits than the other side"
    )
    return Finding(
        kind="precision",
        where=quantity.path.name,
        message=f"in {precision}, {run.name}'s {quantity.kind} {what}",
        error=gap.error,
        tolerance=gap.tolerance,
        index=quantity.element(gap.at),
        hint=f"The mathematics agrees, so {run.name} likely has an unstable formula: variance "
        "as E[x^2] - E[x]^2 (in Flax's norms, pass use_fast_variance=False), log(1 + x) for log1p, "
        "exp before subtracting the maximum, or a sum in a 16-bit type.",
    )


def _culprits(left: Run, right: Run, inputs: Inputs) -> Culprits:
    precision = inputs.precision
    wide = left if left.inputs.precision == FLOAT64 else right
    truth = {w: w if w.inputs.precision == FLOAT64 else wide for w in (left, right)}
    runs = {run: run.evaluate(inputs) for run in (left, right)}
    suspects: dict[Quantity, Run] = {}
    for quantity, exact in wide.results.items():
        shapes = {run[quantity].shape if quantity in run else None for run in runs.values()}
        if not is_inexact(exact) or shapes != {exact.shape}:
            continue
        gaps = {
            w: strict_gap(truth[w].results[quantity], runs[w][quantity], precision) for w in runs
        }
        excess = {w: gap.measurement(quantity.kind, "").excess for w, gap in gaps.items()}
        better, worse = sorted(excess, key=excess.__getitem__)
        if excess[worse] > max(_BEYOND_CONDITIONING, _BEYOND_OTHER_SIDE * excess[better]):
            suspects[quantity] = worse

    sensitivity = wide.sensitivity(precision, suspects)
    culprits: Culprits = {}
    for quantity, run in suspects.items():
        allowed = tolerance(wide.results[quantity], precision, sensitivity[quantity])
        error = distance(runs[run][quantity], truth[run].results[quantity])
        gap = worst_gap(error, _BEYOND_CONDITIONING * allowed)
        if gap.exceeded:
            culprits[quantity] = run, gap
    return culprits
