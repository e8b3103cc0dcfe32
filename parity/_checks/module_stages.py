"""Compares a pair of models in stages: outputs, gradients, location, weights and dropout."""

from collections import Counter
from dataclasses import replace

from parity._checks.location import locate
from parity._core.accept import Accept, is_ignored
from parity._core.comparison import compare_sides
from parity._core.isolation import preserve_rng
from parity._core.runs import SideError
from parity._hints.functions import with_exception_hints
from parity._pairing.by_name import model_names
from parity._pairing.pair import ModulePair
from parity._pairing.pairing import transpose_notes
from parity._report import Finding, Report

_WRONG_CALL = (
    "If the model takes other arguments than the inputs, pass a function `(module, *args)` that calls "
    "it as `torch_call` or `jax_call` (`--torch-call` or `--jax-call` on the command line)."
)


def compare_pair(pair: ModulePair, seed: int, accept: Accept) -> Report:
    sides = pair.sides()
    # Gradients are meaningless if the outputs differ, and for a large model they are most of the work.
    comparison = compare_sides(*sides, pair.inputs, seed=seed, accept=accept, gradients=False)
    if comparison.report.verdict != "differ":
        comparison = compare_sides(
            *sides, pair.inputs, seed=seed, accept=accept, frozen=pair.frozen()
        )
    report = comparison.report
    if not any(finding.kind in ("exception", "nondeterministic") for finding in report.findings):
        with preserve_rng():
            try:
                locate(pair, comparison, seed, accept)
            except SideError as error:
                report.notes.append(f"The layers' activations could not be recorded: {error}")
    _report_on_weights(pair, report, accept)
    report.notes += pair.left.notes + pair.right.notes
    if overwritten := pair.overwritten_buffers():
        report.notes.append(
            f"The port's own {', '.join(overwritten[:5])} held other values. They were "
            "overwritten with the original's, as loading a checkpoint would do. If the port is meant to "
            "compute them itself, it computes them wrongly."
        )
    _compare_dropout(pair, report)
    return with_exception_hints(report, _WRONG_CALL)


def _report_on_weights(pair: ModulePair, report: Report, accept: Accept) -> None:
    """Add the findings about weights. Wrong weights explain any other failure, so they come first."""
    pairing, audit = pair.pairing, pair.audit
    differs = any(finding.kind in ("output", "structure") for finding in report.findings)
    causes = [*pairing.findings, *(audit.faults if differs else ())]
    causes, others = (
        [finding for finding in findings if not is_ignored(finding.where, accept.ignore)]
        for findings in (causes, [*audit.findings, *_untied(pair)])
    )
    report.findings = [*causes, *report.findings, *others]
    report.notes += (transpose_notes(pairing.links) if pair.copies else []) + pairing.notes
    if differs and pairing.caveat and pair.copies:
        report.notes.append(f"{pairing.caveat} {pairing.advice}".strip())
    if audit.faults and not differs:
        listed = "; ".join(f"{finding.where}: {finding.message}" for finding in audit.faults[:4])
        report.notes.append(
            f"The outputs are not affected, but {len(audit.faults)} of the port's arrays may be "
            f"wrong. {listed}."
        )


def _untied(pair: ModulePair) -> list[Finding]:
    """Find tied weights that the port stores twice. Its results agree only until the first update."""
    ours, theirs = model_names(pair.left, pair.right)
    whole = [link for link in pair.pairing.links if link.part is None]
    counts = Counter(link.left_name for link in whole if link.left_name in pair.left.parameters)
    return [
        Finding(
            kind="structure",
            where=name,
            message=f"{ours} ties this weight, but {theirs} stores it separately as "
            + " and ".join(link.right_name for link in whole if link.left_name == name),
            hint="Likely a tied output head: use the embedding's `attend`, or share one `nnx.Param`."
            if pair.right.framework == "jax"
            else "",
        )
        for name, count in counts.items()
        if count > 1
    ]


def _compare_dropout(pair: ModulePair, report: Report) -> None:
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
                Finding(kind="structure", where="dropout", message=one, hint=hint)
                for one in unequal
            ),
            *(replace(finding, hint="") for finding in report.findings),
        ]
