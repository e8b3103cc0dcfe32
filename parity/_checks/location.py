"""Puts the origin, the submodule and the likely cause of two models' mismatch into their report."""

from dataclasses import replace
from functools import partial

import numpy as np

from parity._checks.divergence import Divergence, LayerTrace, value_at
from parity._core.accept import Accept
from parity._core.comparison import Comparison
from parity._core.mathematics import Judgement
from parity._core.values import numbers
from parity._hints.functions import cause_of, from_rewrites, with_hint
from parity._hints.settings import from_settings
from parity._hints.shapes import from_shape
from parity._models.names import owner
from parity._models.taps import Point, Scope, Visit
from parity._origin import Placement, place
from parity._pairing.pair import ModulePair


def locate(pair: ModulePair, comparison: Comparison, seed: int, accept: Accept) -> None:
    report, judgement, runs = comparison
    faults = [finding for finding in report.findings if finding.kind != "nan"]
    accuracy = report.verdict == "precision"
    in_gradients = bool(faults) and faults[0].kind == "gradient"
    placement = None
    if runs is not None:
        scope = Scope()
        watched = replace(runs[0].side, fn=partial(pair.run_left, tap=scope)), scope.current
        placement = place(
            report, runs, comparison.failures, is_weight=lambda p: p.keys[0] == 1, watched=watched
        )
    if judgement is not None:
        judgement.release()
    visit: Visit | None = placement and placement.step and placement.step.source.scope

    # Without names in common, which submodules are counterparts is a guess, and the origin is not.
    divergence, seen = None, {""}
    if pair.left.shows_layers and pair.right.shows_layers and (pair.is_named or accuracy):
        trace = LayerTrace(pair, seed, accept)
        if not in_gradients:  # else the outputs agree, and the forward pass has nothing to show
            divergence, report.layers = trace.forward(accuracy=accuracy)
        if faults and (in_gradients or (accuracy and divergence is None)):
            divergence, report.layers = trace.backward(accuracy=accuracy)
        seen = trace.seen
    if not faults:
        return
    if visit and _is_hidden(pair, visit.name, divergence, seen):
        divergence = Divergence(visit.name)
    elif divergence is None:  # no activation shows it: a parameter's gradient, or a statistic
        weights = {link.left_name for link in pair.links}
        owners = [owner(finding.where) for finding in faults if finding.where in weights]
        divergence = Divergence(owners[-1 if in_gradients else 0] if owners else "")

    report.first_divergence = divergence.name
    if divergence.detail:
        report.notes.append(f"{divergence.name or 'The top module'} diverges {divergence.detail}.")
    if (
        judgement is not None
        and judgement.failures
        and not (pair.pairing.findings or pair.audit.faults)
    ):
        with_hint(report, _cause(pair, judgement, divergence, placement, faults[0].kind))


def _is_hidden(pair: ModulePair, name: str, divergence: Divergence | None, seen: set[str]) -> bool:
    """Whether the origin's submodule lies deeper than the port's layers could be watched."""
    if divergence is None:
        return seen == {""}
    nearest = name
    while nearest not in seen:
        nearest = owner(nearest)
    # A layer without weights is often plain code in the port, and then its parent's.
    has_weights = any(weight.startswith(f"{name}.") for weight in pair.left.parameters)
    return name != nearest == divergence.name and (has_weights or not divergence.detail)


def _cause(
    pair: ModulePair,
    judgement: Judgement,
    divergence: Divergence,
    placement: Placement | None,
    kind: str,
) -> str:
    left, right = judgement.pair
    names = [theirs for theirs, name in pair.layer_names().items() if name == divergence.name]
    names += [owner(k.right_name) for k in pair.links if owner(k.left_name) == divergence.name]
    settings = from_settings(
        pair.left.layers.get(divergence.name),
        pair.right.layers.get(names[0]) if names else None,
        kind,
        train=bool(pair.left.train),
    )
    hint = " ".join(one.worded(left.side, right.side) for one in settings)
    if divergence.point is None or divergence.values is None:
        if not hint and kind == "output" and placement:
            hint = _cause_at_the_origin(pair, judgement, placement)
        general = "" if hint and not settings else cause_of(judgement)
        return general if hint in general else f"{hint} {general}".strip()
    shape = from_shape(*divergence.values, "gradient" if kind == "gradient" else "value")
    by_shape = shape.worded(left.side, right.side)
    if kind == "gradient":
        return hint or by_shape or cause_of(judgement)
    evaluate = value_at(pair, divergence.point, left)
    target = {divergence.point: divergence.values[1]}
    return hint or from_rewrites(left, right, evaluate, target) or by_shape


def _cause_at_the_origin(pair: ModulePair, judgement: Judgement, placement: Placement) -> str:
    """From the output of the origin's submodule and the port's nearest value, both sorted."""
    left, right = judgement.pair
    visit = placement.step and placement.step.source.scope
    if not (visit and visit.name):
        return ""
    point = Point(visit, "output")
    output = value_at(pair, point, left)

    def evaluate() -> dict[Point, np.ndarray]:
        return {point: np.sort(numbers(output()[point]))}

    try:
        theirs = placement.right.counterpart(evaluate()[point])
    except KeyError:  # it has no floating output
        return ""
    return "" if theirs is None else from_rewrites(left, right, evaluate, {point: theirs})
