"""Traces a wrong derivative to one input element and one output element.

Each halving costs 6 evaluations. If one element's error stands out, that one is found, and otherwise
any of the wrong ones.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from parity._core.differences import Direction, Outcome, Projection, products
from parity._core.pytrees import KeyPath
from parity._report import Finding, at_element


class Trial(NamedTuple):
    projection: Projection
    direction: Direction
    outcome: Outcome

    @property
    def relative_error(self) -> float:
        size = sum(float(np.abs(terms).sum()) for terms in self.projection.terms(self.direction))
        return abs(self.outcome.residual) / size if size else np.inf


class _Element(NamedTuple):
    path: KeyPath
    at: tuple[int, ...]
    residual: float

    def one_hot(self, arrays: Direction) -> Direction:
        """A one-hot array for this element, shaped like its entry in `arrays`."""
        zeros = np.zeros_like(arrays[self.path])
        zeros[self.at] = 1
        return {self.path: zeros}


def locate(trial: Trial, what: str) -> tuple[KeyPath, Finding]:
    """The input whose derivative is wrong, and a finding with one Jacobian entry if possible."""
    projection, direction, outcome = trial
    element = _bisect(
        direction, outcome.residual, lambda part: projection.residual(part, outcome.steps)
    )
    component = direction[element.path][element.at]
    perturbation = {
        path: component * one_hot for path, one_hot in element.one_hot(direction).items()
    }
    if entry := _jacobian_entry(trial, perturbation, element.residual):
        analytic, numerical, remark = entry[0] / component, entry[1] / component, entry[2]
    else:
        analytic = projection.slope(perturbation) * component / abs(component) ** 2
        numerical = analytic + element.residual * component / abs(component) ** 2
        remark = ", both under a random upstream gradient"
    error = float(abs(numerical - analytic))
    return element.path, Finding(
        kind="gradient",
        where=element.path.name,
        message=f"{at_element(element.at)}the {what} is {analytic + 0:.10g} "
        f"but finite differences give {numerical + 0:.10g}{remark}",
        error=error,
        # The tolerance of the whole direction, scaled by this element's share of the error.
        tolerance=error * outcome.tolerance / abs(outcome.residual),
        index=element.at,
    )


def _jacobian_entry(
    trial: Trial, perturbation: Direction, residual: float
) -> tuple[float, float, str] | None:
    """One output's derivative along `perturbation`, analytic and numerical, if one is wrong."""
    projection, cotangent = trial.projection, trial.projection.cotangent
    column = projection.column(perturbation, trial.outcome.steps)
    if not column or any(map(np.iscomplexobj, (*perturbation.values(), *column.values()))):
        return None

    def slopes(part: Direction) -> tuple[float, float]:
        full = {path: part.get(path, np.zeros_like(array)) for path, array in cotangent.items()}
        numerical = sum(float(products(full[path], column[path]).sum()) for path in full)
        return projection.slope(perturbation, full), numerical

    output = _bisect(cotangent, residual, lambda part: -float(np.subtract(*slopes(part))))
    analytic, numerical = slopes(output.one_hot(cotangent))
    # A backward pass that is not linear in its upstream gradient can be right for a one-hot one.
    size = sum(array.size for array in column.values())
    if not 4 * size * abs(numerical - analytic) > abs(residual):
        return None
    name = output.path.name + (str(list(output.at)) if output.at else "")
    return analytic, numerical, "" if name == "output" else f", for {name}"


def _bisect(
    arrays: Direction, residual: float, residual_of: Callable[[Direction], float]
) -> _Element:
    """Halve the set of nonzero elements, keeping the half with the larger error, down to one."""
    sizes = [array.size for array in arrays.values()]
    offsets = dict(zip(arrays, itertools.accumulate(sizes, initial=0), strict=False))

    def only(start: int, stop: int) -> Direction:
        part = {}
        for path, array in arrays.items():
            span = slice(max(start - offsets[path], 0), max(stop - offsets[path], 0))
            if array.flat[span].size:
                part[path] = np.zeros_like(array)
                part[path].flat[span] = array.flat[span]
        return part

    start, stop = 0, sum(sizes)
    while stop - start > 1:
        middle = (start + stop) // 2
        lower = residual_of(only(start, middle))
        if abs(lower) >= abs(residual - lower):
            stop, residual = middle, lower
        else:
            start, residual = middle, residual - lower
    (path,) = only(start, stop)
    at = np.unravel_index(start - offsets[path], arrays[path].shape)
    return _Element(path, tuple(map(int, at)), residual)
