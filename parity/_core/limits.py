"""Says at what precision a verdict holds, and withholds `agree` where that is too coarse."""

from collections.abc import Sequence

from parity._core.accept import Accept, accepted_precision
from parity._core.arrays import FLOAT32, FLOAT64, Precision, is_coarser, narrowest, precision_named
from parity._core.runs import Run, coarsest
from parity._report import Report


def state_limits(report: Report, runs: Sequence[Run], judged_at: Precision, accept: Accept) -> None:
    """Fill in `judged_at`, the notes on precision, and whether `agree` could be believed."""
    report.judged_at = narrowest(judged_at, precision_named(report.judged_at)).name
    report.notes += [note for run in runs for note in _notes(run, judged_at)]
    # Without widening, the everyday casts to float32 would each hide a fault such as an epsilon.
    unwidened = any(run.inspection.lacks_hook and run.limit for run in runs)
    enough = narrowest(FLOAT64 if unwidened else FLOAT32, accepted_precision(accept))
    if is_coarser(judged_at, enough):
        report.conclusive = False
        report.notes.append(
            f"At {judged_at} a wrong port can look right. To allow that, pass "
            f'`accept=parity.Accept(precision="{judged_at}")`.'
        )


def _notes(run: Run, judged_at: Precision) -> list[str]:
    notes = []
    precision = run.inputs.precision
    if run.refusal and precision != FLOAT64:
        notes.append(
            f"{run.name} cannot run in float64 ({run.refusal}), so it ran in {precision}, "
            "where smaller faults pass."
        )
    if cast := coarsest(run.casts, precision):
        notes.append(
            f"{run.name} narrows to {cast.precision} inside ({cast.operation}). "
            f"Its casts were widened to {precision} to judge the mathematics."
        )
    if (judged_at != precision or run.inspection.obstacle) and (limit := run.limit):
        reason = run.inspection.obstacle or run.refusal
        notes.append(
            f"{run.name} rounds to {limit.precision} in {limit.operation}, which could not be "
            f"widened{f' ({reason})' if reason else ''}."
        )
    return notes
