"""Compares two functions: their structure, their mathematics, then their accuracy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from parity._accuracy import find_inaccuracies, precision_finding
from parity._arrays import FLOAT64, epsilon, is_inexact, narrowest, widened
from parity._inputs import Inputs
from parity._mathematics import Judgement, judge
from parity._report import Finding, Measurement, Report
from parity._sides import Side, make_side
from parity._witness import Quantity, SideError, Witness, undisturbed

_KINK_HINT = (
    "The sides agree just beside these inputs, so this is likely a kink (abs or a norm at 0, tied "
    "maxima, a clip's edge), where each framework picks its own value. Spell the choice out with "
    "`where` on both sides, or ignore it if such inputs never occur."
)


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
    left, right = make_side(torch_fn, "torch"), make_side(jax_fn, "jax")
    return compare_sides(left, right, Inputs.of(args, torch_fn), seed=seed)


def compare_sides(
    left: Side, right: Side, inputs: Inputs, *, seed: int, accuracy: bool = True
) -> Report:
    report = Report(title=f"{left.name} against {right.name}")
    with undisturbed():
        try:
            if pair := summon(left, right, inputs, seed, report):
                examine(pair, inputs, report, accuracy=accuracy)
        except SideError as error:
            report.findings.append(error.finding)
    return report


def summon(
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


def examine(
    pair: tuple[Witness, Witness], inputs: Inputs, report: Report, *, accuracy: bool
) -> None:
    """Ask both questions of two sides whose results line up, and fill in the report."""
    judgement = judge(*pair)
    report.judged_at = judgement.precision.name
    if judgement.precision != FLOAT64:
        report.notes += [
            note for side in pair for note in side.precision_notes(judgement.precision)
        ]
    report.measurements += [
        Measurement(
            kind=quantity.kind, where=quantity.place.name, error=gap.error, tolerance=gap.tolerance
        )
        for quantity, gap in judgement.gaps.items()
    ]
    report.conclusive = any(np.isfinite(widened(array)).any() for array in pair[0].outputs.values())
    if not report.conclusive:
        report.notes.append("No output holds a finite number.")

    if judgement.failures:
        hint = _KINK_HINT if _agree_nearby(pair, judgement) else ""
        report.findings += [_mismatch(pair, q, judgement, hint) for q in judgement.failures]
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


def _structure_findings(left: Witness, right: Witness) -> list[Finding]:
    def describe(witness: Witness, place: Any) -> str:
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


def _mismatch(
    pair: tuple[Witness, Witness], quantity: Quantity, judgement: Judgement, hint: str
) -> Finding:
    gap = judgement.gaps[quantity]
    values = ", ".join(f"{w.name} gives {widened(w.results[quantity])[gap.at]:.12g}" for w in pair)
    index = quantity.element(gap.at)
    return Finding(
        kind=quantity.kind,
        where=quantity.place.name,
        message=f"at {list(index)}, {values}" if index else values,
        error=gap.error,
        tolerance=gap.tolerance,
        index=index,
        hint=hint,
    )


def _agree_nearby(pair: tuple[Witness, Witness], judgement: Judgement) -> bool:
    left, right = pair
    size = epsilon(judgement.precision) ** 0.4
    nearby = left.inputs.off_kinks(size, np.random.default_rng(left.seed))
    beside = summon(left.side, right.side, nearby, left.seed, Report(title=""))
    return beside is not None and not judge(*beside).failures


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
