"""Explains the first step at which two loops differ, from the form of the difference in their updates."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from parity._core.arrays import Array, finite_or_zero, norm
from parity._core.errors import SideError
from parity._core.values import real_values
from parity._hints.hint import NO_HINT, Hint
from parity._pairing.by_name import join_names
from parity._training.loops import Training
from parity._training.ranks import Weights
from parity._training.stepping import Lockstep, Step

_EXPLAINED = 1e-3  # the share of the difference that an explanation may leave
_MAX_RERUNS = 8
_TINY = 1e-4  # of an update; a difference this small comes from an epsilon


def cause_of(step: Step, loops: Lockstep, names: Sequence[str], buffers: Iterable[str]) -> Hint:
    failures = step.failures
    if set(failures) <= set(buffers):
        return Hint(
            "buffer",
            "The parameters agree, and only buffers differ. Likely a norm's momentum, a variance over "
            "n or n - 1, or statistics that one loop does not keep.",
        )
    failures = [name for name in failures if name not in set(buffers)]
    updates = [step.updates(side) for side in (0, 1)]
    return (
        _unmoved(updates, failures, names)
        or _decay(step, updates, failures, names)
        or _one_factor(step, loops, updates, failures, names)
    )


def unexplained(step: Step) -> Hint:
    ours, theirs = (_flat(step.updates(side), step.failures) for side in (0, 1))
    if len(step.failures) < sum(update.any() for update in step.updates(0).values()):
        return Hint(
            "gradient",
            f"Only the updates of {join_names(step.failures, 6)} differ, and by no one factor. Likely "
            "their gradients, as when an auxiliary loss never reaches them, or their group's settings.",
        )
    if (size := norm(ours - theirs) / (norm(ours) or 1)) < _TINY:
        return Hint(
            "epsilon",
            f"The updates differ by only {size:.0e} of their size. Likely an epsilon: the optimizer's, "
            "or the 1e-6 that torch's `clip_grad_norm_` adds to the norm and optax does not.",
        )
    return Hint(
        "gradient",
        "Every update differs, and by no one factor. Likely another loss, such as a mean of the "
        "microbatches' means where they hold different numbers of tokens. Otherwise it is a setting "
        "of the optimizer, such as a beta or clipping, which `compare_optimizers` names.",
    )


def _unmoved(updates: Sequence[Weights], failures: list[str], names: Sequence[str]) -> Hint:
    for own, name in zip(updates, names, strict=True):
        still = [weight for weight in failures if not own[weight].any()]
        if still and any(update.any() for update in own.values()):
            return Hint(
                "frozen",
                f"{name} does not move {join_names(still, 6)}. Likely frozen, missing from its "
                "optimizer, or without a gradient.",
            )
    return NO_HINT


def _decay(
    step: Step, updates: Sequence[Weights], failures: list[str], names: Sequence[str]
) -> Hint:
    rates = [_multiple(updates[0][n] - updates[1][n], step.before[0][n]) for n in failures]
    sizes = [step.before[0][name].size for name in failures]
    if None in rates or max(sizes) == 1:
        return NO_HINT
    parts = []
    for side, name in enumerate(names):
        own = {n: abs(x) for n, x in zip(failures, rates, strict=True) if x and (x > 0) == side}
        if own:
            parts.append(
                f"{name} decays {join_names(list(own), 6)} by {max(own.values()):.3g} more"
            )
    return Hint(
        "weight_decay",
        f"The updates differ by a multiple of the weight: {'; '.join(parts)}. Likely weight decay. "
        "A mask by the number of axes takes stacked biases and gains for matrices.",
    )


def _one_factor(
    step: Step,
    loops: Lockstep,
    updates: Sequence[Weights],
    failures: list[str],
    names: Sequence[str],
) -> Hint:
    ours, theirs = (_flat(own, failures) for own in updates)
    excess = _multiple(theirs - ours, ours) if ours.any() else math.inf
    is_whole = len(failures) == sum(updates[0][n].any() or updates[1][n].any() for n in updates[0])
    by_gradients = _gradient_factor(step, loops, 0, failures)
    if not by_gradients and (inverse := _gradient_factor(step, loops, 1, failures)):
        by_gradients = 1 / inverse
    if by_gradients:
        return Hint(
            "gradient_scale",
            f"{names[1]} acts as if all its gradients were {by_gradients:.4g} times {names[0]}'s. "
            "Likely the loss's normalisation, a sum over ranks or microbatches in place of a mean, or "
            "clipping. With this optimizer, so does another "
            + ("learning rate." if excess else "epsilon, if it has one."),
        )
    if excess:
        which = "" if is_whole else f" of {join_names(failures, 6)}"
        return Hint(
            "learning_rate",
            f"At step {step.number}, {names[1]}'s updates{which} are {1 + excess:.6g} times "
            f"{names[0]}'s. Likely the learning rate or its schedule, or clipping.",
        )
    return NO_HINT


def _gradient_factor(step: Step, loops: Lockstep, side: int, failures: list[str]) -> float | None:
    """The factor on this side's gradients that gives the other's step, by the secant method.

    Adam hides such a factor but for its epsilon, so the step is taken again with trial factors.
    """
    target = _flat(step.after[1 - side], failures)

    def residual(log_factor: float) -> Array:
        run = Training(loops.runs[side].trainee, scales=True).after(step.number - 1)
        run.advance(math.exp(log_factor))
        return np.asarray(_flat(loops.alignment.aligned(side, run.weights), failures) - target)

    first = _flat(step.after[side], failures) - target
    (a, at_a), b = (0.0, first), math.log(2)
    with suppress(SideError):
        for _ in range(_MAX_RERUNS):
            if norm(at_b := residual(b)) < _EXPLAINED**2 * norm(first):
                return math.exp(b)
            slope = (at_b - at_a) / (b - a)
            move = float(np.clip(-(slope @ at_b) / (slope @ slope), -2, 2)) if slope.any() else 0.0
            if abs(move) < _EXPLAINED * abs(b):
                return math.exp(b + move) if norm(at_b) < 10 * _EXPLAINED * norm(first) else None
            a, at_a, b = b, at_b, b + move
    return None


def _multiple(values: Array, of: Array) -> float | None:
    """The factor, if `values` are a multiple of `of`."""
    values, of = (finite_or_zero(real_values(np.ascontiguousarray(x * 1.0))) for x in (values, of))
    factor = float(values @ of / (of @ of)) if of.any() else 0.0
    return factor if norm(values - factor * of) < _EXPLAINED * norm(values) else None


def _flat(weights: Weights, names: Iterable[str]) -> Array:
    parts = [real_values(np.ascontiguousarray(weights[name] * 1.0)) for name in names]
    return finite_or_zero(np.concatenate(parts))
