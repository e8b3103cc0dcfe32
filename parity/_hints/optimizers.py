"""Hints for two optimizers, read from how their steps differ."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from parity._arrays import Array, norm
from parity._hints import from_rewrites
from parity._hints.shapes import common_factor
from parity._witness import Witness


class Evidence(NamedTuple):
    """Both sides' runs under each size of gradient, and where they first differ."""

    runs: Mapping[float, tuple[Witness, Witness]]
    optimizer: Any
    step: int
    magnitude: float
    leaf: int
    gradient_was_missing: bool

    def updates(self, magnitude: float) -> list[Array]:
        """Torch's and JAX's update of the leaf at the step."""
        paths = map(self._path, self.runs[magnitude])
        return [path[self.step + 1] - path[self.step] for path in paths]

    def weights(self) -> Array:
        """The leaf before the step."""
        return np.asarray(self._path(self.runs[self.magnitude][0])[self.step])

    def _path(self, side: Witness) -> Array:
        start, later = (
            list(nest.values())[self.leaf] for nest in (side.inputs.arrays, side.outputs)
        )
        return np.vstack([start.ravel(), later.reshape(len(later), -1)])


def from_steps(evidence: Evidence) -> str:
    return next(filter(None, (pattern(evidence) for pattern in _PATTERNS)), "")


def _missing_gradient(evidence: Evidence) -> str:
    if not evidence.gradient_was_missing or evidence.updates(evidence.magnitude)[0].any():
        return ""
    return (
        "Likely a parameter without a gradient: torch skips it, while optax takes the zeros as a "
        "gradient and still applies decay and momentum. Give torch zeros too, with "
        "`zero_grad(set_to_none=False)`; or in JAX keep that leaf's old value and state."
    )


def _decay(evidence: Evidence) -> str:
    ours, theirs = evidence.updates(evidence.magnitude)
    weights = evidence.weights()
    slope = np.vdot(weights, theirs - ours) / np.vdot(weights, weights)
    if weights.size < 3 or not norm(theirs - ours - slope * weights) < 1e-2 * norm(theirs - ours):
        return ""
    decays = sorted({group.get("weight_decay", 0) for group in evidence.optimizer.param_groups})
    return (
        "The difference is in proportion to the weights, so likely weight decay: AdamW's default is "
        f"1e-2 in torch and 1e-4 in optax. Pass `weight_decay={decays[-1]:g}` to optax"
        + (", with a `mask` for torch's groups." if len(decays) > 1 else ".")
    )


def _clipping(evidence: Evidence) -> str:
    torch, jax = evidence.runs[evidence.magnitude]
    return from_rewrites(lambda: torch.run(torch.inputs, gradients=False), jax.results)


def _epsilon_and_rate(evidence: Evidence) -> str:
    """Large gradients hide an epsilon and leave a plain factor; small ones show it."""
    settings = evidence.optimizer.param_groups[0]
    is_rmsprop = "alpha" in settings and "centered" in settings
    large, small = (evidence.updates(pick(evidence.runs)) for pick in (max, min))
    factor = common_factor(*large)
    if factor is not None and abs(factor - 1) < 1e-6:
        factor = None
    hints = []
    if factor is not None:
        hints.append(
            f"JAX's update at this step is {factor:.6g} times torch's: likely "
            + (
                f"RMSprop's decay. Pass `decay={settings['alpha']:g}` to optax."
                if is_rmsprop and evidence.step == 0
                else "the learning rate, or a schedule that is shaped otherwise or one step off."
            )
        )
    left_over = [
        norm((factor or 1) * ours - theirs) / (norm(ours) or 1) for ours, theirs in (large, small)
    ]
    if "eps" in settings and left_over[1] > 1e3 * max(left_over[0], 1e-12):
        hints.append(
            "The difference grows as the gradients shrink, so likely epsilon: "
            + (
                "RMSprop has it outside the root in torch and inside in optax. Pass `eps_in_sqrt=False`."
                if is_rmsprop
                else f"torch's is {settings['eps']}. Check its value, and that it is outside the root."
            )
        )
    return " ".join(hints)


_PATTERNS: tuple[Callable[[Evidence], str], ...] = (
    _missing_gradient,
    _decay,
    _clipping,
    _epsilon_and_rate,
)
