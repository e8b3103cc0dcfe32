"""Finds the submodule at which two modules part, in the forward or the backward pass."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from parity._backends import make_side
from parity._core.accept import Accept
from parity._core.accuracy import find_inaccuracies
from parity._core.arrays import Array, norm
from parity._core.comparison import compare_sides
from parity._core.inputs import Inputs
from parity._core.pytrees import OUTPUT, Labelled
from parity._core.runs import Quantity, Run
from parity._core.side import Framework
from parity._core.tolerance import distance
from parity._models.taps import ROOT, End, Point, Recorder, Visit
from parity._pairing.arrangement import Arrangement, batch_first, channels_last, in_order
from parity._pairing.pair import ModulePair
from parity._report import Measurement

# By whether the pass is the backward one: where a value enters a visit, and where it leaves.
_ENDS: dict[bool, tuple[End, End]] = {False: ("input", "output"), True: ("output", "input")}


class Divergence(NamedTuple):
    """The left model's submodule at fault, and the first point that differs, with each side's values."""

    name: str
    point: Point | None = None
    values: tuple[Array, Array] | None = None
    detail: str = ""


class _ReachedError(Exception):
    """Ends a run once the value that was asked for is there."""


class LayerTrace:
    """One tapped run of both modules: which points they share, and how these are laid out."""

    def __init__(self, pair: ModulePair, seed: int, accept: Accept) -> None:
        self._accept = replace(accept, ignore=())
        self._pair, self._seed = pair, seed
        self._names = pair.layer_names()
        self._tree, self._left_values = self._record(pair.left.framework, pair.run_left, None)
        _, right_values = self._record(pair.right.framework, pair.run_right, self._names)
        shared = [point for point in self._left_values if point in right_values]
        arrangements = {
            p: _arrangement(self._left_values[p], right_values[p], pair) for p in shared
        }
        self._arrangements = {p: found for p, found in arrangements.items() if found is not None}
        self._misshapen = {point for point in shared if point not in self._arrangements}
        self._paired = {point.visit for point in shared} | {ROOT}

    @property
    def seen(self) -> set[str]:
        """The left submodules whose counterparts could be watched."""
        return {visit.name for visit in self._paired}

    def forward(self, *, accuracy: bool = False) -> tuple[Divergence | None, list[Measurement]]:
        """Compare the values at every point or, with `accuracy`, each side's loss of digits there."""

        def left_fn(args: Labelled, weights: Labelled) -> dict[Point, Any]:
            self._pair.run_left(args, weights, recorder := Recorder())
            return {point: recorder.values[point] for point in self._arrangements}

        def right_fn(args: Labelled, weights: Labelled) -> dict[Point, Any]:
            self._pair.run_right(args, weights, recorder := Recorder(self._names))
            return {
                p: layout.to_left(recorder.values[p]) for p, layout in self._arrangements.items()
            }

        return self._trace(
            left_fn, right_fn, self._pair.inputs.varying(()), backward=False, accuracy=accuracy
        )

    def backward(self, *, accuracy: bool = False) -> tuple[Divergence | None, list[Measurement]]:
        """Compare the gradient at every point, by adding a zero there and differentiating in it."""

        def left_fn(args: Labelled, weights: Labelled, shifts: dict[Point, Any]) -> Labelled:
            return self._pair.run_left(args, weights, Recorder(shifts=shifts))

        def right_fn(args: Labelled, weights: Labelled, shifts: dict[Point, Any]) -> Labelled:
            shifts = {
                point: self._arrangements[point].to_right(zero) for point, zero in shifts.items()
            }
            return self._pair.run_right(args, weights, Recorder(self._names, shifts))

        precision = self._pair.inputs.precision
        zeros = {
            p: np.zeros(layout.left_shape, precision) for p, layout in self._arrangements.items()
        }
        inputs = self._pair.inputs_with(zeros)
        inputs = inputs.varying(
            path for path in inputs.variables if isinstance(path.keys[-1], Point)
        )
        return self._trace(left_fn, right_fn, inputs, backward=True, accuracy=accuracy)

    def _record(
        self, framework: Framework, call: Callable[..., Any], names: Mapping[str, str] | None
    ) -> tuple[dict[Visit, Visit], dict[Point, Array]]:
        tree: dict[Visit, Visit] = {}

        def fn(args: Labelled, weights: Labelled) -> dict[Point, Any]:
            call(args, weights, recorder := Recorder(names))
            tree.update(recorder.parents)
            return recorder.values

        side = replace(make_side(fn, framework), has_run=True)
        run = Run(side, self._pair.inputs.varying(()), self._seed)
        values: dict[Any, Array] = {path.keys[0]: array for path, array in run.outputs.items()}
        return tree, values

    def _trace(
        self, left_fn: Any, right_fn: Any, inputs: Inputs, *, backward: bool, accuracy: bool
    ) -> tuple[Divergence | None, list[Measurement]]:
        sides = self._pair.sides(left_fn, right_fn)
        judgement = compare_sides(
            *sides, inputs, seed=self._seed, accept=self._accept, accuracy=False
        ).judgement
        if judgement is None:
            return None, []
        quantities: dict[Any, Quantity] = {
            q.path.keys[-1]: q for q in judgement.gaps if isinstance(q.path.keys[-1], Point)
        }
        failures = (
            find_inaccuracies(judgement.pair, inputs, judgement.gaps, self._accept)
            if accuracy
            else judgement.failures
        )
        differing = {point for point, quantity in quantities.items() if quantity in failures}
        divergence = self._descend(
            ROOT, differing if backward else differing | self._misshapen, backward
        )
        if divergence and divergence.point in quantities:
            left, right = (run.results[quantities[divergence.point]] for run in judgement.pair)
            divergence = divergence._replace(values=(left, right))

        points = [p for p in quantities if p.end == _ENDS[backward][1]]
        layers = [
            judgement.gaps[quantities[point]].measurement(
                quantities[point].kind, _label(point.visit)
            )
            for point in (reversed(points) if backward else points)
        ]
        return divergence, layers

    def _descend(
        self, visit: Visit, differing: Collection[Point], backward: bool
    ) -> Divergence | None:
        """Go into the first child that turns an equal value into another; else blame `visit` itself.

        A child whose own result agrees is never entered, however its insides are arranged.
        """
        before, after = _ENDS[backward]
        children = [c for c in self._tree if c in self._paired and self._parent(c) == visit]
        if backward:
            children.reverse()
        point = Point(visit, after)
        for child in children:
            result = Point(child, after)
            if result in self._arrangements and result not in differing:
                continue
            if Point(child, before) in differing:
                point = Point(child, before)
                break
            if found := self._descend(child, differing, backward):
                return found
        if point not in differing:
            return None
        if bridge := self._bridge(point, differing, backward):
            return Divergence(bridge.name, point)
        if not children:
            return Divergence(visit.name, point)
        past_all = point.visit == visit
        neighbour = _label(children[-1] if past_all else point.visit)
        when = "after" if past_all != backward else "before"
        return Divergence(visit.name, point, detail=f"in its own code, {when} it calls {neighbour}")

    def _parent(self, visit: Visit) -> Visit:
        parent = self._tree[visit]
        return parent if parent in self._paired else self._parent(parent)

    def _bridge(self, point: Point, differing: Collection[Point], backward: bool) -> Visit | None:
        """A layer that the right model has as a plain function, if it alone leads from a good point here."""
        values = self._left_values
        good = [values[p] for p in self._arrangements if p not in differing]
        for visit in self._tree.keys() - self._paired - set(self._tree.values()):
            start, end = (values.get(Point(visit, end)) for end in _ENDS[backward])
            if start is None or end is None or np.array_equal(start, end):
                continue
            if np.array_equal(end, values[point]) and any(
                np.array_equal(start, value) for value in good
            ):
                return visit
        return None


def value_at(pair: ModulePair, point: Point, run: Run) -> Callable[[], dict[Point, Array]]:
    """A call that runs the left model as far as `point`, in the way of its `run`."""

    def up_to_point(args: Labelled, weights: Labelled) -> Any:
        recorder = Recorder()

        def tap(*call: Any) -> Any:
            if point in recorder.values:
                raise _ReachedError
            return recorder(*call)

        with suppress(_ReachedError):
            pair.run_left(args, weights, tap)
        return recorder.values[point]

    side = make_side(up_to_point, run.side.framework)
    inputs = run.inputs.varying(())
    return lambda: {point: side.evaluate(inputs, None, run.mode(inputs)).outputs[OUTPUT]}


def _label(visit: Visit) -> str:
    return (visit.name or "(whole module)") + (
        f" (call {visit.occurrence + 1})" if visit.occurrence else ""
    )


def _arrangement(ours: Array, theirs: Array, pair: ModulePair) -> Arrangement | None:
    """The layout of their values, if any has the right shape: the model's, or a clearly closer one."""
    usual = channels_last(ours.ndim) if pair.moves_inputs else in_order(ours.ndim)
    orders = [usual, in_order(ours.ndim), channels_last(ours.ndim), batch_first(ours.ndim)]

    if pair.left.framework == pair.right.framework:
        orders = orders[:1]

    def misfit(option: Arrangement) -> float:
        return norm(distance(ours, option.to_left(theirs))) * (1 if option.axes == usual else 2)

    options = [Arrangement(ours.shape, axes, theirs.shape) for axes in orders]
    return min((option for option in options if option.fits), key=misfit, default=None)
