"""Adds the source lines, the submodule and the likely cause of two models' mismatch to the report.

The lines come from matching values, which needs no names. Where the models' names correspond, their
recorded activations give the submodule, and the lines may narrow that to a child which the port lacks.
Otherwise it is the submodule that was running at those lines.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity._checks.judging import with_generic_weights
from parity._checks.layers import ENDS, Divergence, Layers
from parity._core.arrays import Array
from parity._core.comparison import Comparison
from parity._core.mathematics import ValueComparison
from parity._core.pytrees import OUTPUT, NamedChildren
from parity._core.runs import Run
from parity._core.values import real_values
from parity._hints.functions import cause_of, from_rewrites, with_hint
from parity._hints.hint import NO_HINT, Hint, rendered
from parity._hints.padding import from_padding
from parity._hints.patterns import from_pattern
from parity._hints.settings import from_settings
from parity._models.interceptors import Activation, ModuleCall, Recorder, Scope
from parity._models.names import parent_name
from parity._origin import OriginContext, later_origins, locate_origin
from parity._pairing.pair import Pair
from parity._pairing.wiring import is_weight
from parity._report import Origin


def locate(pair: Pair, comparison: Comparison, *, is_explained: bool) -> None:
    """With `is_explained`, the weights account for the mismatch, and it needs no hint."""
    report, compared, runs, _ = comparison
    assert runs is not None
    failures = [finding for finding in report.findings if finding.kind != "nan"]
    accuracy = report.verdict == "precision"
    backward = bool(failures) and failures[0].kind == "gradient"
    scope = Scope()
    scoped = replace(runs[0].side, fn=partial(pair.wiring.run_left, interceptor=scope))
    options: Any = {"is_weight": is_weight, "scoped_left": (scoped, lambda: scope.current)}
    notes = list(report.notes)
    context = locate_origin(report, runs, comparison.failures, **options)
    # Tiny weights may leave a fault too faint to follow.
    if comparison.failures and not (context or backward) and (other := with_generic_weights(pair)):
        found = other.outputs
        if found.runs and (
            context := locate_origin(found.report, found.runs, found.failures, **options)
        ):
            report.origin, report.notes = found.report.origin, notes
    # Padded positions differ in every block, and a restart passes on only the forward pass.
    if context and failures and failures[0].kind == "output" and pair.accept.only_at is None:
        report.later_origins = _later_origins(pair, runs, context, options["scoped_left"])
    running: ModuleCall | None = context and context.step and context.step.source.scope

    divergence = None
    # Without matching names the pairing of submodules is a guess. Only rounding errors, which have
    # no origin, are then placed by it.
    if runs[0].side.records and (pair.is_paired_by_name or accuracy) and pair.outputs.runs:
        layers = Layers(pair, pair.outputs.runs)
        divergence, report.layers = layers.compare(backward=backward, accuracy=accuracy)
        if accuracy and divergence is None:
            divergence, report.layers = layers.compare(backward=True, accuracy=True)
        if divergence and running:
            divergence = _refined(pair, layers, divergence, running, backward)
        running = running if len(layers.paired) == 1 else None
    if not failures:
        return
    if divergence is None:  # no activation shows it: a parameter's gradient, or a buffer
        owners = [parent_name(f.where) for f in failures if f.where in pair.left.arrays] or [""]
        divergence = Divergence(running.name if running else owners[-1 if backward else 0])
    report.first_divergence = divergence.name
    if divergence.detail:
        report.notes.append(f"{divergence.name or 'The top module'} diverges {divergence.detail}.")
    if compared and compared.failures and not is_explained:
        hint = from_padding(compared, is_weight)
        with_hint(report, hint or _cause(pair, compared, divergence, context, failures[0].kind))


def _later_origins(
    pair: Pair, runs: tuple[Run, Run], context: OriginContext, scoped_left: Any
) -> list[Origin]:
    """On generic weights if possible, since the model's own may hide some faults."""
    generic = with_generic_weights(pair)
    both = [copy.copy(run) for run in runs]
    for run in both if generic and generic.wiring == pair.wiring else ():
        run.inputs = generic.inputs.varying(()).at(run.inputs.precision)  # type: ignore[union-attr]
    guessed = {link.left_name for link in pair.links if link.paired_by == "order"}
    port = int(not pair.is_reversed)
    return later_origins(both, context.walks, is_weight, scoped_left, port, guessed)


def _refined(
    pair: Pair, layers: Layers, divergence: Divergence, running: ModuleCall, backward: bool
) -> Divergence:
    """The submodule at the origin, if it lies inside the divergent one and the port does not show it."""
    if running in layers.paired or layers.paired_parent(running).name != divergence.name:
        return divergence
    result = layers.left.get(Activation(running, ENDS[backward][1]))
    if divergence.activation and np.array_equal(result, layers.left[divergence.activation]):  # type: ignore[arg-type]
        return divergence._replace(name=running.name, detail="")
    # A layer without weights is often plain code in the port, which then belongs to its parent.
    has_weights = any(weight.startswith(f"{running.name}.") for weight in pair.left.parameters)
    return Divergence(running.name) if has_weights or not divergence.detail else divergence


def _cause(
    pair: Pair,
    compared: ValueComparison,
    divergence: Divergence,
    context: OriginContext | None,
    kind: str,
) -> Hint:
    left, right = compared.pair
    name, activation, values, _ = divergence
    theirs = [theirs for theirs, ours in pair.layer_names().items() if ours == name]
    theirs += [parent_name(k.right_name) for k in pair.links if parent_name(k.left_name) == name]
    layers = pair.left.layers.get(name), pair.right.layers.get(theirs[0]) if theirs else None
    hint = rendered(
        from_settings(*layers, kind, train=bool(pair.left.train)), left.side, right.side
    )
    if activation is None or values is None:
        if (
            not hint
            and kind == "output"
            and (found := _cause_at_the_origin(pair, compared, context))
        ):
            return found
        general = cause_of(compared)
        return (
            general
            if hint.text in general.text
            else rendered([hint, general], left.side, right.side)
        )
    pattern = from_pattern(*values, "gradient" if kind == "gradient" else "value")
    by_pattern = rendered([pattern], left.side, right.side)
    if kind == "gradient":
        return hint or by_pattern or cause_of(compared)
    value = _value_at(pair, activation, left)
    return hint or from_rewrites(left, right, lambda: {0: value()}, {0: values[1]}) or by_pattern


def _cause_at_the_origin(
    pair: Pair, compared: ValueComparison, context: OriginContext | None
) -> Hint:
    """A hint from the output of the origin's submodule and the port's nearest value, both sorted."""
    left, right = compared.pair
    running = context and context.step and context.step.source.scope
    if not (context and running and running.name):
        return NO_HINT
    value = _value_at(pair, Activation(running, "output"), left)

    def evaluate() -> dict[int, Array]:
        return {0: np.sort(real_values(value()))}

    try:
        theirs = context.right.counterpart(evaluate()[0])
    except KeyError:  # it has no floating output
        return NO_HINT
    return NO_HINT if theirs is None else from_rewrites(left, right, evaluate, {0: theirs})


class _ReachedError(Exception):
    """Stops a run once the requested activation has been computed."""


def _value_at(pair: Pair, wanted: Activation, run: Run) -> Callable[[], Array]:
    """A function that runs the left model as far as an activation, in the same mode as `run`."""

    class Stopper(Recorder):
        def visit(self, activation: Activation, pytree: Any) -> Any:
            if activation == wanted:
                super().visit(activation, pytree)
                raise _ReachedError
            return pytree

    def up_to_activation(args: NamedChildren, weights: NamedChildren) -> Any:
        with suppress(_ReachedError):
            pair.wiring.run_left(args, weights, stopper := Stopper())
        return stopper.values[wanted]

    side = pair.left.side(up_to_activation)
    inputs = run.inputs.varying(())
    return lambda: side.evaluate(inputs, None, run.mode(inputs)).outputs[OUTPUT]
