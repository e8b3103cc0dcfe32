"""Hints for two functions, and for one that raised."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from parity._core.arrays import Array, epsilon
from parity._core.comparison import Comparison, compare_sides
from parity._core.isolation import preserve_rng
from parity._core.mathematics import Judgement
from parity._core.runs import Run, inputs_for
from parity._hints.shapes import from_shape
from parity._report import Report

NON_DIFFERENTIABLE_POINT = (
    "The sides agree just beside these inputs, so this is likely a kink, where each framework picks "
    "its own gradient. For torch's choice write abs as `x * jnp.sign(x)` and a norm as "
    "`optax.safe_norm(x, 0.0)`; spell out ties and the edges of a clip with `jnp.where`."
)

_INT32 = "Likely int32 labels, which torch refuses. Pass them as int64."

EXCEPTION_HINTS = {
    "Long or Byte, but got Int": _INT32,
    "Long but found Int": _INT32,  # torch 2.11
    "<class 'torch.Tensor'>": 'Likely a JAX function run as torch: put it second, or pass framework="jax".',
}


def from_rewrites(run_torch: Callable[[], Mapping[Any, Array]], target: Mapping[Any, Array]) -> str:
    """The conventions that, tried on the torch side, bring its results to JAX's `target`."""
    from parity._hints.trials import find_traps  # imports torch

    return " ".join(find_traps(run_torch, target))


def explained(comparison: Comparison) -> Report:
    """The report, with the likely cause beside its mismatches where there is evidence for one."""
    report, pair, judgement = comparison
    if pair is None or judgement is None or not judgement.failures:
        return with_exception_hints(report)
    left, right = pair
    failures = judgement.failures
    outputs = {q: right.results[q] for q in failures if q.kind == "output"}
    with preserve_rng():
        hint = NON_DIFFERENTIABLE_POINT if _agree_nearby(pair, judgement) else ""
        if outputs and not hint:
            hint = from_rewrites(lambda: left.evaluate(left.inputs, gradients=False), outputs)
        first = failures[0]
        hint = hint or from_shape(left.results[first], right.results[first], first.kind)
    return with_hint(report, hint)


def with_hint(report: Report, hint: str) -> Report:
    report.findings = [
        replace(finding, hint=hint)
        if finding.kind in ("output", "gradient", "structure")
        else finding
        for finding in report.findings
    ]
    return report


def _agree_nearby(pair: tuple[Run, Run], judgement: Judgement) -> bool:
    left, right = pair
    size = epsilon(judgement.precision) ** 0.4
    nearby = left.inputs.off_ties(size, np.random.default_rng(left.seed))
    nearby = inputs_for(nearby, judgement.failures[-1:])  # one gradient stands for all
    beside = compare_sides(left.side, right.side, nearby, seed=left.seed, accuracy=False)
    return beside.report.ok


def with_exception_hints(report: Report) -> Report:
    def hint(message: str) -> str:
        return next((hint for words, hint in EXCEPTION_HINTS.items() if words in message), "")

    report.findings = [
        replace(finding, hint=hint(finding.message)) if finding.kind == "exception" else finding
        for finding in report.findings
    ]
    return report
