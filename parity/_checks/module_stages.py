"""Compares a pair of modules in stages, and puts the place and the cause into the report."""

from collections import Counter

from parity._core.comparison import Comparison, compare_sides
from parity._core.isolation import preserve_rng
from parity._core.runs import SideError
from parity._hints.functions import explained, from_rewrites, with_exception_hints, with_hint
from parity._hints.settings import from_settings
from parity._hints.shapes import from_shape
from parity._models.divergence import Divergence, LayerTrace
from parity._models.names import owner
from parity._models.pair import ModulePair
from parity._report import Finding, Report


def compare_pair(pair: ModulePair, seed: int) -> Report:
    # Gradients of different outputs say nothing, and for a large model they are most of the work.
    comparison = compare_sides(*pair.sides(), pair.inputs.varying(()), seed=seed, accuracy=False)
    if comparison.report.ok:
        del comparison  # its runs hold copies of the weights
        comparison = compare_sides(*pair.sides(), pair.inputs, seed=seed)
    report = comparison.report
    if not any(finding.kind in ("exception", "nondeterministic") for finding in report.findings):
        with preserve_rng():
            try:
                _locate(pair, comparison, seed)
            except SideError as error:
                report.notes.append(f"The layers could not be watched: {error}")
    report.findings += _untied(pair)
    return with_exception_hints(report)


def _locate(pair: ModulePair, comparison: Comparison, seed: int) -> None:
    report, trace = comparison.report, LayerTrace(pair, seed)
    faults = [finding for finding in report.findings if finding.kind != "nan"]
    accuracy = report.verdict == "precision"
    in_gradients = bool(faults) and faults[0].kind == "gradient"
    divergence = None
    if not in_gradients:  # else the outputs agree, and the forward pass has nothing to show
        divergence, report.layers = trace.forward(accuracy=accuracy)
    if not faults:
        return
    if in_gradients or (accuracy and divergence is None):
        divergence, report.layers = trace.backward(accuracy=accuracy)
    if divergence is None:  # no activation shows it: a parameter's gradient, or a running statistic
        weights = {link.torch_name for link in pair.links}
        owners = [owner(finding.where) for finding in faults if finding.where in weights]
        divergence = Divergence(owners[-1 if in_gradients else 0] if owners else "")

    report.first_divergence = divergence.name
    if divergence.detail:
        report.notes.append(f"{divergence.name or 'The top module'} diverges {divergence.detail}.")
    if not accuracy:
        with_hint(report, _cause(pair, trace, comparison, divergence, faults[0].kind))


def _cause(
    pair: ModulePair, trace: LayerTrace, comparison: Comparison, divergence: Divergence, kind: str
) -> str:
    flax_layers = [
        pair.flax.layers.get(f) for f, t in pair.layer_names().items() if t == divergence.name
    ]
    layer = pair.torch.module.get_submodule(divergence.name)
    hint = from_settings(layer, flax_layers[0] if flax_layers else None, kind)
    if divergence.point is None or divergence.values is None:
        general = " ".join(explained(comparison).hints)
        return general if hint in general else f"{hint} {general}".strip()
    ours, theirs = divergence.values
    if kind == "gradient":
        hint = hint or from_shape(ours, theirs, kind)
        return hint or " ".join(explained(comparison).hints)
    run = trace.torch_value_at(divergence.point)
    return (
        hint or from_rewrites(run, {divergence.point: theirs}) or from_shape(ours, theirs, "value")
    )


def _untied(pair: ModulePair) -> list[Finding]:
    """One torch parameter that Flax holds twice gives equal results until the first update."""
    whole = [link for link in pair.links if link.rows is ...]
    return [
        Finding(
            kind="structure",
            where=name,
            message="torch ties this weight, but Flax holds it apart as "
            + " and ".join(link.flax_name for link in whole if link.torch_name == name),
            hint="Likely a tied output head: use the embedding's `attend`, or share one `nnx.Param`.",
        )
        for name, count in Counter(link.torch_name for link in whole).items()
        if count > 1
    ]
