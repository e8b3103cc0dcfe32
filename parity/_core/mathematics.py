"""The first question: do two sides compute the same mathematics?"""

from collections.abc import Collection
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
    is_inexact,
    narrowest,
    typical,
)
from parity._core.rounding import RoundedConstant, has_own_values, perturb, values_of
from parity._core.runs import Quantity, Results, Run, SideError, inputs_for
from parity._core.tolerance import Allowance, Gap, cancellation, distance, relative_allowance

_CANCELLATION_MARGIN = 64
_CONSTANT_MARGIN = 3
_LOPSIDED = 32


class Judgement:
    """Compares every quantity. Each explanation for a gap is sought only while one remains.

    Attributes:
        gaps: The worst gap in each quantity.
        precision: That of the tolerance.
        unstable: Where only cancellation separates the two, the side that loses the digits.
        constants: The rounded constants that explain a gap, each with its side.
    """

    def __init__(
        self, left: Run, right: Run, quantities: Collection[Quantity], accept: Accept
    ) -> None:
        self.pair, self.accept = (left, right), accept
        self.precision = narrowest(left.inputs.precision, right.inputs.precision)
        self.gaps: dict[Quantity, Gap] = {}
        self.unstable: dict[Quantity, tuple[Run, Gap]] = {}
        self.constants: list[tuple[Run, RoundedConstant]] = []
        self._extra: Results = {}
        self._probed: tuple[Run, ...] = ()
        self._allowances: dict[Quantity, Allowance] = {}
        for quantity in quantities:
            if accept.rtol:
                self._extra[quantity] = relative_allowance(self.values(quantity)[0], accept.rtol)
            self._judge(quantity)

        self._allow_for_conditioning()
        if self.failures and self.precision == FLOAT64:
            with suppress(SideError):
                self._allow_for_cancellation()
        self._allow_for_constants()
        if self.failures:
            # What cannot be seen into may round as coarsely as the user says.
            is_opaque = left.inspection.opaque or right.inspection.opaque
            stated = accepted_precision(accept) if is_opaque else FLOAT64
            limit = narrowest(left.precision, right.precision, stated)
            if limit != self.precision:
                self.precision = limit
                self._allow_for_conditioning()

    @property
    def failures(self) -> list[Quantity]:
        return [quantity for quantity, gap in self.gaps.items() if gap.exceeded]

    def values(self, quantity: Quantity) -> tuple[Array, Array]:
        """Both sides' results; a floating one first, if the other is of integers."""
        ours, theirs = (run.results[quantity] for run in self.pair)
        return (ours, theirs) if is_inexact(ours) else (theirs, ours)

    def allowed(self, quantity: Quantity) -> Array:
        """The tolerance that each element was last held to."""
        return self._allowances[quantity].array()

    def release(self) -> None:
        """Free all but the results that failed. A large model's gradients take gigabytes."""
        for run in self.pair:
            run.keep_only(self.failures)
        self._extra.clear()
        self._allowances.clear()

    def _judge(self, quantity: Quantity) -> None:
        values = self.values(quantity)
        moved = [run.sensitivity(self.precision, [quantity])[quantity] for run in self._probed]
        allowance = Allowance(values[0], self.precision, moved, self._extra.get(quantity))
        self._allowances[quantity] = allowance
        self.gaps[quantity] = allowance.worst_gap(*values)

    def _allow(self, quantity: Quantity, extra: Array) -> None:
        self._extra[quantity] = extra + self._extra.get(quantity, 0)
        self._judge(quantity)

    def _allow_for_conditioning(self) -> None:
        for count in (1, 2):
            self._probed = self.pair[:count]
            self._probed[-1].sensitivity(self.precision, self.failures)  # one set of probes for all
            for quantity in self.failures:
                self._judge(quantity)

    def _allow_for_cancellation(self) -> None:
        """Excuse what a formula such as `log(1 + x)` loses, which no small change of `x` reveals.

        The evidence is the side's own float32 run: where it loses digits, float64 loses as many.
        """
        narrow_results = [
            run.evaluate(inputs_for(run.inputs, self.failures).at(FLOAT32)) for run in self.pair
        ]
        for quantity in self.failures:
            values = [run.results[quantity] for run in self.pair]
            narrow = [results.pop(quantity, np.empty(0)) for results in narrow_results]
            if not all(is_inexact(array) and array.shape == values[0].shape for array in narrow):
                continue
            gap = self.gaps[quantity]
            if gap.error > gap.tolerance + sum(_losses(values, narrow, gap.at)):
                continue  # a real fault ends here, before any pass over a large array
            error, allowed = distance(*values), self.allowed(quantity)
            failing = error > allowed
            losses = _losses(values, narrow, failing)
            if (error[failing] > allowed[failing] + losses[0] + losses[1]).any():
                continue
            stable, unstable = sorted((0, 1), key=lambda side: losses[side].max())
            # Where the true value is 0 there are no digits to lose.
            if losses[unstable].max() > _LOPSIDED * losses[stable].max() and (
                values[stable][failing].any()
            ):
                self.unstable[quantity] = self.pair[unstable], gap
            extra = np.zeros(error.shape)
            extra[failing] = losses[0] + losses[1]
            self._allow(quantity, extra)

    def _allow_for_constants(self) -> None:
        """Excuse what follows from a constant that one side holds rounded, the finest first."""
        held = [run.inspection.constants for run in self.pair]
        if not (self.failures and any(held)):
            return
        shared = np.intersect1d(values_of(held[0]), values_of(held[1]))
        own = [
            (run, constant)
            for run, constants in zip(self.pair, held, strict=True)
            for constant in constants
            if has_own_values(constant, shared)
        ]
        for precision in sorted({constant.precision for _, constant in own}, key=epsilon):
            failures = self.failures
            for run in self.pair:
                mine = [c for holder, c in own if holder is run and c.precision == precision]
                if not (failures and mine):
                    continue
                spread = _spread_of_constants(run, failures, precision, shared)
                for quantity, moved in spread.items():
                    # A table's small entries have the error of its large ones, as in sin(x).
                    usual = np.where(moved > 0, typical(moved[moved > 0]), 0)
                    self._allow(quantity, _CONSTANT_MARGIN * (moved + usual))
            if self.failures != failures:
                self.constants += [(run, c) for run, c in own if c.precision == precision]


def _losses(wide: list[Array], narrow: list[Array], elements: Any) -> list[Array]:
    """What each side may lose to cancellation at these elements."""
    pairs = zip(wide, narrow, strict=True)
    return [_CANCELLATION_MARGIN * cancellation(w[elements], n[elements]) for w, n in pairs]


def _spread_of_constants(
    run: Run, quantities: Collection[Quantity], precision: Precision, shared: Array
) -> Results:
    """How far each element moves when the constants of `precision` are rounded otherwise."""
    inputs = inputs_for(run.inputs, quantities)

    def evaluate(change: partial[Array]) -> Results:
        return run.evaluate(inputs, mode=run.mode(inputs)._replace(perturb=change))

    # The centre goes the same way as the probes, so that an element they leave alone shows 0.
    return run.spread(
        quantities,
        lambda: evaluate(partial(np.asarray)),
        lambda seed: evaluate(partial(perturb, precision=precision, shared=shared, seed=seed)),
    )
