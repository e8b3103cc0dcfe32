"""The first question: do two sides compute the same mathematics?"""

from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    is_inexact,
    narrowest,
)
from parity._core.runs import Quantity, Run, SideError, inputs_for
from parity._core.tolerance import Gap, cancellation, distance, strict_gap, tolerance, worst_gap

_CANCELLATION_MARGIN = 64
_LOPSIDED = 32


@dataclass
class Judgement:
    """The worst gap in each quantity, at the precision that both sides can be held to.

    `unstable` names, where only cancellation separates the two, the side that loses the digits.
    """

    precision: Precision
    gaps: dict[Quantity, Gap] = field(default_factory=dict)
    unstable: dict[Quantity, tuple[Run, Gap]] = field(default_factory=dict)

    @property
    def failures(self) -> list[Quantity]:
        return [quantity for quantity, gap in self.gaps.items() if gap.exceeded]


def judge(left: Run, right: Run) -> Judgement:
    """Compare every quantity. Each explanation for a gap is sought only while one remains."""
    pair = left, right
    judgement = Judgement(narrowest(*(side.precision(look_inside=False) for side in pair)))

    for quantity in left.results:
        judgement.gaps[quantity] = strict_gap(*_values(pair, quantity), judgement.precision)
    _allow_for_conditioning(pair, judgement)
    if judgement.failures:
        judgement.precision = narrowest(*(side.precision(look_inside=True) for side in pair))
        if judgement.precision == FLOAT64:
            with suppress(SideError):
                _allow_for_cancellation(pair, judgement)
        else:
            _allow_for_conditioning(pair, judgement)
    return judgement


def allowance(pair: tuple[Run, Run], quantity: Quantity, precision: Precision) -> Array:
    sensitivity = np.maximum(*(side.sensitivity(precision, [quantity])[quantity] for side in pair))
    return tolerance(_values(pair, quantity)[0], precision, sensitivity)


def _values(pair: tuple[Run, Run], quantity: Quantity) -> tuple[Array, Array]:
    """Both sides' results; a floating one first, if the other is of integers."""
    ours, theirs = (side.results[quantity] for side in pair)
    return (ours, theirs) if is_inexact(ours) else (theirs, ours)


def _allow_for_conditioning(pair: tuple[Run, Run], judgement: Judgement) -> None:
    for side in pair:
        side.sensitivity(judgement.precision, judgement.failures)  # one set of runs for all
    for quantity in judgement.failures:
        allowed = allowance(pair, quantity, judgement.precision)
        judgement.gaps[quantity] = worst_gap(distance(*_values(pair, quantity)), allowed)


def _allow_for_cancellation(pair: tuple[Run, Run], judgement: Judgement) -> None:
    """Excuse what a formula such as `log(1 + x)` loses, which no small change of `x` reveals.

    The evidence is the side's own float32 run: where it loses digits, float64 loses as many.
    """
    left, right = pair
    narrow_runs = [
        side.evaluate(inputs_for(side.inputs, judgement.failures).at(FLOAT32)) for side in pair
    ]
    for quantity in judgement.failures:
        values = [side.results[quantity] for side in pair]
        narrow = [run.get(quantity, np.empty(0)) for run in narrow_runs]
        if not all(is_inexact(array) and array.shape == values[0].shape for array in narrow):
            continue
        losses = [
            _CANCELLATION_MARGIN * cancellation(*both) for both in zip(values, narrow, strict=True)
        ]
        error = distance(*values)
        allowed = allowance(pair, quantity, FLOAT64)
        gap = worst_gap(error, allowed + losses[0] + losses[1])
        if not gap.exceeded:
            left_loss, right_loss = (loss[error > allowed].max() for loss in losses)
            if max(left_loss, right_loss) > _LOPSIDED * min(left_loss, right_loss):
                culprit = left if left_loss > right_loss else right
                judgement.unstable[quantity] = culprit, judgement.gaps[quantity]
            judgement.gaps[quantity] = gap
