"""Traces a wrong derivative to one element of an input, and one of an output."""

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

    def unit(self, arrays: Direction) -> Direction:
        """Arrays like these, with 1 at this element and 0 elsewhere."""
        zeros = np.zeros_like(arrays[self.path])
        zeros[self.at] = 1
        return {self.path: zeros}


def locate(trial: Trial, what: str) -> tuple[KeyPath, Finding]:
    """The input at fault, and a finding that gives one entry of the Jacobian where it can."""
    projection, direction, outcome = trial
    element = _bisect(
        direction, outcome.residual, lambda part: projection.residual(part, outcome.steps)
    )
    way = direction[element.path][element.at]
    move = {path: way * unit for path, unit in element.unit(direction).items()}
    if entry := _jacobian_entry(trial, move, element.residual):
        given, measured, remark = entry[0] / way, entry[1] / way, entry[2]
    else:
        given = projection.slope(move) * way / abs(way) ** 2
        measured = given + element.residual * way / abs(way) ** 2
        remark = ", both under a random upstream gradient"
    error = float(abs(measured - given))
    return element.path, Finding(
        kind="gradient",
        where=element.path.name,
        message=f"{at_element(element.at)}the {what} is {given + 0:.10g} "
        f"but finite differences give {measured + 0:.10g}{remark}",
        error=error,
        # The whole direction's tolerance, in this element's share of the error.
        tolerance=error * outcome.tolerance / abs(outcome.residual),
        index=element.at,
    )


def _jacobian_entry(
    trial: Trial, move: Direction, residual: float
) -> tuple[float, float, str] | None:
    """One output's derivative along `move`, as given and as measured; None if no one shows a fault."""
    projection, cotangent = trial.projection, trial.projection.cotangent
    column = projection.column(move, trial.outcome.steps)
    if not column or any(map(np.iscomplexobj, (*move.values(), *column.values()))):
        return None

    def slopes(part: Direction) -> tuple[float, float]:
        whole = {path: part.get(path, np.zeros_like(array)) for path, array in cotangent.items()}
        measured = sum(float(products(whole[path], column[path]).sum()) for path in whole)
        return projection.slope(move, whole), measured

    output = _bisect(cotangent, residual, lambda part: -float(np.subtract(*slopes(part))))
    given, measured = slopes(output.unit(cotangent))
    # A backward pass that is not linear in its upstream gradient can be right for this one.
    if not 4 * sum(array.size for array in column.values()) * abs(measured - given) > abs(residual):
        return None
    name = output.path.name + (str(list(output.at)) if output.at else "")
    return given, measured, "" if name == "output" else f", for {name}"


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
