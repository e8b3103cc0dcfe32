"""Checks whether two sides compute the same function, up to rounding.

A formula such as `log(1 + x)` loses digits that no small perturbation reveals, but a float32 run shows
how many. Where float32 keeps fewer than three, it may have dropped a whole term. What cancelled is then
taken to be of order 1, or for a gradient the largest output times the largest input, as in a saturated
softmax. If the rounding of such terms could explain a small difference in a gradient, the sides are
compared at nearby inputs, and an element that agrees at one of them passes.

A model's gradient also passes if all of it is under 16 eps of the largest gradient, as in a saturated
layer. The accuracy check allows the same, with float32's eps.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from parity._core.accept import Accept, accepted_precision
from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    epsilon,
    grouped,
    is_coarser,
    is_inexact,
    max_abs,
    narrowest,
    norm,
    typical_magnitude,
)
from parity._core.errors import SideError
from parity._core.half_precision import Fit
from parity._core.rounding import RoundedConstant, has_own_values, perturb, values_of
from parity._core.runs import Quantity, Results, Run, inputs_for
from parity._core.side import UNCHANGED
from parity._core.tolerance import (
    Tolerance,
    WorstElement,
    cancellation,
    distance,
    relative_tolerance,
    worst_element,
)

_CANCELLATION_MARGIN = 64
_SATURATION_MARGIN = 16
_MAX_TERMS = 4096  # keeps what is allowed for them under 1e-10, and real bugs start at 1e-8
_MAX_NOISE = 2**-16  # of a gradient's largest element; the jump at a tie is larger
_NOISE_PROBES, _NEARBY = 12, 2**-32  # such noise is absent at most inputs that are this near
_CONSTANT_MARGIN = 3
_INSTABILITY_RATIO = 32
_PROBED_AT_ONCE = 40_000_000  # elements; a probe holds three copies of each, which is a gigabyte
_MAX_FLIPPED = 1e-3  # of an output's values; another rule for ties changes more
_THRESHOLD_PROBES = 32  # each moves a value across its threshold with a chance of nearly a half
_SAME_LEVEL = 1 / 16  # of the step between two levels
_FEW = 256  # elements, whose rounding errors may all be small by chance
_FAR = 16  # past this multiple of the tolerance, a rounded constant is likelier than conditioning


class ValueComparison:
    """Compares every quantity of two runs.

    The tolerance starts at plain rounding error. While failures remain, it is extended for
    conditioning, cancellation, rounded constants and code that could not be widened.

    Attributes:
        worst_elements: The worst element of each quantity.
        precision: The precision that the tolerance is based on.
        unstable: For each difference that only cancellation explains, the side that loses the digits.
        constants: The rounded constants that explain a difference, each with its side.
        at_thresholds: For each output, how many values a quantiser rounds the other way.
        misfits: The 16-bit tensors that are wrong as a whole, although no element is.
    """

    def __init__(
        self, left: Run, right: Run, quantities: Collection[Quantity], accept: Accept
    ) -> None:
        self.pair, self.accept = (left, right), accept
        self.precision = narrowest(left.inputs.precision, right.inputs.precision)
        self.worst_elements: dict[Quantity, WorstElement] = {}
        self.unstable: dict[Quantity, tuple[Run, WorstElement]] = {}
        self.constants: list[tuple[Run, RoundedConstant]] = []
        self.at_thresholds: dict[Quantity, int] = {}
        self.misfits: dict[Quantity, Fit] = {}
        self._extra: Results = {}
        self._sensitivities: dict[Quantity, dict[Run, Array]] = defaultdict(dict)
        self._tolerances: dict[Quantity, Tolerance] = {}
        for quantity in quantities:
            if accept.rtol and is_inexact(self.values(quantity)[0]):
                self._extra[quantity] = relative_tolerance(self.values(quantity)[0], accept.rtol)
            self._compare(quantity)

        # A compiled function repeats in a millisecond, but a large one needs more memory than torch.
        self._order = sorted(
            self.pair, key=lambda run: (run.side.framework == "jax") == run.inputs.is_large
        )
        self._allow_for_conditioning(self._order[:1])
        is_far = any(worst.error > _FAR * worst.tolerance for worst in self.worst_elements.values())
        if is_far:
            self._allow_for_constants()
        self._allow_for_conditioning(self._order[1:])
        if self.failures and self.precision == FLOAT64:
            self._allow_for_saturation()
            with suppress(SideError):
                self._allow_for_cancellation()
        if not is_far:
            self._allow_for_constants()
        if (
            self.failures
            and self.precision == FLOAT64
            and not left.inputs.is_large
            and all(map(self._may_be_noise, self.failures))
        ):
            with suppress(SideError):
                self._allow_for_noise()
        if self.failures:
            # Opaque code is assumed to round to the precision that the user accepts.
            is_opaque = left.inspection.opaque or right.inspection.opaque
            accepted = accepted_precision(accept) if is_opaque else FLOAT64
            limit = narrowest(left.precision, right.precision, accepted)
            if limit != self.precision:
                self.precision = limit
                self._allow_for_conditioning(self._order)
        with suppress(SideError):
            self._allow_for_thresholds()
        if is_coarser(self.precision, FLOAT32):
            self._fit_whole_tensors()

    @property
    def failures(self) -> list[Quantity]:
        return [quantity for quantity, worst in self.worst_elements.items() if worst.exceeded]

    def values(self, quantity: Quantity) -> tuple[Array, Array]:
        """Both sides' results. If only one is floating, it comes first."""
        ours, theirs = (run.results[quantity] for run in self.pair)
        return (ours, theirs) if is_inexact(ours) else (theirs, ours)

    def allowed(self, quantity: Quantity) -> Array:
        """The final tolerance of each element of an output, or of a gradient that fails."""
        return self._tolerances[quantity].array()

    def release(self) -> None:
        """Free the gradients that passed. Those of a large model take gigabytes."""
        failures = set(self.failures)
        self._extra, self._sensitivities = {}, defaultdict(dict)
        self._tolerances = {q: x for q, x in self._tolerances.items() if q.kind == "output"}
        for run in self.pair:
            run.results = {
                q: x for q, x in run.results.items() if q.kind != "gradient" or q in failures
            }

    def _compare(self, quantity: Quantity) -> None:
        values = self.values(quantity)
        sensitivity = list(self._sensitivities[quantity].values())
        tolerance = Tolerance(values[0], self.precision, sensitivity, self._extra.get(quantity))
        self._tolerances[quantity] = tolerance
        self.worst_elements[quantity] = worst = tolerance.worst_element(*values)
        if quantity.kind == "gradient" and not worst.exceeded:  # its tolerance may take gigabytes
            del self._tolerances[quantity], self._sensitivities[quantity]
            self._extra.pop(quantity, None)

    def _allow(self, quantity: Quantity, extra: Array) -> None:
        self._extra[quantity] = extra + self._extra.get(quantity, 0)
        self._compare(quantity)

    def _allow_for_conditioning(self, runs: list[Run]) -> None:
        for run in runs:
            sizes = {quantity: run.results[quantity].size for quantity in self.failures}
            for group in grouped(sizes, _PROBED_AT_ONCE):
                for spread in run.sensitivities(self.precision, group):
                    for quantity in (q for q in group if self.worst_elements[q].exceeded):
                        self._sensitivities[quantity][run] = spread[quantity]
                        self._compare(quantity)
                    if not any(self.worst_elements[quantity].exceeded for quantity in group):
                        break
                del spread

    def _allow_for_thresholds(self) -> None:
        """Allow the rare values that one side gives too, once the inputs move by a rounding error."""
        outputs = [quantity for quantity in self.failures if quantity.kind == "output"]
        flipped = {q: distance(*self.values(q)) > self.allowed(q) for q in outputs}
        if not flipped or any(where.mean() > _MAX_FLIPPED for where in flipped.values()):
            return
        run, other = sorted(self.pair, key=lambda run: bool(run.inspection.opaque))
        rng, left = np.random.default_rng(run.seed), {q: x.copy() for q, x in flipped.items()}
        for _ in range(_THRESHOLD_PROBES):
            nearby = run.inputs.jittered(8 * epsilon(self.precision), rng)
            for quantity, moved in run.evaluate(nearby, gradients=False).items():
                if quantity in left and moved.shape == left[quantity].shape:
                    gap = distance(moved, other.results[quantity])
                    left[quantity] &= ~(gap < _SAME_LEVEL * distance(*self.values(quantity)))
            if not any(where.any() for where in left.values()):
                for quantity, where in flipped.items():
                    self.at_thresholds[quantity] = int(where.sum())
                    self._allow(quantity, np.where(where, distance(*self.values(quantity)), 0))
                return

    def _fit_whole_tensors(self) -> None:
        reference, other = sorted(self.pair, key=lambda run: epsilon(run.precision))
        passing = [
            quantity
            for quantity, worst in self.worst_elements.items()
            if worst.error and not worst.exceeded and is_inexact(reference.results[quantity])
        ]
        own: Results = {}
        with suppress(SideError):
            own = reference.evaluate(reference.inputs.at(self.precision), mode=UNCHANGED)
        *_, spread = reference.sensitivities(self.precision, passing)
        for quantity in passing:
            exact, values = reference.results[quantity], other.results[quantity]
            own_error = norm(distance(own.get(quantity, exact), exact))
            if not own_error or exact.size < _FEW:
                # A probe moves the inputs by four times what rounding does.
                own_error = max(own_error, norm(spread[quantity]) / 4)
            fit = Fit.of(values, exact, own_error)
            if fit and fit.is_wrong(self.precision, self.accept.rtol or 0):
                self.misfits[quantity] = fit
                error = distance(values, exact)
                self.worst_elements[quantity] = worst_element(error, np.zeros(error.shape))

    def _allow_for_saturation(self) -> None:
        gradients = [quantity for quantity in self.failures if quantity.kind == "gradient"]
        noise = gradient_noise(self.pair[0], FLOAT64) if gradients else 0.0
        for quantity in gradients:
            if max(map(max_abs, values := self.values(quantity))) < noise:
                self._allow(quantity, np.full(values[0].shape, 2 * noise))

    def _may_be_noise(self, quantity: Quantity) -> bool:
        """Whether it is a gradient whose error the rounding of large terms could explain."""
        rounding = _CANCELLATION_MARGIN * epsilon(FLOAT64) * self._terms(quantity)
        bound = min(rounding, _MAX_NOISE * max_abs(self.values(quantity)[0]))
        return quantity.kind == "gradient" and self.worst_elements[quantity].error < bound

    def _allow_for_noise(self) -> None:
        """Allow a difference at the elements where it vanishes nearby, as a wrong formula's would not.

        Large terms mostly cancel exactly, and their rare rounding error stays put under a small probe.
        """
        rng, inputs = np.random.default_rng(self.pair[0].seed), self.pair[0].inputs
        for _ in range(_NOISE_PROBES):
            if not (failures := self.failures):
                return
            nearby = inputs_for(inputs, failures).jittered(_NEARBY, rng)
            ours, theirs = (run.evaluate(nearby) for run in self.pair)
            for quantity in (q for q in failures if ours[q].shape == self.values(q)[0].shape):
                error, allowed = distance(*self.values(quantity)), self.allowed(quantity)
                vanishes = (error > allowed) & (
                    distance(ours[quantity], theirs[quantity]) <= allowed
                )
                self._allow(quantity, np.where(vanishes, 2 * error, 0))

    def _terms(self, quantity: Quantity) -> float:
        """How large the terms that cancel may be. In a softmax's gradient, they are outputs times inputs."""
        if quantity.kind != "gradient":
            return 1.0
        run = self.pair[0]
        groups = run.outputs.values(), [run.inputs.stored[path] for path in run.inputs.variables]
        return math.prod(max(1.0, *map(max_abs, filter(is_inexact, group)), 0) for group in groups)

    def _allow_for_cancellation(self) -> None:
        """Allow for the digits that a formula such as `log(1 + x)` loses. No perturbation reveals those.

        They are measured from the side's float32 run, since float64 loses as many digits as it does.
        """
        if not self.failures:
            return
        float32_results = [
            run.evaluate(inputs_for(run.inputs, self.failures).at(FLOAT32)) for run in self.pair
        ]
        for quantity in self.failures:
            values = [run.results[quantity] for run in self.pair]
            narrow = [results.pop(quantity, np.empty(0)) for results in float32_results]
            if not all(is_inexact(array) and array.shape == values[0].shape for array in narrow):
                continue
            worst, terms = self.worst_elements[quantity], min(self._terms(quantity), _MAX_TERMS)
            at_worst = _cancellation_errors(values, narrow, worst.at, terms)
            if worst.error > worst.tolerance + sum(at_worst):
                continue  # a real bug stops here, before any pass over a large array
            error, allowed = distance(*values), self.allowed(quantity)
            failing = error > allowed
            errors = _cancellation_errors(values, narrow, failing, terms)
            if (error[failing] > allowed[failing] + errors[0] + errors[1]).any():
                continue
            stable, unstable = sorted((0, 1), key=lambda side: errors[side].max())
            # Where the true value is 0 there are no digits to lose.
            if errors[unstable].max() > _INSTABILITY_RATIO * errors[stable].max() and (
                values[stable][failing].any()
            ):
                self.unstable[quantity] = self.pair[unstable], worst
            extra = np.zeros(error.shape)
            extra[failing] = errors[0] + errors[1]
            self._allow(quantity, extra)

    def _allow_for_constants(self) -> None:
        """Allow for constants that only one side has rounded, the highest precision first."""
        by_side = [run.inspection.constants for run in self.pair]
        if not (self.failures and any(by_side)):
            return
        shared = np.intersect1d(values_of(by_side[0]), values_of(by_side[1]))
        unshared = [
            (run, constant)
            for run, constants in zip(self.pair, by_side, strict=True)
            for constant in constants
            if has_own_values(constant, shared)
        ]
        for precision in sorted({constant.precision for _, constant in unshared}, key=epsilon):
            failures = self.failures
            for run in self._order:
                side_constants = [
                    c for holder, c in unshared if holder is run and c.precision == precision
                ]
                if self.failures and side_constants:
                    self._allow_for_constants_of(run, precision, shared)
            if self.failures != failures:
                self.constants += [(run, c) for run, c in unshared if c.precision == precision]

    def _allow_for_constants_of(self, run: Run, precision: Precision, shared: Array) -> None:
        before = dict(self._extra)
        for spread in _sensitivities_to_constants(run, self.failures, precision, shared):
            for quantity in self.failures:
                change = spread[quantity]
                # A table's small entries have the error of its large ones, as in sin(x).
                floor = np.where(change > 0, typical_magnitude(change[change > 0]), 0)
                self._extra[quantity] = before.get(quantity, 0) + _CONSTANT_MARGIN * (
                    change + floor
                )
                self._compare(quantity)
            if not self.failures:
                return


def gradient_noise(run: Run, precision: Precision) -> float:
    """Below this, a saturated layer's gradient may be all rounding error, of terms like the others."""
    if not run.inputs.has_weights:
        return 0.0
    sizes = (max_abs(array) for (kind, _), array in run.results.items() if kind == "gradient")
    return _SATURATION_MARGIN * epsilon(precision) * min(max(sizes, default=0), _MAX_TERMS)


def _cancellation_errors(
    wide: list[Array], narrow: list[Array], elements: Any, terms: float
) -> list[Array]:
    """The error that cancellation can cause on each side, at these elements."""
    pairs = zip(wide, narrow, strict=True)
    return [_CANCELLATION_MARGIN * cancellation(w[elements], n[elements], terms) for w, n in pairs]


def _sensitivities_to_constants(
    run: Run, quantities: Collection[Quantity], precision: Precision, shared: Array
) -> Iterator[Results]:
    """How much each element changes when the constants of `precision` are rounded differently."""
    inputs = inputs_for(run.inputs, quantities)

    def evaluate(change: partial[Array]) -> Results:
        return run.evaluate(inputs, mode=run.mode(inputs)._replace(perturb=change))

    # The baseline takes the same code path as the probes, so an unaffected element shows exactly 0.
    return run.spreads(
        quantities,
        lambda: evaluate(partial(np.asarray)),
        lambda seed: evaluate(partial(perturb, precision=precision, shared=shared, seed=seed)),
    )
