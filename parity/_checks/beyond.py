"""Takes a judgement on the example further: to a variation that differs, or to what is left untested."""

from collections.abc import Sequence

from parity._checks.generic import HIDDEN
from parity._checks.judging import Judgement
from parity._exploring import Failure, explore
from parity._exploring.limits import Limit
from parity._exploring.unused import unused_parts
from parity._report import Origin, Report, Site

_MAX_LINES = 4
_NOT_EXPLORED = "Only the example was tried, since `explore` is off."


def judge_beyond(judgement: Judgement, *, explores: bool) -> tuple[Judgement, Failure | None]:
    own, comparison, generic = judgement
    report, pair = comparison.report, generic or own
    if report.verdict == "differ" or own.outputs.runs is None:
        return judgement, None
    failure, untested, largest = (
        explore(pair, own.outputs.runs) if explores else (None, [_NOT_EXPLORED], pair)
    )
    if failure:
        # A report on the model's own weights is easier to reproduce.
        is_generic = pair is not own and bool(failure.pair.variation)
        plain = [own.with_inputs(failure.pair.variation, failure.pair.accept)] * is_generic
        for varied in *plain, failure.pair:
            found = varied.outputs
            if found.report.verdict == "differ":
                is_hidden = varied is failure.pair and pair is not own
                hidden = [HIDDEN.format("random values in its weights")] * is_hidden
                ours = set(varied.accept.notes()) - set(own.accept.notes())
                found.report.notes = hidden + [x for x in found.report.notes if x not in ours]
                found.report.counterexample = varied.arguments() if varied.variation else None
                return Judgement(varied, found), failure
        untested.append("A variation differed only once, and no further one was tried.")
    report.untested = untested + unused_parts(largest, comparison.zeros)
    return judgement, None


def report_on_failure(failure: Failure, report: Report) -> None:
    """A length or a bound that is passed only now explains more than the first value that differs."""
    report.notes.insert(0, f"The example agrees. {failure.note}")
    if not any(failure.suspects):
        return
    before = [report.origin.left, report.origin.right] if report.origin else [None, None]
    left, right = (
        _site(side.name, limits, found)
        for side, limits, found in zip(failure.pair.sides, failure.suspects, before, strict=True)
    )
    if left.lines or right.lines:
        report.origin = Origin(direction="forward", left=left, right=right)
        report.notes = [note for note in report.notes if not note.startswith("No line of source")]


def _site(side: str, limits: Sequence[Limit], found: Site | None) -> Site:
    steps = [limit.step for limit in limits if limit.step and limit.step.source.line]
    if not steps:
        return found or Site(side=side)
    lines = [step.source.line[:2] for step in steps if step.source.line]
    shown = list(dict.fromkeys([*lines, *(found.lines if found else ())]))[:_MAX_LINES]
    stack = [f"{x.file}:{x.line} in {x.function}" for x in steps[0].source.stack if x.file]
    return Site.at(side, shown, lines[0], steps[0].name, stack)
