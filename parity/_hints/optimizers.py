"""Hints for two optimizers, read from how their steps differ."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import Array, norm
from parity._core.runs import Run
from parity._hints.functions import from_rewrites
from parity._hints.shapes import common_factor


class Mismatch(NamedTuple):
    """Both sides' runs under each size of gradient, and where they first differ."""

    runs: Mapping[float, tuple[Run, Run]]
    optimizer: Any
    step: int
    magnitude: float
    leaf: int
    gradient_was_missing: bool
    all_leaves_differ: bool

    def updates(self, magnitude: float) -> list[Array]:
        """Torch's and JAX's update of the leaf at the step."""
        paths = map(self._path, self.runs[magnitude])
        return [path[self.step + 1] - path[self.step] for path in paths]

    def weights(self) -> Array:
        """The leaf before the step."""
        return np.asarray(self._path(self.runs[self.magnitude][0])[self.step])

    def _path(self, side: Run) -> Array:
        start, later = (
            list(pytree.values())[self.leaf] for pytree in (side.inputs.arrays, side.outputs)
        )
        return np.vstack([start.ravel(), later.reshape(len(later), -1)])


def from_steps(mismatch: Mismatch) -> str:
    return next(filter(None, (pattern(mismatch) for pattern in _PATTERNS)), "")


def _missing_gradient(mismatch: Mismatch) -> str:
    if not mismatch.gradient_was_missing or mismatch.updates(mismatch.magnitude)[0].any():
        return ""
    return (
        "Likely a parameter without a gradient: torch skips it, while optax takes the zeros as a "
        "gradient and still applies decay and momentum. Give torch zeros too, with "
        "`zero_grad(set_to_none=False)`; or in JAX keep that leaf's old value and state."
    )


def _decay(mismatch: Mismatch) -> str:
    ours, theirs = mismatch.updates(mismatch.magnitude)
    weights = mismatch.weights()
    slope = np.vdot(weights, theirs - ours) / np.vdot(weights, weights)
    if weights.size < 3 or not norm(theirs - ours - slope * weights) < 1e-2 * norm(theirs - ours):
        return ""
    groups = mismatch.optimizer.param_groups
    decay = max(group.get("weight_decay", 0) for group in groups)
    if decay and groups[0].get("decoupled_weight_decay") is False:
        return (
            "The difference is in proportion to the weights, so likely weight decay: this optimizer "
            f"adds it to the gradient. Chain `optax.add_decayed_weights({decay:g})` before plain Adam."
        )
    if len(groups) > 1 or not mismatch.all_leaves_differ:
        return (
            "The difference is in proportion to the weights, so likely weight decay. Check its "
            "value, and that optax's `mask` picks the parameters that torch's groups decay."
        )
    return (
        "The difference is in proportion to the weights, so likely weight decay: AdamW's default "
        f"is 1e-2 in torch and 1e-4 in optax. Pass `weight_decay={decay:g}` to optax."
    )


def _clipping(mismatch: Mismatch) -> str:
    torch, jax = mismatch.runs[mismatch.magnitude]
    return from_rewrites(lambda: torch.evaluate(torch.inputs, gradients=False), jax.results)


def _epsilon_and_rate(mismatch: Mismatch) -> str:
    """Large gradients hide an epsilon and leave a plain factor; small ones show it."""
    settings = mismatch.optimizer.param_groups[0]
    is_rmsprop = "alpha" in settings and "centered" in settings
    large, small = (mismatch.updates(pick(mismatch.runs)) for pick in (max, min))
    factor = common_factor(*large)
    if factor is not None and abs(factor - 1) < 1e-6:
        factor = None
    hints = []
    if factor is not None:
        hints.append(
            f"JAX's update at this step is {factor:.6g} times torch's: likely "
            + (
                f"RMSprop's decay. Pass `decay={settings['alpha']:g}` to optax."
                if is_rmsprop and mismatch.step == 0
                else "the learning rate, or a schedule that is shaped otherwise or one step off."
            )
        )
    left_over = [
        norm((factor or 1) * ours - theirs) / (norm(ours) or 1) for ours, theirs in (large, small)
    ]
    # Inside the root, an epsilon of 1e-8 acts as 1e-4 and all but stops the smallest updates.
    stalled = norm(small[1]) < 0.1 * (factor or 1) * norm(small[0])
    if (
        (stalled or factor is None)
        and "eps" in settings
        and left_over[1] > 1e3 * max(left_over[0], 1e-12)
    ):
        hints.append(
            "The difference grows as the gradients shrink, so likely epsilon: "
            + (
                "RMSprop has it outside the root in torch and inside in optax. Pass `eps_in_sqrt=False`."
                if is_rmsprop and stalled
                else f"torch's is {settings['eps']}. Check its value, and that it is outside the root."
            )
        )
    return " ".join(hints)


_PATTERNS: tuple[Callable[[Mismatch], str], ...] = (
    _missing_gradient,
    _decay,
    _clipping,
    _epsilon_and_rate,
)
