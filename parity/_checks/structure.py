"""Adds what the weights, buffers and settings of two models show, apart from any run, to a report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity._core.accept import is_ignored
from parity._core.arrays import is_constant, is_inexact, max_abs, widened
from parity._core.tolerance import distance
from parity._pairing.by_name import join_names, model_names
from parity._pairing.links import Link
from parity._pairing.pair import Pair
from parity._pairing.pairing import transpose_notes
from parity._pairing.wiring import is_weight
from parity._report import Finding, Report


def report_on_weights(pair: Pair, report: Report, faults: list[Finding]) -> None:
    """Add the findings about weights. Wrong weights explain any other failure, so they come first."""
    pairing, audit, differs = pair.pairing, pair.audit, outputs_differ(report)
    causes = [*pairing.findings, *faults]
    causes, others = (
        [finding for finding in findings if not is_ignored(finding.where, pair.accept.ignore)]
        for findings in (causes, [*audit.findings, *_untied(pair), *_untrained(pair)])
    )
    report.findings = [*causes, *report.findings, *others]
    is_ours = pair.copies or pair.given
    report.notes += (transpose_notes(pairing.links) if is_ours else []) + pairing.notes
    report.conclusive &= not pairing.is_partial
    guessed = {link.right_name: None for link in pairing.links if link.paired_by == "order"}
    if differs and is_ours and (names := [n for n in guessed if n not in pairing.unreached]):
        report.notes.append(f"Behind a fault, order and shape alone paired {join_names(names, 4)}.")
    if audit.faults and not differs:
        listed = "; ".join(f"{finding.where}: {finding.message}" for finding in audit.faults[:4])
        report.notes.append(
            f"The outputs are not affected, but {len(audit.faults)} of the port's arrays may be "
            f"wrong. {listed}."
        )


def outputs_differ(report: Report) -> bool:
    return any(finding.kind in ("output", "structure") for finding in report.findings)


def withhold_verdict(report: Report, doubt: str) -> None:
    """The port is never blamed for a difference that a guess of the harness may have made."""
    mismatches = [finding for finding in report.findings if finding.kind in ("output", "gradient")]
    report.findings = [finding for finding in report.findings if finding not in mismatches]
    report.notes[:0] = [doubt, *(f"With the guessed pairing, {x}" for x in mismatches[:1])]
    report.conclusive = False


def report_on_buffers(pair: Pair, report: Report) -> None:
    """Name the buffers that only one model has, and those of the port that were overwritten."""
    left, right = pair.own_left, pair.right
    accounted = {k.left_name for k in (*pair.pairing.links, *pair.wiring.updates)}
    accounted |= left.non_persistent | set(left.statistics)
    lone = [name for name in left.buffers if name not in accounted]
    if lone := [n for n in lone if is_inexact(left.values(n)) and is_constant(left.values(n))]:
        report.notes.append(
            f"Only {model_names(left, right)[0]} has {join_names(lone, 4)}, so no other value was tried "
            "there than the one that fills it."
        )
    held = {name for link in pair.links for name in link.sources}
    untried = [
        n for n in (*left.frozen, *left.statistics) if n not in held and is_constant(left.values(n))
    ]
    untried = [name for name in untried if not is_ignored(name, pair.accept.ignore)]
    if untried and not (pair.copies or pair.converter):
        report.conclusive = False
        report.notes.append(
            f"One value fills {join_names(untried, 4)}, and the other model has no such array, so it may "
            "ignore it. Pass your converter as `weights`, or list it in `Accept(ignore=...)`."
        )
    overwritten, masks = [], {}
    for link in _copied_buffers(pair):
        ours = left.values(link.left_name)
        theirs = link.arrangement.to_left(link.extract(right.values(link.right_name)))
        if (distance(ours, theirs) > 1e-5 * max_abs(widened(ours) * 1.0)).any():
            name, own = (link.left_name, ours) if pair.is_reversed else (link.right_name, theirs)
            if len(np.unique(own)) == 2 and not is_ignored(link.left_name, pair.accept.ignore):
                masks[link.left_name] = own.astype(ours.dtype)
            elif link.right_name not in right.parameters:
                overwritten.append(name)
    if masks and report.verdict != "differ" and _changes_the_port(pair, masks):
        report.conclusive = False
        report.notes.append(
            f"The port builds the mask {join_names(list(masks), 4)} differently, which changes its "
            "outputs. The original's was copied over it. If the port is meant to load it, load it first, "
            "or list it in `Accept(ignore=...)`."
        )
    elif overwritten := overwritten + list(masks):
        report.notes.append(
            f"The port's own {', '.join(overwritten[:5])} held other values. They were "
            "overwritten with the original's, as loading a checkpoint would do. If the port is meant to "
            "compute them itself, it computes them wrongly."
        )


def report_on_dropout(pair: Pair, report: Report) -> None:
    """Random masks cannot be compared, so compare the dropout rates in the layers' settings."""
    names = model_names(pair.left, pair.right)
    ours, theirs = pair.left.dropout_rates(), pair.right.dropout_rates()
    unequal = [
        f"{name or 'the top module'} has a dropout rate of {ours[name]:g} in {names[0]} "
        f"and {theirs[other]:g} in {names[1]}"
        for other, name in pair.layer_names().items()
        if name in ours and other in theirs and ours[name] != theirs[other]
    ]
    rates = [sorted(set(side.values()) - {0}) for side in (ours, theirs)]
    if not unequal and rates[0] != rates[1] and pair.left.layers and pair.right.layers:
        first, second = (", ".join(f"{rate:g}" for rate in side) or "none" for side in rates)
        unequal = [
            f"the layers' dropout rates are {first} in {names[0]} and {second} in {names[1]}"
        ]
    if not pair.left.replaces_dropout:
        if unequal:
            report.notes.append(f"Training will differ: {'; '.join(unequal[:3])}.")
        return
    report.notes.append(
        "Each dropout layer was replaced by a deterministic function of its rate, and dropout inside "
        "attention was disabled. The random masks were not compared."
    )
    if unequal:
        hint = "Likely the dropout rate. Use the same rate in both models."
        report.findings = [
            *(
                Finding(kind="structure", where="dropout", message=one, hint=hint, cause="dropout")
                for one in unequal
            ),
            *(replace(finding, hint="", cause="") for finding in report.findings),
        ]


def _copied_buffers(pair: Pair) -> list[Link]:
    learned = {*pair.left.parameters, *pair.left.statistics}
    links = pair.links if pair.copies else []
    return [
        link
        for link in links
        if not (link.left_name in learned or link.right_name in pair.right.statistics or link.part)
    ]


def _changes_the_port(pair: Pair, arrays: dict[str, np.ndarray]) -> bool:
    """Whether the port's outputs are others with these values in its buffers."""
    assert pair.outputs.runs is not None
    run = pair.outputs.runs[not pair.is_reversed]
    paths = (path for path in pair.inputs.stored if is_weight(path) and path.name in arrays)
    changed = pair.inputs.updated({path: arrays[path.name] for path in paths}).varying(())
    outputs = run.at(changed).outputs
    return any(distance(outputs[path], array).any() for path, array in run.outputs.items())


def _untied(pair: Pair) -> Iterator[Finding]:
    """Find tied weights that the port stores twice. Its results agree only until the first update."""
    ours, theirs = model_names(pair.left, pair.right)
    whole = [link for link in pair.pairing.links if link.part is None]
    counts = Counter(link.left_name for link in whole if link.left_name in pair.left.parameters)
    hint = "Likely a tied output head: use the embedding's `attend`, or share one `nnx.Param`."
    for name in (name for name, count in counts.items() if count > 1):
        copies = " and ".join(link.right_name for link in whole if link.left_name == name)
        yield Finding(
            kind="structure",
            where=name,
            message=f"{ours} ties this weight, but {theirs} stores it separately as {copies}",
            hint=hint if pair.right.framework == "jax" else "",
            cause="untied_weight",
        )


def _untrained(pair: Pair) -> Iterator[Finding]:
    """Find arrays that one model trains and the other holds as a buffer, which no optimizer sees."""
    models, names = (pair.left, pair.right), model_names(pair.left, pair.right)
    trained = [{*model.parameters} - {*model.frozen} for model in models]
    buffers = [set(model.buffers) for model in models]
    for link in pair.pairing.links if pair.left.marks_buffers and pair.right.marks_buffers else ():
        ends = link.left_name, link.right_name
        for side in (0, 1):
            if ends[side] in trained[side] and ends[1 - side] in buffers[1 - side]:
                message = (
                    f"{names[side]} trains this array, but {names[1 - side]} holds it as a buffer"
                )
                yield Finding(
                    kind="structure", where=link.left_name, message=message, cause="trainability"
                )
