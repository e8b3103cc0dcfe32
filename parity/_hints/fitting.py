"""Fits a torch optimizer's settings, one at a time, so that it matches the other optimizer."""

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
_MAX_SETTINGS = 3
_EXPLAINED = 1e-4  # the fraction of the error that may remain after fitting a setting
_ROUNDING = 1e-12
_COMMON_VALUES = (0.0, 1e-8, 1e-6, 1e-4, 1e-2, 0.1, 0.5, 0.9, 0.99, 0.999, 1e9)
_FLAGS = ("decoupled_weight_decay", "nesterov", "amsgrad", "centered", "maximize")


class _Residual:
    """The residual between the torch optimizer, with overridden settings, and the other side."""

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
            difference = (
                np.concatenate([reached[leaf][:steps].ravel() for leaf in self._leaves]) - target
            )
        except Exception:  # a value that the optimizer rejects explains nothing
            difference = np.full(target.shape, np.nan)
        return np.where(np.isfinite(difference), difference, 1e30) / (norm(target) or 1)


def fit_settings(
    pairs: Sequence[tuple[Run, Run]],
    passing: Sequence[tuple[Run, Run]],
    group: Mapping[str, Any],
    leaves: Sequence[int],
) -> dict[Setting, Any]:
    """Find settings that each remove nearly all of the error in one of the runs, over all its steps.

    Args:
        pairs: The torch run and the other run, with the largest gradients first. Large gradients
            hide an epsilon, so another setting can be fitted before it.
        passing: The runs that agree, and must still agree with the new settings.
        group: The torch optimizer's settings.
        leaves: The parameters that differ.
    """
    found: dict[Setting, Any] = {}
    for pair in pairs:
        difference = _Residual(*pair, leaves)
        if (before := norm(difference(found))) < _ROUNDING or len(found) == _MAX_SETTINGS:
            continue
        before_all_steps = norm(difference(found, None))
        for setting, start in _settings(group):
            if setting in found:
                continue
            value = (
                start
                if isinstance(start, bool)
                else _fit(difference, found, setting, start, before)
            )
            tried = found | {setting: value}
            if _explains(norm(difference(tried)), before) and _explains(
                norm(difference(tried, None)), before_all_steps
            ):
                found = tried
                break
    breaks_passing_run = found and any(
        norm(_Residual(*pair, leaves)(found)) > 1000 * _ROUNDING for pair in passing
    )
    return {} if breaks_passing_run else found


def _explains(after: float, before: float) -> bool:
    return after < max(_EXPLAINED * before, _ROUNDING / 100)


def _settings(group: Mapping[str, Any]) -> Iterator[tuple[Setting, Any]]:
    """Yield each setting with its initial value or, for a flag, its opposite value."""
    for key in _FLAGS:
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
    difference: _Residual, found: dict[Setting, Any], setting: Setting, start: float, before: float
) -> float:
    def residual(value: float) -> Array:
        return np.asarray(difference(found | {setting: float(value)}) / before)

    def scaled(unit: float, x: Array) -> Array:
        return residual(x[0] * unit)

    best = min(
        (start, start / 10, start * 10, *_COMMON_VALUES), key=lambda value: norm(residual(value))
    )
    if norm(residual(best)) > _EXPLAINED**2:
        unit = best or 1e-6
        fit = least_squares(partial(scaled, unit), [best / unit], max_nfev=20, gtol=None)
        best = float(fit.x[0] * unit)
    # The shortest number that does nearly as well is most likely the one that was typed.
    threshold = max(_EXPLAINED / 10, 2 * norm(residual(best)))
    if threshold > 2 * _EXPLAINED:
        return best
    shorter = (float(f"{best:.{digits}g}") for digits in range(1, 12))
    return next((value for value in shorter if norm(residual(value)) <= threshold), best)
