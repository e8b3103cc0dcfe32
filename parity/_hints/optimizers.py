"""Hints for two optimizers. Each is given only if it explains the difference."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array, norm
from parity._core.runs import Run
from parity._core.training_loop import EPS_IN_ROOT, LR_FACTOR, Plan
from parity._hints.functions import from_rewrites
from parity._hints.hint import NO_HINT, Hint, rendered
from parity._hints.patterns import format_factor

_OPTAX_NAMES = {("betas", 0): "b1", ("betas", 1): "b2", ("alpha", None): "decay"}
_SAME_IN_OPTAX = ("eps", "rho", "momentum", "initial_accumulator_value", "nesterov", "centered")
_COUPLED_DECAY = ("SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax")
_PROPORTIONAL_STEPS = 4


class Mismatch(NamedTuple):
    """Where two optimizers differ.

    Attributes:
        pairs: The runs that differ, with the largest gradients first. Any torch run is on the left.
        passing: The runs that agree.
        first: The pair that differs at the earliest step.
        row: That step, as an index into the plan.
        leaves: The parameters that differ, starting with the one that differs first.
        kind: The class name of the left optimizer, if it is in torch.
        group: Its settings for the first of those parameters.
    """

    pairs: Sequence[tuple[Run, Run]]
    passing: Sequence[tuple[Run, Run]]
    first: tuple[Run, Run]
    plan: Plan
    row: int
    leaves: Sequence[int]
    kind: str
    group: Mapping[str, Any]


def from_steps(mismatch: Mismatch) -> Hint:
    ours, theirs = mismatch.first
    sides = ours.side, theirs.side
    return (
        rendered([_missing_gradient(mismatch)], *sides)
        or rendered(_fitted_settings(mismatch), *sides)
        or from_rewrites(ours, theirs, lambda: ours.evaluate(ours.inputs), theirs.results)
        or rendered([_step_size(mismatch)], *sides)
    )


def _updates(run: Run, leaf: int) -> Array:
    """One parameter's updates, with one row for each step."""
    start, later = (list(arrays.values())[leaf] for arrays in (run.inputs.stored, run.outputs))
    return np.diff(np.vstack([start.ravel(), later.reshape(len(later), -1)]), axis=0)


def _missing_gradient(mismatch: Mismatch) -> Hint:
    leaf, row = mismatch.leaves[0], mismatch.row
    if not mismatch.plan.absent[row, leaf] or _updates(mismatch.first[0], leaf)[row].any():
        return NO_HINT
    return Hint(
        "missing_gradient",
        "Likely a parameter without a gradient: $ours skips it, while $theirs still updates it.",
        "optax treats zeros as a gradient, and applies decay and momentum. Either give torch zeros "
        "too, with `zero_grad(set_to_none=False)`, or keep that leaf's old value and state in JAX.",
    )


def _fitted_settings(mismatch: Mismatch) -> list[Hint]:
    if not mismatch.group:
        return []
    from parity._hints.fitting import FITTED_STEPS, fit_settings  # imports torch

    if mismatch.row >= FITTED_STEPS:  # a wrong constant would show in the first steps
        return []
    found = fit_settings(mismatch.pairs, mismatch.passing, mismatch.group, mismatch.leaves)
    return [_setting_hint(mismatch, *setting, value) for setting, value in found.items()]


def _setting_hint(mismatch: Mismatch, key: str, position: int | None, theirs: Any) -> Hint:
    group = mismatch.group
    if key == LR_FACTOR:
        text = f"Likely the learning rate: $theirs acts as if it were {theirs:.9g} times $ours's."
        return Hint("learning_rate", text)
    if key == EPS_IN_ROOT:
        return Hint(
            "epsilon",
            f"Likely epsilon: $ours adds {group['eps']:g} outside the square root, and $theirs adds "
            f"{theirs:g} inside it.",
            "Pass `eps_in_sqrt=False`." if "alpha" in group else "",
        )
    if key == "decoupled_weight_decay":
        coupled, decoupled = ("$ours", "$theirs") if theirs else ("$theirs", "$ours")
        return Hint(
            "weight_decay",
            f"Likely the kind of weight decay: {coupled} adds it to the gradient, and {decoupled} "
            "subtracts it from the weights (decoupled decay).",
            _decay_fix(mismatch) if theirs else "Use `optax.adamw`.",
        )
    if key == "momentum_decay" and theirs > 1e3:
        return Hint(
            "momentum",
            "Likely NAdam's momentum schedule: $ours raises its momentum from half of beta1 according "
            "to `momentum_decay`, and $theirs keeps it at beta1.",
        )
    ours = group[key] if position is None else group[key][position]
    name = f"`{key}`" if position is None else f"`{key}[{position}]`"
    name = f"beta{position + 1} ({name})" if key == "betas" and position is not None else name
    in_optax = _OPTAX_NAMES.get((key, position), key if key in _SAME_IN_OPTAX else "")
    in_optax = "beta" if (mismatch.kind, key) == ("Muon", "momentum") else in_optax
    fix = f"Pass `{in_optax}={ours}` to optax." if in_optax else ""
    return Hint(
        {"eps": "epsilon"}.get(key, key),
        f"Likely {name}: it is {ours} in $ours, and $theirs acts as if it were {theirs}.",
        _decay_fix(mismatch) if key == "weight_decay" else fix,
    )


def _decay_fix(mismatch: Mismatch) -> str:
    decay = mismatch.group["weight_decay"]
    if len(mismatch.leaves) < mismatch.plan.absent.shape[1]:
        return "Only some parameters differ: check that optax's `mask` selects those that torch decays."
    is_coupled = mismatch.kind in _COUPLED_DECAY
    if decay and (is_coupled or mismatch.group.get("decoupled_weight_decay") is False):
        return f"Chain `optax.add_decayed_weights({decay:g})` before an optimizer without decay."
    return f"Pass `weight_decay={decay:g}` to optax."


def _step_size(mismatch: Mismatch) -> Hint:
    """If the updates have the same direction over several steps, only the learning rate differs."""
    ours, theirs = (
        np.hstack([_updates(run, leaf) for leaf in mismatch.leaves]) for run in mismatch.first
    )
    # The first difference can be too close to rounding error to show a direction.
    differences = np.abs(theirs - ours).max(1)
    row = int(np.argmax(differences >= min(1e-11, differences.max())))
    ours, theirs = (updates[row : row + _PROPORTIONAL_STEPS] for updates in (ours, theirs))
    factors = (ours * theirs).sum(1) / np.maximum((ours * ours).sum(1), np.finfo(float).tiny)
    if ours.shape[1] < 3 or not norm(theirs - factors[:, None] * ours) < 1e-2 * norm(theirs - ours):
        return NO_HINT
    if mismatch.passing and abs(factors[0] - 1) > 1e-3:  # a learning rate would show in every run
        return NO_HINT
    return Hint(
        "learning_rate",
        f"$theirs's update at step {mismatch.plan.steps[row] + 1} is {format_factor(factors[0])} times "
        "$ours's, in the same direction. Likely the learning rate differs, for instance because a "
        "schedule has another shape or is off by one step.",
    )
