"""Compares a pair of modules in stages, and puts the location and the cause into the report."""

from collections import Counter
from dataclasses import replace

from parity._checks.divergence import Divergence, LayerTrace
from parity._core.accept import Accept, is_ignored
from parity._core.comparison import Comparison, compare_sides
from parity._core.isolation import preserve_rng
from parity._core.mathematics import Judgement
from parity._core.runs import SideError
from parity._hints.functions import cause_of, from_rewrites, with_exception_hints, with_hint
from parity._hints.settings import from_settings
from parity._hints.shapes import from_shape
from parity._models.names import owner
from parity._models.pair import ModulePair
from parity._models.weights import model_names
from parity._report import Finding, Report


def compare_pair(pair: ModulePair, seed: int, accept: Accept) -> Report:
    sides = pair.sides()
    # Gradients of different outputs say nothing, and for a large model they are most of the work.
    comparison = compare_sides(*sides, pair.inputs, seed=seed, accept=accept, gradients=False)
    if comparison.report.verdict != "differ":
        comparison = compare_sides(
            *sides, pair.inputs, seed=seed, accept=accept, frozen=pair.frozen()
        )
    report = comparison.report
    if not any(finding.kind in ("exception", "nondeterministic") for finding in report.findings):
        with preserve_rng():
            try:
                _locate(pair, comparison, seed, accept)
            except SideError as error:
                report.notes.append(f"The layers could not be watched: {error}")
    report.findings += [f for f in _untied(pair) if not is_ignored(f.where, accept.ignore)]
    report.notes += pair.left.notes + pair.right.notes
    if overwritten := pair.overwritten_buffers():
        report.notes.append(
            f"The port's own {', '.join(overwritten[:5])} held other values, and got the original's "
            "as a checkpoint would give them. If the port works them out for itself, they are wrong."
        )
    _compare_dropout(pair, report)
    return with_exception_hints(report)


def _locate(pair: ModulePair, comparison: Comparison, seed: int, accept: Accept) -> None:
    report, judgement = comparison
    faults = [finding for finding in report.findings if finding.kind != "nan"]
    accuracy = report.verdict == "precision"
    in_gradients = bool(faults) and faults[0].kind == "gradient"
    if judgement is not None:
        judgement.release()
    trace, divergence = LayerTrace(pair, seed, accept), None
    if not in_gradients:  # else the outputs agree, and the forward pass has nothing to show
        divergence, report.layers = trace.forward(accuracy=accuracy)
    if not faults:
        return
    if in_gradients or (accuracy and divergence is None):
        divergence, report.layers = trace.backward(accuracy=accuracy)
    if divergence is None:  # no activation shows it: a parameter's gradient, or a running statistic
        weights = {link.left_name for link in pair.links}
        owners = [owner(finding.where) for finding in faults if finding.where in weights]
        divergence = Divergence(owners[-1 if in_gradients else 0] if owners else "")

    report.first_divergence = divergence.name
    if divergence.detail:
        report.notes.append(f"{divergence.name or 'The top module'} diverges {divergence.detail}.")
    if judgement is not None and judgement.failures:
        with_hint(report, _cause(pair, trace, judgement, divergence, faults[0].kind))


def _cause(
    pair: ModulePair, trace: LayerTrace, judgement: Judgement, divergence: Divergence, kind: str
) -> str:
    left, right = judgement.pair
    theirs = [
        pair.right.layers.get(r)
        for r, name in pair.layer_names().items()
        if name == divergence.name
    ]
    settings = from_settings(
        pair.left.layers.get(divergence.name),
        theirs[0] if theirs else None,
        kind,
        train=bool(pair.left.train),
    )
    hint = " ".join(one.worded(left.side, right.side) for one in settings)
    if divergence.point is None or divergence.values is None:
        general = cause_of(judgement)
        return general if hint in general else f"{hint} {general}".strip()
    shape = from_shape(*divergence.values, "gradient" if kind == "gradient" else "value")
    by_shape = shape.worded(left.side, right.side)
    if kind == "gradient":
        return hint or by_shape or cause_of(judgement)
    evaluate = trace.value_at(divergence.point, left)
    target = {divergence.point: divergence.values[1]}
    return hint or from_rewrites(left, right, evaluate, target) or by_shape


def _untied(pair: ModulePair) -> list[Finding]:
    """One parameter that the port holds twice gives equal results until the first update."""
    ours, theirs = model_names(pair.left, pair.right)
    whole = [link for link in pair.links if link.rows is ...]
    counts = Counter(link.left_name for link in whole if link.left_name in pair.left.parameters)
    return [
        Finding(
            kind="structure",
            where=name,
            message=f"{ours} ties this weight, but {theirs} holds it separately as "
            + " and ".join(link.right_name for link in whole if link.left_name == name),
            hint="Likely a tied output head: use the embedding's `attend`, or share one `nnx.Param`."
            if pair.right.framework == "jax"
            else "",
        )
        for name, count in counts.items()
        if count > 1
    ]


def _compare_dropout(pair: ModulePair, report: Report) -> None:
    """No run can compare random masks, so the rates are read from the layers."""
    names = model_names(pair.left, pair.right)
    ours, theirs = pair.left.dropout_rates(), pair.right.dropout_rates()
    unequal = [
        f"{name or 'the top module'} has a dropout rate of {ours[name]:g} in {names[0]} "
        f"and {theirs[other]:g} in {names[1]}"
        for other, name in pair.layer_names().items()
        if name in ours and other in theirs and ours[name] != theirs[other]
    ]
    rates = [sorted(set(side.values()) - {0}) for side in (ours, theirs)]
    if not unequal and rates[0] != rates[1]:
        first, second = (", ".join(f"{rate:g}" for rate in side) or "none" for side in rates)
        unequal = [
            f"the layers' dropout rates are {first} in {names[0]} and {second} in {names[1]}"
        ]
    if not pair.left.replaces_dropout:
        if unequal:
            report.notes.append(f"Training will differ: {'; '.join(unequal[:3])}.")
        return
    report.notes.append(
        "Each dropout layer was replaced by a fixed function of its rate, and dropout inside "
        "attention was switched off. The random masks were not compared."
    )
    if unequal:
        hint = "Likely the dropout rate. Give both the same."
        report.findings = [
            *(
                Finding(kind="structure", where="dropout", message=one, hint=hint)
                for one in unequal
            ),
            *(replace(finding, hint="") for finding in report.findings),
        ]
