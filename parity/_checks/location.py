"""Adds the source lines, the submodule and the likely cause of two models' mismatch to the report."""

from dataclasses import replace
from functools import partial

import numpy as np

from parity._checks.divergence import Divergence, LayerTrace, value_at
from parity._core.accept import Accept
from parity._core.comparison import Comparison
from parity._core.mathematics import ValueComparison
from parity._core.values import real_values
from parity._hints.functions import cause_of, from_rewrites, with_hint
from parity._hints.patterns import from_pattern
from parity._hints.settings import from_settings
from parity._models.interceptors import Activation, ModuleCall, Scope
from parity._models.names import parent_name
from parity._origin import OriginContext, locate_origin
from parity._pairing.pair import ModulePair


def locate(pair: ModulePair, comparison: Comparison, seed: int, accept: Accept) -> None:
    report, compared, runs = comparison
    failures = [finding for finding in report.findings if finding.kind != "nan"]
    accuracy = report.verdict == "precision"
    in_gradients = bool(failures) and failures[0].kind == "gradient"
    origin_context = None
    if runs is not None:
        scope = Scope()
        scoped_left = (
            replace(runs[0].side, fn=partial(pair.run_left, interceptor=scope)),
            scope.current,
        )
        origin_context = locate_origin(
            report,
            runs,
            comparison.failures,
            is_weight=lambda p: p.keys[0] == 1,
            scoped_left=scoped_left,
        )
    if compared is not None:
        compared.release()
    module_call: ModuleCall | None = (
        origin_context and origin_context.step and origin_context.step.source.scope
    )

    # Without matching names the pairing of submodules is a guess, so the origin is used instead.
    divergence, seen = None, {""}
    if (
        pair.left.exposes_layers
        and pair.right.exposes_layers
        and (pair.is_paired_by_name or accuracy)
    ):
        trace = LayerTrace(pair, seed, accept)
        if not in_gradients:  # otherwise the outputs agree, so the forward pass shows nothing
            divergence, report.layers = trace.forward(accuracy=accuracy)
        if failures and (in_gradients or (accuracy and divergence is None)):
            divergence, report.layers = trace.backward(accuracy=accuracy)
        seen = trace.seen
    if not failures:
        return
    if module_call and _is_hidden(pair, module_call.name, divergence, seen):
        divergence = Divergence(module_call.name)
    elif divergence is None:  # no activation shows it: a parameter's gradient, or a statistic
        weights = {link.left_name for link in pair.links}
        owners = [parent_name(finding.where) for finding in failures if finding.where in weights]
        divergence = Divergence(owners[-1 if in_gradients else 0] if owners else "")

    report.first_divergence = divergence.name
    if divergence.detail:
        report.notes.append(f"{divergence.name or 'The top module'} diverges {divergence.detail}.")
    if (
        compared is not None
        and compared.failures
        and not (pair.pairing.findings or pair.audit.faults)
    ):
        with_hint(report, _cause(pair, compared, divergence, origin_context, failures[0].kind))


def _is_hidden(pair: ModulePair, name: str, divergence: Divergence | None, seen: set[str]) -> bool:
    """Whether the origin's submodule is nested deeper than the port's layers could be recorded."""
    if divergence is None:
        return seen == {""}
    nearest = name
    while nearest not in seen:
        nearest = parent_name(nearest)
    # A layer without weights is often plain code in the port, which then belongs to its parent.
    has_weights = any(weight.startswith(f"{name}.") for weight in pair.left.parameters)
    return name != nearest == divergence.name and (has_weights or not divergence.detail)


def _cause(
    pair: ModulePair,
    compared: ValueComparison,
    divergence: Divergence,
    origin_context: OriginContext | None,
    kind: str,
) -> str:
    left, right = compared.pair
    names = [theirs for theirs, name in pair.layer_names().items() if name == divergence.name]
    names += [
        parent_name(k.right_name) for k in pair.links if parent_name(k.left_name) == divergence.name
    ]
    settings = from_settings(
        pair.left.layers.get(divergence.name),
        pair.right.layers.get(names[0]) if names else None,
        kind,
        train=bool(pair.left.train),
    )
    hint = " ".join(one.render(left.side, right.side) for one in settings)
    if divergence.activation is None or divergence.values is None:
        if not hint and kind == "output" and origin_context:
            hint = _cause_at_the_origin(pair, compared, origin_context)
        general = "" if hint and not settings else cause_of(compared)
        return general if hint in general else f"{hint} {general}".strip()
    pattern = from_pattern(*divergence.values, "gradient" if kind == "gradient" else "value")
    by_pattern = pattern.render(left.side, right.side)
    if kind == "gradient":
        return hint or by_pattern or cause_of(compared)
    evaluate = value_at(pair, divergence.activation, left)
    target = {divergence.activation: divergence.values[1]}
    return hint or from_rewrites(left, right, evaluate, target) or by_pattern


def _cause_at_the_origin(
    pair: ModulePair, compared: ValueComparison, origin_context: OriginContext
) -> str:
    """A hint from the output of the origin's submodule and the port's nearest value, both sorted."""
    left, right = compared.pair
    module_call = origin_context.step and origin_context.step.source.scope
    if not (module_call and module_call.name):
        return ""
    activation = Activation(module_call, "output")
    output = value_at(pair, activation, left)

    def evaluate() -> dict[Activation, np.ndarray]:
        return {activation: np.sort(real_values(output()[activation]))}

    try:
        theirs = origin_context.right.counterpart(evaluate()[activation])
    except KeyError:  # it has no floating output
        return ""
    return "" if theirs is None else from_rewrites(left, right, evaluate, {activation: theirs})
