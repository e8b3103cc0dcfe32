"""Hints for two functions, and for one that raised."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity._core.accept import Accept, is_ignored
from parity._core.arrays import Array, epsilon, norm, widened
from parity._core.comparison import Comparison, compare_sides
from parity._core.inputs import Inputs
from parity._core.isolation import preserve_rng
from parity._core.mathematics import Judgement
from parity._core.runs import Quantity, Run, inputs_for
from parity._core.side import Side
from parity._core.tolerance import distance
from parity._hints.preconditions import from_preconditions
from parity._hints.shapes import from_shape
from parity._hints.wording import Hint
from parity._origin import place
from parity._report import Report

_NON_DIFFERENTIABLE_POINT = Hint(
    "The sides agree just beside these inputs, so this is likely a non-differentiable point (a kink), "
    "where each side picks its own value or gradient.",
    "For torch's choice write abs as `x * jnp.sign(x)` and a norm as `optax.safe_norm(x, 0.0)`; "
    "spell out ties and the edges of a clip with `jnp.where`.",
)

_INT32 = "Likely int32 labels, which torch refuses. Pass them as int64."
_NO_JVP = (
    'The function has a backward pass but no `jvp`. Write one, or leave out the mode "forward".'
)

_EXCEPTION_HINTS = {
    "Long or Byte, but got Int": _INT32,
    "Long but found Int": _INT32,  # torch 2.11
    "<class 'torch.Tensor'>": "Likely a JAX function run as torch. Say which it is with "
    '`frameworks=` or framework="jax".',
    "implement the jvp function": _NO_JVP,
    "(jvp) to a custom_vjp": _NO_JVP,
    "use_reentrant=True": "A reentrant checkpoint hides its gradients from `autograd.grad`. "
    "Check it with `use_reentrant=False`.",
    "view size is not compatible": "Likely a `view` of a tensor that is not contiguous, as an "
    "upstream gradient is after `cat`, `transpose` or `sum`. Use `reshape`.",
}


def explained(comparison: Comparison) -> Report:
    """The report, with the origin of its mismatches and, where there is evidence, their cause."""
    report, judgement, runs = comparison
    with preserve_rng():
        if runs is not None:
            place(report, runs, comparison.failures)
        if judgement is None or not judgement.failures:
            return with_exception_hints(report)
        return with_hint(report, cause_of(judgement))


def cause_of(judgement: Judgement) -> str:
    left, right = judgement.pair
    failures = judgement.failures
    inputs = inputs_for(left.inputs, failures[-1:])  # one gradient stands for all

    def passes(sides: list[Side], inputs: Inputs = inputs) -> bool:
        # Ignored gradients are no longer among the variables.
        accept = replace(judgement.accept, ignore=_ignored_outputs(left, right, judgement.accept))
        return compare_sides(
            sides[0], sides[1], inputs, seed=left.seed, accept=accept, accuracy=False
        ).report.ok

    relative_error = max(_relative_error(judgement, quantity) for quantity in failures)
    if hint := from_preconditions(judgement.pair, passes, relative_error):
        return hint
    nearby = inputs.off_ties(epsilon(judgement.precision) ** 0.4, np.random.default_rng(left.seed))
    torch_run, other = (right, left) if left.side.framework != "torch" else (left, right)
    if passes([left.side, right.side], nearby):
        return _NON_DIFFERENTIABLE_POINT.worded(torch_run.side, other.side)
    outputs = {q: other.results[q] for q in failures if q.kind == "output"}
    hint = from_rewrites(
        torch_run, other, lambda: torch_run.evaluate(torch_run.inputs, gradients=False), outputs
    )
    first = failures[0]
    shape = from_shape(left.results[first], right.results[first], first.kind)
    return (
        hint or shape.worded(left.side, right.side) or _unseen_rounding(judgement, relative_error)
    )


def from_rewrites(
    ours: Run, theirs: Run, evaluate: Callable[[], Mapping[Any, Array]], target: Mapping[Any, Array]
) -> str:
    """The conventions that, tried on our side if it is torch, bring its results to `target`."""
    if ours.side.framework != "torch" or not target:
        return ""
    from parity._hints.trials import find_traps  # imports torch

    return " ".join(hint.worded(ours.side, theirs.side) for hint in find_traps(evaluate, target))


def with_hint(report: Report, hint: str) -> Report:
    report.findings = [
        replace(finding, hint=finding.hint or hint)
        if finding.kind in ("output", "gradient", "structure")
        else finding
        for finding in report.findings
    ]
    return report


def with_exception_hints(report: Report) -> Report:
    def hint(message: str) -> str:
        return next((hint for words, hint in _EXCEPTION_HINTS.items() if words in message), "")

    report.findings = [
        replace(finding, hint=hint(finding.message)) if finding.kind == "exception" else finding
        for finding in report.findings
    ]
    return report


def _ignored_outputs(left: Run, right: Run, accept: Accept) -> list[str]:
    names = [*left.side.output_names, *right.side.output_names]
    return [name for name in names if is_ignored(name, accept.ignore)]


def _relative_error(judgement: Judgement, quantity: Quantity) -> float:
    ours, theirs = judgement.values(quantity)
    if np.isinf(judgement.gaps[quantity].error):
        return np.inf
    return norm(distance(ours, theirs)) / (norm(widened(ours) * 1.0) or np.inf) or np.inf


def _unseen_rounding(judgement: Judgement, relative_error: float) -> str:
    opaque = [run for run in judgement.pair if run.inspection.opaque]
    if not (opaque and 1e-10 < relative_error < 2e-7):
        return ""
    return (
        f"The gap is the size of a float32 rounding, and {opaque[0].name} has "
        f"{opaque[0].inspection.opaque}, where a cast or a float32 table cannot be seen. If it has "
        'one, pass `accept=parity.Accept(precision="float32")`.'
    )
