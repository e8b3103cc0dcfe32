"""Checks whether each side is accurate enough when it runs unchanged, in the inputs' dtype.

For float64 inputs the tolerance of float32 is used, so only a cast to 16 bits counts. A result whose
true value is 0, such as the gradient of an attention key's bias, is allowed the rounding noise of the
terms that cancel in it. So is an element of which the better side has no digit right either, as in a
saturated `tanh`.
"""

import functools
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from parity._core.accept import Accept, accepted_precision
from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    epsilon,
    is_coarser,
    is_inexact,
    max_abs,
    narrowest,
    widened,
)
from parity._core.errors import SideError
from parity._core.findings import rounding_residual_findings
from parity._core.inputs import Inputs
from parity._core.mathematics import ValueComparison, gradient_noise
from parity._core.runs import Quantity, Results, Run, coarsest, inputs_for
from parity._core.side import OWN_CALL, UNCHANGED, Mode
from parity._core.tolerance import (
    Tolerance,
    WorstElement,
    distance,
    relative_error,
    relative_tolerance,
    strict_comparison,
    worst_element,
)
from parity._report import Finding, Report

_TOLERANCE_FACTOR = 8
_OTHER_SIDE_FACTOR = 16
_NOISE = 16  # a value smaller than this many times its own error is treated as 0

LOSES_DIGITS = "loses more digits than the other side"

Inaccuracies = dict[Quantity, tuple[Run, WorstElement]]


class _Requirement(NamedTuple):
    """The accuracy that is required of both sides."""

    precision: Precision
    rtol: float


def check_accuracy(
    compared: ValueComparison, inputs: Inputs, report: Report, accept: Accept
) -> None:
    """Run both sides as they are written, and report one that raises or loses far more digits."""
    ran_as_given = inputs.precision == compared.precision and accept.precision is None
    inaccuracies = dict(compared.unstable) if ran_as_given else {}
    try:
        report.findings += rounding_residual_findings(compared)
        found, inputs = find_inaccuracies(compared.pair, inputs, compared.worst_elements, accept)
        inaccuracies |= found
    except SideError as error:
        if error.lacks_operator:
            side = error.finding.where
            report.notes.append(
                f"Accuracy at {inputs.precision} was not checked, because {side} raised {error.summary}"
            )
        else:
            hint = f"It raises in {inputs.precision}, although it agrees at {report.judged_at}."
            report.findings.append(replace(error.finding, hint=hint, cause="own_dtype"))
    report.findings += _findings(inaccuracies, inputs)


def find_inaccuracies(
    pair: tuple[Run, Run], inputs: Inputs, quantities: Collection[Quantity], accept: Accept
) -> tuple[Inaccuracies, Inputs]:
    """Each quantity in which one side, as written, is far from its own run, and the inputs used.

    Raises:
        SideError: If a side cannot run in the inputs' dtype.
    """
    errors = []
    for meant in inputs.as_meant():
        try:
            return _confirmed_inaccuracies(pair, meant, quantities, accept), meant
        except SideError as error:
            errors.append(error)
    # If the first model rejects the inputs too, they are wider than the weights of both.
    if inputs.has_weights and len(inputs.precisions) > 1:
        try:
            pair[0].evaluate(inputs, gradients=False, mode=UNCHANGED)
        except SideError:
            narrow = replace(inputs.at(inputs.precision).updated({}), cast_to=None)
            return _confirmed_inaccuracies(pair, narrow, quantities, accept), narrow
    raise errors[0]


def _confirmed_inaccuracies(
    pair: tuple[Run, Run], inputs: Inputs, quantities: Collection[Quantity], accept: Accept
) -> Inaccuracies:
    if not any(run.is_widened or run.inputs.precision != inputs.precision for run in pair):
        return {}
    # No more than float32's accuracy is required, even for float64 inputs.
    precision = narrowest(inputs.precision, FLOAT32, accepted_precision(accept))
    required = _Requirement(precision, accept.rtol or 0.0)
    inaccuracies = _inaccuracies_at(pair, inputs, quantities, required, UNCHANGED)
    if not inaccuracies:
        return {}
    # Rounding can push one side across a non-differentiable point, but not at nearby inputs too.
    rng = np.random.default_rng(pair[0].seed)
    nearby = inputs_for(inputs, inaccuracies).jittered(4 * epsilon(precision), rng)
    left, right = (run.at(nearby) for run in pair)
    # Quickly compiled code may round a function such as tanh differently, but a cast is a cast.
    is_cast = all(coarsest(run.casts, precision) for run, _ in inaccuracies.values())
    mode = UNCHANGED if is_cast else OWN_CALL
    repeated = _inaccuracies_at((left, right), nearby, inaccuracies, required, mode)
    return {
        quantity: (run, worst)
        for quantity, (run, worst) in inaccuracies.items()
        if quantity in repeated and repeated[quantity][0].side is run.side
    }


def _findings(inaccuracies: Inaccuracies, inputs: Inputs) -> list[Finding]:
    runs = dict.fromkeys(run for run, _ in inaccuracies.values())
    first = {run: quantity for quantity, (run, _) in reversed(inaccuracies.items())}
    hints = {run: _hint(run, inputs, first[run]) for run in runs}
    return [
        Finding(
            kind="precision",
            where=quantity.path.name,
            message=f"in {inputs.precision}, {run.name}'s {quantity.kind} "
            + ("overflows or gives NaN" if worst.error == np.inf else LOSES_DIGITS),
            error=worst.error,
            tolerance=worst.tolerance,
            index=quantity.element(worst.at),
            hint=hints[run][1],
            cause=hints[run][0],
        )
        for quantity, (run, worst) in inaccuracies.items()
    ]


def _hint(run: Run, inputs: Inputs, quantity: Quantity) -> tuple[str, str]:
    """The cause, and its description."""
    roundings = run.inspect(inputs, UNCHANGED).roundings
    if cast := coarsest(roundings, narrowest(inputs.precision, FLOAT32)):
        return "cast", (
            f"The mathematics agrees, but {run.name} narrows to {cast.precision} ({cast.operation}). "
            f'If that is intended, pass `accept=parity.Accept(precision="{cast.precision}")`.'
        )
    if is_coarser(inputs.precision, FLOAT32) and (line := _costliest_line(run, quantity)):
        return "cast", (
            f"The mathematics agrees. {run.name} loses most of these digits where it rounds to "
            f"{inputs.precision}{line}. Keep that value in float32."
        )
    return "unstable_formula", (
        f"The mathematics agrees, so {run.name} likely uses a numerically unstable formula. "
        "Common ones are a variance computed as E[x^2] - E[x]^2 (in Flax's norms, pass "
        "`use_fast_variance=False`), log(1 + x) instead of log1p, exp without subtracting the "
        "maximum, and a sum accumulated in 16 bits. Code that branches on the dtype can also cause this."
    )


def _costliest_line(run: Run, quantity: Quantity) -> str:
    """The line whose roundings alone cause most of the error. It is found by halving the lines."""
    seen: dict[str, None] = {}

    def error(kept: Collection[str]) -> float:
        def keeps(line: str) -> bool:
            seen[line] = None
            return line in kept

        mode = Mode(widen=run.inputs.precision, keeps=keeps)
        found = run.evaluate(inputs_for(run.inputs, [quantity]), mode=mode)
        return relative_error(found[quantity], run.results[quantity])

    with suppress(SideError):
        if run.side.framework == "torch" and error(()) < epsilon(FLOAT32):
            whole = error(lines := list(seen))
            while len(lines) > 1:
                lines = max(lines[: len(lines) // 2], lines[len(lines) // 2 :], key=error)
            return lines[0] if lines and error(lines) > whole / 4 else ""
    return ""


def _inaccuracies_at(
    pair: tuple[Run, Run],
    inputs: Inputs,
    quantities: Collection[Quantity],
    required: _Requirement,
    mode: Mode,
) -> Inaccuracies:
    precision = required.precision
    actual = {run: run.evaluate(inputs, mode=mode) for run in pair[::-1]}
    suspects: dict[Quantity, tuple[Run, Array, Array]] = {}
    for quantity in quantities:
        exact = pair[0].results[quantity]
        values = {run: actual[run].pop(quantity, None) for run in pair}
        results = {run: a for run, a in values.items() if a is not None and a.shape == exact.shape}
        if not is_inexact(exact) or len(results) < 2:
            continue
        worst_elements = {
            run: strict_comparison(run.results[quantity], results[run], precision) for run in pair
        }
        excess = {
            run: worst.measurement(quantity.kind, "").excess
            for run, worst in worst_elements.items()
        }
        better, worse = sorted(excess, key=excess.__getitem__)
        if excess[worse] > max(_TOLERANCE_FACTOR, _OTHER_SIDE_FACTOR * excess[better]):
            is_lost = 2 * distance(results[better], exact) > np.abs(exact)
            suspects[quantity] = worse, results[worse], is_lost

    inaccuracies: Inaccuracies = {}
    of_run = {run: [q for q, (worse, *_) in suspects.items() if worse is run] for run in pair}
    sensitivities = {run: _sensitivity(run, precision, own) for run, own in of_run.items() if own}
    noise = functools.cache(lambda run: _sensitivity(run, FLOAT64, of_run[run]))
    negligible = gradient_noise(pair[0], FLOAT32) if suspects else 0.0
    for quantity, (run, result, is_lost) in suspects.items():
        exact, sensitivity = run.results[quantity], sensitivities[run][quantity]
        if quantity.kind == "gradient" and np.abs([exact, widened(result)]).max() < negligible:
            continue
        allowed = _TOLERANCE_FACTOR * Tolerance(exact, precision, [sensitivity]).array()
        allowed = allowed + relative_tolerance(exact, required.rtol)
        error = distance(result, exact)
        if (error > allowed).any():
            allowed = allowed + _noise_around_zero(
                pair, run, quantity, sensitivity, precision, noise
            )
            # Where the better side has no digit left either, as in a saturated tanh, both give noise.
            largest = max(map(max_abs, filter(is_inexact, run.outputs.values())), default=0)
            allowed = allowed + is_lost * _NOISE * epsilon(precision) * min(largest, 1)
        if (worst := worst_element(error, allowed)).exceeded:
            inaccuracies[quantity] = run, worst
    return inaccuracies


def _sensitivity(run: Run, precision: Precision, quantities: Collection[Quantity]) -> Results:
    *_, spread = run.sensitivities(precision, quantities)
    return spread


def _noise_around_zero(
    pair: tuple[Run, Run],
    run: Run,
    quantity: Quantity,
    sensitivity: Array,
    precision: Precision,
    noise: Callable[[Run], Results],
) -> Array:
    """The rounding noise to expect where the true value is 0, so that relative error is meaningless.

    The bias of an attention key has such a gradient. Its noise in float64 shows the size of the terms
    that cancel. If they cancel exactly there, they are assumed to be as large as the other results.
    """
    ours, theirs = (side.results[quantity] for side in pair)
    size = np.minimum(np.abs(ours), np.abs(theirs))
    is_zero = size <= _NOISE * np.maximum(distance(ours, theirs), sensitivity)
    if run.inputs.precision != FLOAT64 or not is_zero.any():
        return np.zeros(size.shape)
    float64_noise = max_abs(noise(run)[quantity][is_zero])
    same_kind = [array for other, array in run.results.items() if other.kind == quantity.kind]
    terms = max(float64_noise / epsilon(FLOAT64), *map(max_abs, filter(is_inexact, same_kind)))
    return np.asarray(is_zero * _NOISE * epsilon(precision) * terms)
