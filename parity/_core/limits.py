"""Reports the precision at which a verdict holds, and makes it "inconclusive" if that is too low."""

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
from parity._core.mathematics import ValueComparison
from parity._core.rounding import RoundedConstant
from parity._core.runs import Run, coarsest
from parity._report import Finding, Report


def report_precision(compared: ValueComparison, report: Report, accept: Accept) -> None:
    """Report the rounded constants that a comparison allowed for, and the precision that is left."""
    for run, constant in dict(compared.constants).items():  # each side's coarsest
        name = _constant_name(constant, run.side.tables)
        report.notes.append(
            f"{run.name} uses a constant that was rounded to {constant.precision} beforehand "
            f"({name}). The results that depend on it were allowed that rounding error."
        )
        is_only_limit = not (compared.failures or any(one.limit for one in compared.pair))
        if is_only_limit and is_coarser(
            constant.precision, narrowest(FLOAT32, accepted_precision(accept))
        ):
            report.findings.append(
                Finding(
                    kind="precision",
                    where=name,
                    cause="rounded_constant",
                    message=f"{run.name} holds this constant rounded to {constant.precision}",
                    hint="Keep the constant in float32, so that smaller differences can be detected.",
                )
            )
    # If both sides round, the rounding can hide a bug at any tolerance. If only one does, it shows.
    is_clean = any(not (r.inspection.opaque or r.inspection.roundings) for r in compared.pair)
    finer = FLOAT64 if is_clean else min((run.precision for run in compared.pair), key=epsilon)
    rounded = (constant.precision for _, constant in compared.constants)
    report_limits(report, compared.pair, narrowest(compared.precision, finer, *rounded), accept)


def _constant_name(constant: RoundedConstant, tables: Mapping[str, Array]) -> str:
    same_shape = (
        name for name, table in tables.items() if tuple(table.shape) == constant.values.shape
    )
    return next(
        (n for n in same_shape if (to_numpy(tables[n]) == constant.values).all()), constant.name
    )


def report_limits(
    report: Report, runs: Sequence[Run], judged_at: Precision, accept: Accept
) -> None:
    """Set `judged_at`, add the notes on precision, and clear `conclusive` if that is too low."""
    report.judged_at = narrowest(judged_at, precision_named(report.judged_at)).name
    report.notes += [note for run in runs for note in _notes(run, judged_at)]
    # Without widening, an ordinary cast to float32 can hide a bug such as a wrong epsilon.
    unwidened = any(run.inspection.lacks_hook and run.limit for run in runs)
    required = narrowest(FLOAT64 if unwidened else FLOAT32, accepted_precision(accept))
    if is_coarser(judged_at, required):
        report.conclusive = False
        report.notes.append(
            f"A comparison at {judged_at} can miss a real bug. {how_to_accept(judged_at.name)}"
        )


def how_to_accept(precision: str) -> str:
    return f'To accept that precision, pass `accept=parity.Accept(precision="{precision}")`.'


def _notes(run: Run, judged_at: Precision) -> list[str]:
    notes = []
    precision = run.inputs.precision
    if run.float64_error and precision != FLOAT64:
        notes.append(
            f"{run.name} cannot run in float64 ({run.float64_error}), so it ran in {precision}, "
            "where smaller differences go undetected."
        )
    if cast := coarsest(run.casts, precision):
        notes.append(
            f"{run.name} narrows to {cast.precision} internally ({cast.operation}). "
            f"Its casts were widened to {precision} for the comparison."
        )
    if (judged_at != precision or run.inspection.widening_error) and (limit := run.limit):
        reason = run.inspection.widening_error or run.float64_error
        notes.append(
            f"{run.name} rounds to {limit.precision} in {limit.operation}, which could not be "
            f"widened{f' ({reason})' if reason else ''}."
        )
    return notes
