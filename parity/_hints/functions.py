"""Hints for two functions that differ, and for a function that raised."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity._core.accept import for_outputs
from parity._core.arrays import Array, epsilon
from parity._core.comparison import Comparison, compare_sides
from parity._core.inputs import Inputs
from parity._core.mathematics import ValueComparison
from parity._core.runs import Run, inputs_for
from parity._core.side import Side
from parity._core.tolerance import relative_error
from parity._hints.hint import NO_HINT, Hint, rendered
from parity._hints.padding import from_padding
from parity._hints.patterns import from_pattern
from parity._hints.preconditions import from_preconditions
from parity._origin import locate_origin
from parity._report import Finding, Report

_NON_DIFFERENTIABLE_POINT = Hint(
    "non_differentiable_point",
    "The sides agree at nearby inputs, so this is likely a non-differentiable point (a kink), where "
    "each side picks its own value or gradient.",
    "To match torch, write abs as `x * jnp.sign(x)` and a norm as `optax.safe_norm(x, 0.0)`, and "
    "handle ties and the bounds of a clip with `jnp.where`.",
)

_INT32 = Hint("int32_labels", "Likely int32 labels, which torch rejects. Pass them as int64.")
_NO_JVP = Hint(
    "no_jvp",
    'The function has a backward pass but no `jvp`. Add one, or remove "forward" from `modes`.',
)

# By words of the exception's message.
_EXCEPTION_HINTS = {
    "Long or Byte, but got Int": _INT32,
    "Long but found Int": _INT32,  # torch 2.11
    "<class 'torch.Tensor'>": Hint(
        "wrong_call",
        "Likely a JAX function that was called with torch tensors. Give its "
        'framework with `frameworks=` or `framework="jax"`.',
    ),
    "implement the jvp function": _NO_JVP,
    "(jvp) to a custom_vjp": _NO_JVP,
    "view size is not compatible": Hint(
        "strides",
        "Likely a `view` of a non-contiguous tensor, such as the "
        "upstream gradient after `cat`, `transpose` or `sum`. Use `reshape` instead.",
    ),
}


def explain(comparison: Comparison) -> Report:
    """Add the origin of the mismatches to the report and, if there is evidence, their cause."""
    report, compared, runs, _ = comparison
    if runs is not None:
        locate_origin(report, runs, comparison.failures)
    if compared is None or not compared.failures:
        return with_exception_hints(report)
    return with_hint(report, from_padding(compared) or cause_of(compared))


def cause_of(compared: ValueComparison) -> Hint:
    left, right = compared.pair
    failures = compared.failures
    inputs = inputs_for(left.inputs, failures[-1:])  # one failing gradient is enough to test a hint

    def passes(sides: list[Side], inputs: Inputs = inputs) -> bool:
        accept = for_outputs(compared.accept, [*left.side.output_names, *right.side.output_names])
        return compare_sides(
            sides[0], sides[1], inputs, seed=left.seed, accept=accept, accuracy=False
        ).report.ok

    error = max(relative_error(*compared.values(quantity)[::-1]) for quantity in failures)
    if hint := from_preconditions(compared.pair, passes, error):
        return hint
    nearby = inputs.shifted_off_ties(
        epsilon(compared.precision) ** 0.4, np.random.default_rng(left.seed)
    )
    torch_run, other = (right, left) if left.side.framework != "torch" else (left, right)
    if passes([left.side, right.side], nearby):
        return rendered([_NON_DIFFERENTIABLE_POINT], torch_run.side, other.side)
    outputs = {q: other.results[q] for q in failures if q.kind == "output"}
    hint = from_rewrites(
        torch_run, other, lambda: torch_run.evaluate(torch_run.inputs, gradients=False), outputs
    )
    first = failures[0]
    pattern = from_pattern(left.results[first], right.results[first], first.kind)
    return hint or rendered([pattern], left.side, right.side) or _opaque_rounding(compared, error)


def from_rewrites(
    ours: Run, theirs: Run, evaluate: Callable[[], Mapping[Any, Array]], target: Mapping[Any, Array]
) -> Hint:
    """Hints for the known pitfalls that, applied to our torch side, make its results match `target`."""
    if ours.side.framework != "torch" or not target:
        return NO_HINT
    from parity._hints.rewriting import find_pitfalls  # imports torch

    return rendered(find_pitfalls(evaluate, target), ours.side, theirs.side)


def with_hint(report: Report, hint: Hint) -> Report:
    report.findings = [
        replace(finding, hint=hint.text, cause=hint.cause)
        if finding.kind in ("output", "gradient", "structure") and not finding.hint
        else finding
        for finding in report.findings
    ]
    return report


def with_exception_hints(report: Report, for_wrong_arguments: Hint = NO_HINT) -> Report:
    def explained(finding: Finding) -> Finding:
        message = finding.message
        # JAX also raises a TypeError for shapes that do not fit, which is no fault of the call.
        is_wrong_call = message.startswith("TypeError") and "argument" in message
        default = for_wrong_arguments if is_wrong_call else NO_HINT
        hint = next((hint for words, hint in _EXCEPTION_HINTS.items() if words in message), default)
        return replace(finding, hint=hint.text, cause=hint.cause) if hint else finding

    report.findings = [explained(f) if f.kind == "exception" else f for f in report.findings]
    return report


def _opaque_rounding(compared: ValueComparison, error: float) -> Hint:
    opaque = [run for run in compared.pair if run.inspection.opaque]
    if not (opaque and 1e-10 < error < 2e-7):
        return NO_HINT
    return Hint(
        "cast",
        f"The error is the size of a float32 rounding, and {opaque[0].name} contains "
        f"{opaque[0].inspection.opaque}, in which a cast or a float32 table cannot be detected. If it has "
        'one, pass `accept=parity.Accept(precision="float32")`.',
    )
