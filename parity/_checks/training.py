"""Compares two training loops, weight by weight after each step."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from parity._checks.modules import paired, report_on
from parity._checks.structure import report_on_dropout, withhold_verdict
from parity._core.accept import Accept, accepted_precision, checked_accept
from parity._core.arrays import FLOAT32, FLOAT64, is_coarser, precision_named, widened
from parity._core.errors import SideError
from parity._core.limits import report_limits
from parity._core.tolerance import is_reordering
from parity._hints.functions import with_exception_hints, with_hint
from parity._models import Layout
from parity._models.names import Rename
from parity._pairing.by_name import join_names
from parity._pairing.matching import Convert, Weights
from parity._pairing.pair import Pair
from parity._report import Finding, Report, at_element
from parity._training.accuracy import accuracy_findings
from parity._training.causes import cause_of, unexplained
from parity._training.loops import Loop, Trainee, Training
from parity._training.ranks import Ranks
from parity._training.stepping import Lockstep, Step
from parity._training.weights import Alignment

# Once rounding alone moves a weight by this share of its update, a fault could hide behind it.
_LOST = 1e-3
_LARGER, _LARGER_STEPS = 4, 2


def compare_training(
    original: Any,
    port: Any,
    *example: Any,
    loops: tuple[Loop, Loop],
    batches: Sequence[Any],
    layout: Layout = "auto",
    torch_call: Callable[..., Any] | None = None,
    jax_call: Callable[..., Any] | None = None,
    calls: Sequence[Callable[..., Any] | None] | None = None,
    rename: Rename = None,
    weights: Weights = "auto",
    partial_weights: Convert | None = None,
    accept: Accept | None = None,
    seed: int = 0,
) -> Report:
    """Check that two training loops give the same weights after every step.

    Each loop gets a copy of its model with the original's weights. Both run in float64, with their
    casts widened, and every weight and buffer is compared after each step until one differs. If none
    does, they take two steps from larger weights, and then run as they are written.
    Under `torchrun`, every rank must make the same call.

    Args:
        original: A model of any kind that `compare_modules` takes. It is not modified.
        port: The other model.
        *example: Inputs of the models, which serve only to pair their weights.
        loops: A generator function `(model, batches)` for each model. After each optimizer step it
            yields a model of the kind that it was given, which it may have wrapped or sharded.
        batches: A list of pytrees of arrays. Each loop gets them as arrays of its own framework.
        layout: As for `compare_modules`. It applies to `example`, and not to `batches`.
        torch_call: As for `compare_modules`.
        jax_call: As for `compare_modules`.
        calls: As for `compare_modules`.
        rename: As for `compare_modules`.
        weights: As for `compare_modules`.
        partial_weights: As for `compare_modules`.
        accept: Differences to allow. `rtol` is relative to how far a weight has moved, and `ignore`
            takes the names of weights.
        seed: The seed for the pairing and the perturbations.

    Returns:
        A report in which `first_step` is the first step that differs, counted from 1, and `steps`
        holds the worst error after each step. A finding's `where` is the name of a weight.

    Raises:
        ValueError: If the weights cannot be paired, or if the loops take no step.

    Examples:
        >>> import torch
        >>> from parity import compare_training
        >>> def loop(model, batches, decay=0.0):
        ...     optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=decay)
        ...     for x in batches:
        ...         optimizer.zero_grad()
        ...         model(x).square().mean().backward()
        ...         optimizer.step()
        ...         yield model
        >>> model, batches = torch.nn.Linear(3, 2), list(torch.randn(5, 4, 3))
        >>> loops = loop, lambda model, batches: loop(model, batches, decay=0.1)
        >>> report = compare_training(model, model, batches[0], loops=loops, batches=batches)
        >>> report.first_step, report.findings[0].cause
        (1, 'weight_decay')
    """
    if not (isinstance(loops, Sequence) and [*map(callable, loops)] == [True, True]):
        raise TypeError(f"loops is {loops!r:.60}; pass two generator functions (model, batches)")
    if not isinstance(batches, list | tuple):
        raise TypeError(
            f"batches is a {type(batches).__name__}; pass a list, which can be read twice"
        )
    allowed = checked_accept(accept)
    if allowed.only_at is not None:
        raise ValueError("only_at masks positions, which weights do not have; use ignore")
    options = layout, torch_call, jax_call, calls, rename, weights, partial_weights
    for_models = Accept(rtol=allowed.rtol, precision=allowed.precision)
    with paired([original, port], example, *options, for_models, seed, others=loops) as pair:
        ordered = loops[::-1] if pair.is_reversed else loops
        return with_exception_hints(_compare(pair, ordered, batches, allowed))


def _compare(pair: Pair, loops: Sequence[Loop], batches: Sequence[Any], accept: Accept) -> Report:
    models, names = (pair.left, pair.right), [side.name for side in pair.sides]
    report = Report(title=f"{names[0]}'s training against {names[1]}'s", notes=accept.notes())
    alignment, ranks = Alignment(replace(pair, accept=accept)), Ranks()
    precision = precision_named(pair.outputs.report.judged_at)
    has_dropout = all(any(model.dropout_rates().values()) for model in models)
    for model in models:
        model.replaces_dropout = has_dropout
    trainees = [
        Trainee(*one, batches, ranks)
        for one in zip(models, pair.sides, loops, alignment.starts(), strict=True)
    ]
    stepper_for = partial(
        Lockstep, alignment=alignment, precision=precision, accept=accept, seed=pair.seed
    )
    stepper = stepper_for(trainees)
    try:
        step = _walk(stepper, report)
        if step and step.failures:
            _explain(step, stepper, pair, report)
        elif stepper.runs[0].steps != stepper.runs[1].steps:
            first = min(stepper.runs, key=lambda run: run.steps)
            message = (
                f"{first.trainee.side.name} ends after {first.steps} steps, and the other goes on"
            )
            report.findings.append(Finding(kind="structure", where="steps", message=message))
            report.first_step = first.steps + 1
        elif step is None:
            raise ValueError("the loops yield nothing; yield the model after each optimizer step")
        elif not _differs_from_larger_weights(stepper, stepper_for, pair, report):
            is_accepted = is_coarser(accepted_precision(accept), FLOAT32)
            report.findings += () if is_accepted else accuracy_findings(stepper, names)
    except SideError as error:
        report.findings.append(error.finding)
    report.findings += pair.pairing.findings
    report_on_dropout(pair, report)
    report_limits(report, [], precision, accept)
    if precision != FLOAT64:
        report.notes += [note for note in pair.outputs.report.notes if note not in report.notes]
    if pair.pairing.doubt and report.first_step:
        withhold_verdict(report, pair.pairing.doubt)
    if alignment.unlinked:
        report.conclusive = False
        report.notes.append(
            f"{join_names(alignment.unlinked, 6)} could not be compared, for want of a counterpart "
            "with the same elements. To leave them out, name them in `Accept(ignore=...)`."
        )
    return report


def _walk(stepper: Lockstep, report: Report) -> Step | None:
    """Returns the first step that differs, or else the last."""
    step, is_sharp = None, True
    for step in stepper:
        report.measurements = [x.measurement("output", n) for n, x in step.worst_elements.items()]
        worst = max(report.measurements, key=lambda measurement: measurement.excess)
        report.steps.append(replace(worst, where=f"step {step.number}"))
        if step.failures:
            return step
        noise = max(one.error for one in step.worst_elements.values())
        if is_sharp and not stepper.rtol and noise > _LOST * step.largest_update > 0:
            is_sharp = report.conclusive = False
            report.notes.append(
                f"From step {step.number} on, rounding errors have grown too large to compare the "
                "updates. Pass fewer batches, or lower the learning rate."
            )
    if step:
        moved = (stepper.starts[0][name] != array for name, array in step.after[0].items())
        is_finite = all(np.isfinite(widened(array)).all() for array in step.after[0].values())
        if not (is_finite and any(map(np.any, moved))):
            report.conclusive = False
            report.notes.append("On both sides, the weights did not move or are not finite.")
        report.untested.append(f"No step after {step.number} was compared. Pass more `batches`.")
    return step


def _differs_from_larger_weights(
    stepper: Lockstep, stepper_for: Callable[..., Lockstep], pair: Pair, report: Report
) -> bool:
    """A new model's gradients seldom reach the limit at which a loop clips them."""
    starts = stepper.alignment.starts(_LARGER)
    larger = [replace(run.trainee, start=x) for run, x in zip(stepper.runs, starts, strict=True)]
    stepper = stepper_for(larger)
    with suppress(SideError):  # a loop may refuse a loss that is not finite
        for step in itertools.islice(stepper, _LARGER_STEPS):
            # Saturated units leave noise that no shadow shows, but clipping changes whole updates.
            errors = [step.worst_elements[name].error for name in step.failures]
            if _LOST * step.largest_update < max(errors, default=0) < math.inf:
                _explain(step, stepper, pair, report)
                report.notes.insert(
                    0,
                    f"The loops agree from the model's own weights. This is from {_LARGER} times "
                    "those, whose gradients are larger, as they may be later in training.",
                )
                return True
    return False


def _explain(step: Step, stepper: Lockstep, pair: Pair, report: Report) -> None:
    report.first_step, names = step.number, [side.name for side in pair.sides]
    for run in stepper.runs:
        again = Training(run.trainee).after(step.number).weights
        if changed := [
            n for n, x in run.weights.items() if not is_reordering(x, again[n], FLOAT64)
        ]:
            report.findings.append(
                Finding(
                    kind="nondeterministic",
                    where=changed[0],
                    message=f"{run.trainee.side.name} disagrees with itself at step {step.number}",
                    cause="randomness",
                    hint="Likely shuffling, dropout that is not a layer on both sides, or state that "
                    "is made outside the loop. Set the rate to 0, and make the optimizer inside.",
                )
            )
            return
    for name in step.failures:
        error, tolerance, at = step.worst_elements[name]
        ours, theirs = (widened(weights[name][at]) for weights in step.after)
        report.findings.append(
            Finding(
                kind="output",
                where=name,
                message=f"{at_element(at)}after step {step.number}, {names[0]} has {ours:.12g} and "
                f"{names[1]} has {theirs:.12g}",
                error=error,
                tolerance=tolerance,
                index=at,
            )
        )
    if hint := cause_of(step, stepper, names, pair.left.buffers):
        with_hint(report, hint)
        return
    with suppress(SideError):
        for model in (pair.left, pair.right):
            model.train = True
        models = report_on(replace(pair), explores=False)
        if models.origin:
            report.origin, report.first_divergence = models.origin, models.first_divergence
            report.notes.append("The models differ on the example too, as `compare_modules` shows.")
    with_hint(report, unexplained(step))
