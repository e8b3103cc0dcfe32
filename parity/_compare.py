"""Compares two functions: their structure, their mathematics, then their accuracy."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parity import _hints
from parity._accuracy import find_inaccuracies, precision_finding
from parity._arrays import FLOAT64, epsilon, is_inexact, narrowest, widened
from parity._inputs import Inputs
from parity._isolation import undisturbed
from parity._mathematics import Judgement, judge
from parity._nests import Place
from parity._report import Finding, Report, at_element
from parity._sides import Side, make_side
from parity._witness import Quantity, SideError, Witness, inputs_for
from twinspec.checks import check_integer


def compare(
    torch_fn: Callable[..., Any], jax_fn: Callable[..., Any], *args: Any, seed: int = 0
) -> Report:
    """Check that a torch function and a JAX function give the same outputs and gradients.

    Both run in float64, and may differ by what rounding errors in the inputs explain. If the inputs
    are narrower, each side is also run at that dtype and measured against its own float64 run.

    Example:
        >>> import jax, torch
        >>> x = np.linspace(-3, 3, 7, dtype=np.float32)
        >>> compare(torch.nn.functional.gelu, jax.nn.gelu, x).verdict
        'differ'
        >>> exact = lambda x: jax.nn.gelu(x, approximate=False)
        >>> compare(torch.nn.functional.gelu, exact, x).verdict
        'agree'

    Args:
        torch_fn: Takes `args` as tensors; returns arrays or numbers, nested in any way.
        jax_fn: The same in JAX.
        args: NumPy, torch or JAX arrays, or nests of them. Every floating array's gradient is
            checked unless it is wrapped in `Constant`. Anything else is passed on as it is.
        seed: Chooses the random cotangents and probes.
    """
    check_integer("seed", seed)
    left = make_side(torch_fn, "torch")
    right = make_side(jax_fn, "jax")
    return explained(compare_sides(left, right, Inputs.of(args, torch_fn), seed=seed))


class Comparison(NamedTuple):
    """A report with the runs behind it. These are None if the results could not be lined up."""

    report: Report
    pair: tuple[Witness, Witness] | None = None
    judgement: Judgement | None = None


def compare_sides(
    left: Side, right: Side, inputs: Inputs, *, seed: int, accuracy: bool = True
) -> Comparison:
    """Run both sides and ask both questions. The mismatches come without hints."""
    report = Report(title=f"{left.name} against {right.name}")
    with undisturbed():
        try:
            if pair := _run_both(left, right, inputs, seed, report):
                return Comparison(report, pair, _examine(pair, inputs, report, accuracy=accuracy))
        except SideError as error:
            report.findings.append(error.finding)
    return Comparison(report)


def explained(comparison: Comparison) -> Report:
    """The report, with the likely cause beside its mismatches where there is evidence for one."""
    report, pair, judgement = comparison
    if pair is None or judgement is None or not judgement.failures:
        return report
    left, right = pair
    failures = judgement.failures
    outputs = {q: right.results[q] for q in failures if q.kind == "output"}
    with undisturbed():
        hint = _hints.KINK if _agree_nearby(pair, judgement) else ""
        if outputs and not hint:
            hint = _hints.from_rewrites(lambda: left.run(left.inputs, gradients=False), outputs)
        first = failures[0]
        hint = hint or _hints.from_shape(left.results[first], right.results[first], first.kind)
    return with_hint(report, hint)


def with_hint(report: Report, hint: str) -> Report:
    report.findings = [
        replace(finding, hint=hint)
        if finding.kind in ("output", "gradient", "structure")
        else finding
        for finding in report.findings
    ]
    return report


def _run_both(
    left: Side, right: Side, inputs: Inputs, seed: int, report: Report
) -> tuple[Witness, Witness] | None:
    """Run both sides, or report why their results cannot be compared."""
    witnesses = []
    for side in (left, right):
        try:
            witnesses.append(Witness(side, inputs, seed))
        except SideError as error:
            report.findings.append(error.finding)
    if report.findings:
        return None
    common = narrowest(*(witness.inputs.precision for witness in witnesses))
    if common != FLOAT64:  # the wider side must see the same rounded numbers
        witnesses = [
            w if w.inputs.precision == common else Witness(w.side, inputs.at(common), seed)
            for w in witnesses
        ]
    first, second = witnesses
    report.findings += filter(None, (witness.self_disagreement() for witness in witnesses))
    report.findings = report.findings or _structure_findings(first, second)
    return None if report.findings else (first, second)


def _examine(
    pair: tuple[Witness, Witness], inputs: Inputs, report: Report, *, accuracy: bool
) -> Judgement:
    """Ask both questions of two sides whose results line up, and fill in the report."""
    judgement = judge(*pair)
    report.judged_at = judgement.precision.name
    if judgement.precision != FLOAT64:
        report.notes += [
            note for side in pair for note in side.precision_notes(judgement.precision)
        ]
    report.measurements += [
        gap.measurement(quantity.kind, quantity.place.name)
        for quantity, gap in judgement.gaps.items()
    ]
    report.conclusive = any(np.isfinite(widened(array)).any() for array in pair[0].outputs.values())
    if not report.conclusive:
        report.notes.append("No output holds a finite number.")

    if judgement.failures:
        report.findings += [_mismatch(pair, q, judgement) for q in judgement.failures]
    elif accuracy:
        try:
            narrow = inputs.precision != FLOAT64
            culprits = find_inaccuracies(*pair, inputs) if narrow else judgement.unstable
            report.findings += [
                precision_finding(quantity, witness, gap, inputs.precision)
                for quantity, (witness, gap) in culprits.items()
            ]
        except SideError as error:
            side = error.finding.where
            report.notes.append(f"Accuracy at {inputs.precision} is unknown: {side} raised {error}")
    report.findings += _shared_nans(*pair)
    return judgement


def _structure_findings(left: Witness, right: Witness) -> list[Finding]:
    def describe(witness: Witness, place: Place) -> str:
        array = witness.outputs.get(place)
        if array is None:
            return "no array here"
        return f"{'complex, ' if array.dtype.kind == 'c' else ''}shape {list(array.shape)}"

    findings = []
    for place in left.outputs | right.outputs:
        ours, theirs = describe(left, place), describe(right, place)
        if ours != theirs:
            message = f"{left.name} has {ours}, {right.name} has {theirs}"
            findings.append(Finding(kind="structure", where=place.name, message=message))
    return findings


def _mismatch(pair: tuple[Witness, Witness], quantity: Quantity, judgement: Judgement) -> Finding:
    gap = judgement.gaps[quantity]
    values = ", ".join(f"{w.name} gives {widened(w.results[quantity])[gap.at]:.12g}" for w in pair)
    index = quantity.element(gap.at)
    return Finding(
        kind=quantity.kind,
        where=quantity.place.name,
        message=at_element(index) + values,
        error=gap.error,
        tolerance=gap.tolerance,
        index=index,
    )


def _agree_nearby(pair: tuple[Witness, Witness], judgement: Judgement) -> bool:
    left, right = pair
    size = epsilon(judgement.precision) ** 0.4
    nearby = left.inputs.off_kinks(size, np.random.default_rng(left.seed))
    nearby = inputs_for(nearby, judgement.failures[-1:])  # one gradient stands for all
    beside = compare_sides(left.side, right.side, nearby, seed=left.seed, accuracy=False)
    return beside.report.ok


def _shared_nans(left: Witness, right: Witness) -> list[Finding]:
    findings = []
    for quantity, values in left.results.items():
        if (
            is_inexact(values)
            and (shared := np.isnan(values) & np.isnan(right.results[quantity])).any()
        ):
            index = quantity.element(tuple(np.argwhere(shared)[0].tolist()))
            message = f"both sides have NaN in {shared.mean():.1%} of this {quantity.kind}"
            findings.append(
                Finding(
                    kind="nan", where=quantity.place.name, message=message, error=0.0, index=index
                )
            )
    return findings
