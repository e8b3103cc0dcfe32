"""Says at what precision a verdict holds, and withholds `agree` where that is too coarse."""

from collections.abc import Mapping, Sequence

from parity._core.accept import Accept, accepted_precision
from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    epsilon,
    is_coarser,
    narrowest,
    precision_named,
    to_numpy,
)
from parity._core.mathematics import Judgement
from parity._core.rounding import RoundedConstant
from parity._core.runs import Run, coarsest
from parity._report import Finding, Report


def report_precision(judgement: Judgement, report: Report, accept: Accept) -> None:
    for run, constant in dict(judgement.constants).items():  # each side's coarsest
        name = _name_of(constant, run.side.tables)
        report.notes.append(
            f"{run.name} uses a constant that was rounded to {constant.precision} beforehand "
            f"({name}). The results that depend on it were allowed that rounding error."
        )
        is_alone = not (judgement.failures or any(one.limit for one in judgement.pair))
        if is_alone and is_coarser(
            constant.precision, narrowest(FLOAT32, accepted_precision(accept))
        ):
            report.findings.append(
                Finding(
                    kind="precision",
                    where=name,
                    message=f"{run.name} holds this constant rounded to {constant.precision}",
                    hint="Keep the constant in float32, so that smaller faults can be seen too.",
                )
            )
    # Two sides that round alike can hide a fault from any tolerance; one alone would show a gap.
    is_clean = any(not (r.inspection.opaque or r.inspection.roundings) for r in judgement.pair)
    finer = FLOAT64 if is_clean else min((run.precision for run in judgement.pair), key=epsilon)
    rounded = (constant.precision for _, constant in judgement.constants)
    state_limits(report, judgement.pair, narrowest(judgement.precision, finer, *rounded), accept)


def _name_of(constant: RoundedConstant, tables: Mapping[str, Array]) -> str:
    alike = (name for name, table in tables.items() if tuple(table.shape) == constant.values.shape)
    return next((n for n in alike if (to_numpy(tables[n]) == constant.values).all()), constant.name)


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
