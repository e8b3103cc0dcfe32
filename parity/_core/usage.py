"""Checks what a caller relies on besides the values of one call.

That is: what the function writes to, its outputs' dtypes, its gradients when some inputs are frozen,
and any other path that it takes for float64.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from parity._core.accept import Accept, accepted_precision, for_outputs, is_ignored
from parity._core.arrays import FLOAT32, is_coarser, narrowest, precision_named
from parity._core.comparison import compare_sides
from parity._core.errors import SideError
from parity._core.pytrees import KeyPath, leaves
from parity._core.runs import Run
from parity._core.side import Side
from parity._core.tolerance import strict_comparison
from parity._report import Finding, Report

_STAND_IN = "float16"  # a GPU multiplies float32 matrices in TF32, which has as many digits


def check_usage(runs: Sequence[Run], report: Report, accept: Accept) -> None:
    """Add to a report that has found no difference in the runs' values."""
    for run in runs:
        report.findings += _frozen_input_findings(run, accept)
        _check_other_paths(run, report, accept)
    if not runs[0].inputs.has_weights:
        _check_writes(runs, report, accept)
        report.findings += _dtype_findings([run.side for run in runs], accept)


def _frozen_input_findings(run: Run, accept: Accept) -> list[Finding]:
    """A hand-written backward pass may skip a gradient that is needed, along with one that is not."""
    variables = run.inputs.variables
    if not (run.inspection.has_own_backward and len(variables) > 1):
        return []
    # By each bit of its index: for any two inputs, some run has the first alone of them.
    for bit in range((len(variables) - 1).bit_length()):
        for value in (0, 1):
            kept = [path for at, path in enumerate(variables) if at >> bit & 1 == value]
            frozen = [path.name for path in variables if path not in kept]
            setting = f"with {', '.join(frozen[:3])}{' and more' * (len(frozen) > 3)} frozen"
            hint = "Likely a wrong use of `ctx.needs_input_grad`, or of `requires_grad`."
            try:
                found = list(_changed_gradients(run, kept, setting, accept))
            except SideError as error:
                found = [replace(error.finding, message=f"{setting}, {error.finding.message}")]
            if found:
                return [replace(one, hint=hint, cause="frozen_input") for one in found]
    return []


def _changed_gradients(
    run: Run, kept: list[KeyPath], setting: str, accept: Accept
) -> Iterator[Finding]:
    results = run.evaluate(run.inputs.varying(kept), cotangents=lambda y: run.cotangents(y)[:1])
    changed = [
        quantity
        for quantity, array in results.items()
        if quantity.kind == "gradient"
        and strict_comparison(run.results[quantity][:1], array, run.inputs.precision).exceeded
        and strict_comparison(run.results[quantity][:1], array, run.precision).exceeded
    ]
    *_, spread = run.sensitivities(run.precision, changed) if changed else [{}]
    for quantity in changed:
        whole, part = run.results[quantity][:1], results[quantity]
        worst = strict_comparison(whole, part, run.precision, [spread[quantity][:1]])
        if worst.error > worst.tolerance + (accept.rtol or 0) * abs(whole).max():
            yield Finding(
                kind="gradient",
                where=quantity.path.name,
                message=f"{setting}, {run.name} gives {part[worst.at]:.12g} where it otherwise "
                f"gives {whole[worst.at]:.12g}",
                error=worst.error,
                tolerance=worst.tolerance,
                index=quantity.element(worst.at),
            )


def _check_other_paths(run: Run, report: Report, accept: Accept) -> None:
    """Compare the path that was judged with the one for float64, and with the compiled kernels."""
    side = run.side
    allowed = for_outputs(accept, side.output_names)
    if run.inspection.kernels:
        report.notes.append(
            f"{run.name}'s kernels were run in an interpreter, one program at a time: "
            f"{', '.join(run.inspection.kernels)}."
        )
    report.untested += [
        f"The loop{place} never repeats on the example, so what it carries from block to block is "
        "untested. Pass an axis that is longer than its block."
        for place, count in run.inspection.loops.items()
        if count == 1
    ]
    if other := side.for_float64():
        found = compare_sides(
            side, other, run.inputs, seed=run.seed, accept=allowed, accuracy=False
        )
        report.findings += [f for f in found.report.findings if f.kind in ("output", "gradient")]
        report.notes.append(f"{run.name} takes another path for float64. Both were checked.")
    if run.inspection.kernels and (compiled := side.with_compiled_kernels()):
        own = narrowest(run.given.precision, accepted_precision(accept), precision_named(_STAND_IN))
        sides = replace(side, may_widen=False), compiled
        allowed = replace(allowed, precision=own.name)
        found = compare_sides(*sides, run.given, seed=run.seed, accept=allowed, accuracy=False)
        report.findings += [f for f in found.report.findings if f.kind != "nan"]
        report.notes.append(f"The compiled kernels were checked against the interpreter at {own}.")


def _check_writes(runs: Sequence[Run], report: Report, accept: Accept) -> None:
    written = [
        [path for path in run.inspection.written if not is_ignored(path.name, accept.ignore)]
        for run in runs
    ]
    shared = [path for path in written[0] if len(runs) == 2 and path in written[1]]
    for run, paths in zip(runs, written, strict=True):
        names = [path.name for path in paths if path not in shared]
        report.notes += [f"{run.name} writes to its input {name}." for name in names]
        report.notes += [
            f"{run.name}'s backward pass writes to {name}." for name in run.inspection.overwritten
        ]
    for path in shared:
        left, right = (_returning(run, path) for run in runs)
        allowed = replace(accept, ignore=(), only_at=None)
        found = compare_sides(
            left, right, runs[0].inputs, seed=runs[0].seed, accept=allowed, gradients=False
        )
        report.findings += [
            replace(one, where=path.name, message=f"both sides write to this input; {one.message}")
            for one in found.report.findings
            if one.kind == "output"
        ]


def _returning(run: Run, path: KeyPath) -> Side:
    """The side, with what it leaves in an input as its output."""

    def fn(*args: Any) -> Any:
        run.side.fn(*args)
        rooted = zip(args, run.inputs.arguments_by_path, strict=True)
        return {p: x for arg, root in rooted for p, x in leaves(arg, root).items()}[path]

    return replace(run.side, fn=fn, output_names={})


def _dtype_findings(sides: Sequence[Side], accept: Accept) -> Iterator[Finding]:
    """Between frameworks, float32 against float64 only reflects their defaults."""
    left, right = sides[0], sides[-1]
    for path, ours in left.output_dtypes.items():
        theirs = right.output_dtypes.get(path, ours)
        if ours == theirs or not all("float" in name for name in (ours, theirs)):
            continue
        coarser = narrowest(precision_named(ours), precision_named(theirs))
        matters = left.framework == right.framework or is_coarser(coarser, FLOAT32)
        if matters and is_coarser(coarser, accepted_precision(accept)):
            yield Finding(
                kind="precision",
                where=path.name,
                message=f"{left.name} returns {ours}, {right.name} returns {theirs}",
                cause="output_dtype",
                hint="Cast the result to the other side's dtype or, if this is intended, pass "
                f'`accept=parity.Accept(precision="{coarser}")`.',
            )
