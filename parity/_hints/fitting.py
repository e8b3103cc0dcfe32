"""Finds the settings with which a torch optimizer does what the other one does, one at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from parity._backends.torch_loop import Setting, TorchLoop
from parity._core.arrays import Array, norm
from parity._core.runs import Run
from parity._core.training_loop import EPS_IN_ROOT, LR_FACTOR

FITTED_STEPS = 10
_MOST_SETTINGS = 3
_EXPLAINED = 1e-4  # the share of the gap that a setting may leave
_ROUNDING = 1e-12
_USUAL = (0.0, 1e-8, 1e-6, 1e-4, 1e-2, 0.1, 0.5, 0.9, 0.99, 0.999, 1e9)
_SWITCHES = ("decoupled_weight_decay", "nesterov", "amsgrad", "centered", "maximize")


class _Gap:
    """Between the torch optimizer under other settings and the other side, in some leaves."""

    def __init__(self, ours: Run, theirs: Run, leaves: Sequence[int]) -> None:
        self._ours, self._leaves = ours, leaves
        self._target = list(theirs.outputs.values())

    def __call__(self, overrides: Mapping[Setting, Any], steps: int | None = FITTED_STEPS) -> Array:
        inputs, loop = self._ours.inputs, self._ours.side.fn
        assert isinstance(loop, TorchLoop)
        shortened = {p: inputs.array(p)[:steps] for p in inputs.stored if p.keys[0] == 1}
        side = replace(self._ours.side, fn=replace(loop, overrides=overrides))
        target = np.concatenate([self._target[leaf][:steps].ravel() for leaf in self._leaves])
        try:
            evaluation = side.evaluate(inputs.updated(shortened), None, self._ours.mode(inputs))
            reached = list(evaluation.outputs.values())
            gap = np.concatenate([reached[leaf][:steps].ravel() for leaf in self._leaves]) - target
        except Exception:  # a value that the optimizer cannot take explains nothing
            gap = np.full(target.shape, np.nan)
        return np.where(np.isfinite(gap), gap, 1e30) / (norm(target) or 1)


def fit_settings(
    pairs: Sequence[tuple[Run, Run]],
    passing: Sequence[tuple[Run, Run]],
    group: Mapping[str, Any],
    leaves: Sequence[int],
) -> dict[Setting, Any]:
    """Each setting removes nearly all of the gap in one of the runs, over all its steps.

    Args:
        pairs: The torch run and the other one, under the largest gradients first. Those hide an
            epsilon, so that a second setting can be found beside it.
        passing: The runs that agree, and must go on agreeing.
        group: The torch optimizer's settings.
        leaves: The parameters that differ.
    """
    found: dict[Setting, Any] = {}
    for pair in pairs:
        gap = _Gap(*pair, leaves)
        if (before := norm(gap(found))) < _ROUNDING or len(found) == _MOST_SETTINGS:
            continue
        whole = norm(gap(found, None))
        for setting, start in _settings(group):
            if setting in found:
                continue
            value = start if isinstance(start, bool) else _fit(gap, found, setting, start, before)
            tried = found | {setting: value}
            if _explains(norm(gap(tried)), before) and _explains(norm(gap(tried, None)), whole):
                found = tried
                break
    spoils = found and any(norm(_Gap(*pair, leaves)(found)) > 1000 * _ROUNDING for pair in passing)
    return {} if spoils else found


def _explains(after: float, before: float) -> bool:
    return after < max(_EXPLAINED * before, _ROUNDING / 100)


def _settings(group: Mapping[str, Any]) -> Iterator[tuple[Setting, Any]]:
    """Each with its value to start from or, for a switch, its other value."""
    for key in _SWITCHES:
        if isinstance(group.get(key), bool):
            yield Setting(key), not group[key]
    yield Setting(LR_FACTOR), 1.0
    for key, value in group.items():
        parts = enumerate(value) if isinstance(value, tuple) else [(None, value)]
        for position, part in parts:
            if key not in ("lr", "initial_lr") and type(part) in (float, int):
                yield Setting(key, position), float(part)
    if isinstance(group.get("eps"), float):
        yield Setting(EPS_IN_ROOT), group["eps"]


def _fit(
    gap: _Gap, found: dict[Setting, Any], setting: Setting, start: float, before: float
) -> float:
    def residual(value: float) -> Array:
        return np.asarray(gap(found | {setting: float(value)}) / before)

    def scaled(unit: float, x: Array) -> Array:
        return residual(x[0] * unit)

    best = min((start, start / 10, start * 10, *_USUAL), key=lambda value: norm(residual(value)))
    if norm(residual(best)) > _EXPLAINED**2:
        unit = best or 1e-6
        fit = least_squares(partial(scaled, unit), [best / unit], max_nfev=20, gtol=None)
        best = float(fit.x[0] * unit)
    # The shortest number that does nearly as well is most likely the one that was typed.
    enough = max(_EXPLAINED / 10, 2 * norm(residual(best)))
    if enough > 2 * _EXPLAINED:
        return best
    shorter = (float(f"{best:.{digits}g}") for digits in range(1, 12))
    return next((value for value in shorter if norm(residual(value)) <= enough), best)
