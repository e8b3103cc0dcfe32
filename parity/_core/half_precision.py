"""Judges code that cannot be run in more than 16 bits, by whole tensors.

There a single element may be off by tens of percent. But rounding errors have no direction, so they
average out of a norm or an inner product, where a wrong scale or a missing term does not.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from parity._core.arrays import (
    Array,
    Precision,
    at_precision,
    epsilon,
    finite_or_zero,
    norm,
    widened,
)
from parity._core.errors import SideError
from parity._core.inputs import rng_for
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Run
from parity._core.side import differentiable
from parity._report import Finding

_NORM_MARGIN = 16  # a right kernel has up to a few times the error of its reference
_FINEST = 2**-7  # the error at non-differentiable points shrinks too slowly to see a finer fault
_STEPS = 2.0 ** -np.arange(2, 7)  # relative to each input; bfloat16 has no finer one to spare

_FEWEST_VALUES = 256  # of the outputs at each step, which a scalar loss takes as many runs to give

Outputs = Mapping[KeyPath, Array]


class Fit(NamedTuple):
    """A tensor against its reference. Errors are L2 norms, relative to the reference's.

    Attributes:
        own_error: What rounding costs the reference itself.
        scale: The multiple of the reference that is nearest to the tensor.
        rest: The error that is left after scaling.
    """

    error: float
    own_error: float
    scale: float
    rest: float

    @classmethod
    def of(cls, values: Array, reference: Array, own_error: float) -> "Fit | None":
        is_finite = np.isfinite(values := widened(values)) & np.isfinite(widened(reference))
        if not (size := norm(reference := widened(reference)[is_finite])):
            return None
        values, reference = values[is_finite] / size, reference / size
        scale = float(np.vdot(reference, values).real)
        return cls(
            norm(values - reference), own_error / size, scale, norm(values - scale * reference)
        )

    def is_wrong(self, precision: Precision, rtol: float) -> bool:
        own = max(self.own_error, epsilon(precision) / 4)
        is_scaled = abs(self.scale - 1) > rtol + 2 * (epsilon(precision) + own + self.rest)
        return is_scaled or self.error > rtol + _NORM_MARGIN * own

    def __str__(self) -> str:
        return (
            f"the whole tensor is off by {self.error:.1%} in L2 norm, where rounding explains "
            f"{self.own_error:.2%}; the scale that fits best is {self.scale:.3g}"
        )


def gradient_findings(run: Run, precision: Precision, rtol: float, label: str) -> Iterator[Finding]:
    """Compare each gradient with finite differences, under the cotangent that they agree on best.

    That is the outputs' own change along the direction, so that every output adds to the signal.
    """
    for path in run.inputs.variables:
        with suppress(SideError):
            ratios = list(_ratios(run, path, precision))
            # Truncation shows as the change from one step to the next.
            ratio, error = min(
                ((b, 2 * abs(a - b) + noise) for (a, _), (b, noise) in itertools.pairwise(ratios)),
                key=lambda estimate: estimate[1],
                default=(1.0, 0.0),
            )
            if abs(ratio - 1) > (tolerance := rtol + _FINEST + error):
                yield Finding(
                    kind="gradient",
                    where=path.name,
                    message=f"over the whole tensor, the {label} is {ratio:.3g} times what finite "
                    "differences give",
                    error=abs(ratio - 1),
                    tolerance=tolerance,
                )


def _ratios(run: Run, path: KeyPath, precision: Precision) -> Iterator[tuple[float, float]]:
    """At each step: the derivative over the finite difference, and that ratio's rounding error."""
    inputs = run.inputs.varying([path])
    point = finite_or_zero(widened(inputs.array(path)))
    gradient = finite_or_zero(widened(run.results[Quantity("gradient", path)][0]))
    rng = rng_for(path, run.seed)
    # Without a gradient to follow it mostly scales the input, which moves a loss more than noise does.
    outwards = np.sign(point) * rng.choice((1, 1, 1, -1), point.shape)
    signs = np.where(gradient == 0, outwards, np.sign(gradient))
    centre = {
        p: finite_or_zero(widened(y)) for p, y in differentiable(run.outputs, run.side).items()
    }

    def changes(step: float) -> tuple[Array, Outputs]:
        direction = np.abs(point) * signs * rng.uniform(0.75, 1, point.shape)
        direction *= rng.uniform(0.875, 1.125)
        ends = [widened(at_precision(point + s * direction, precision)) for s in (step, -step)]
        moved = (inputs.updated({path: at_precision(x, inputs.precision)}) for x in ends)
        up, down = (run.evaluate(one, gradients=False) for one in moved)
        quantities = [Quantity("output", p) for p in centre]
        if any(end[q].shape != centre[q.path].shape for end in (up, down) for q in quantities):
            return ends[0] - ends[1], {}
        found = {q.path: finite_or_zero(widened(up[q]) - widened(down[q])) for q in quantities}
        return ends[0] - ends[1], found

    # It comes from a step of its own, or its rounding errors would add up with theirs.
    change = changes(0.75 * _STEPS[0])[1]
    if not (peak := max((np.abs(y).max(initial=0) for y in change.values()), default=0)):
        return
    cotangent = {
        p: widened(at_precision(np.asarray(y / peak), precision)) for p, y in change.items()
    }
    results = run.evaluate(inputs, cotangents=lambda _: [cotangent])
    claimed = widened(results[Quantity("gradient", path)][0])
    # An element is rounded at its own size, and a sum at that of its terms.
    sizes = [norm(cotangent[p] * (np.abs(y) + np.abs(y).mean())) for p, y in centre.items()]
    repeats = -(-_FEWEST_VALUES // sum(y.size for y in centre.values()))
    for step in _STEPS:
        derivative = measured = terms = 0.0
        for delta, change in (changes(step) for _ in range(repeats)):
            derivative += np.vdot(claimed, delta).real
            measured += sum(np.vdot(cotangent[p], y).real for p, y in change.items())
            terms = norm(claimed * delta)
        rounding = epsilon(precision) * (math.hypot(*sizes) * repeats**0.5 + terms * repeats)
        if measured:
            yield float(derivative / measured), 0.75 * rounding / abs(measured)
