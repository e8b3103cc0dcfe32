"""One side's run on one set of inputs: its results, and their sensitivity to rounding errors.

The sensitivity is an element's largest change over up to three runs whose inputs and cotangents are
perturbed by a rounding error. It is measured slightly away from the inputs, so that a jump at a tie is
not mistaken for ill-conditioning.

A side that raises in float64 is tried in float32, and then in the dtypes that it was given. So is one
that hands out a raw pointer, if widening changes its results by over 25%.
"""

import copy
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    epsilon,
    is_coarser,
    is_float8,
    max_abs,
    narrowest,
    widened,
)
from parity._core.errors import SideError, raising_side_errors
from parity._core.inputs import Inputs, jitter, rng_for
from parity._core.pytrees import KeyPath
from parity._core.rounding import Rounding, rounded_to
from parity._core.side import UNCHANGED, Cotangents, Evaluation, Inspection, Mode, Side, is_layer
from parity._core.tolerance import (
    is_reordering,
    relative_error,
    strict_comparison,
    update_max_distance,
)
from parity._report import Finding

_DRAWS = (0, 1, 2)
_GARBAGE = 0.25  # a relative error that no rounding explains
_PROBES = 3  # one probe may leave an element unmoved by chance, and three seldom do


class Quantity(NamedTuple):
    """An output, the gradients of an input, or an activation that was recorded on the way."""

    kind: Literal["output", "gradient", "layer"]
    path: KeyPath

    def element(self, at: tuple[int, ...]) -> tuple[int, ...]:
        """`at` without the leading axis of a gradient, which indexes the cotangents."""
        return at[1:] if self.kind == "gradient" else at


Results = dict[Quantity, Array]


class Setup(NamedTuple):
    """How a side turned out to run best. A later run on other values starts from it."""

    precision: Precision
    is_widened: bool
    casts: list[Rounding]
    float64_error: str


class Run:
    """A side, run at the highest precision that it accepts, with its own casts widened to that.

    Attributes:
        given: The inputs in the dtypes of real use.
        inputs: The inputs as the side received them.
        is_widened: False if there was nothing to widen, or if the side raises when it is widened.
        casts: The roundings in the unchanged code, if they were widened.
        inspection: What remains in the code as it was run.
        float64_error: The error that kept it from running widened in float64, or "".

    Raises:
        SideError: If it raises at every precision.
    """

    def __init__(self, side: Side, inputs: Inputs, seed: int, setup: Setup | None = None) -> None:
        self.side, self.seed = side, seed
        self.inputs = self.given = inputs
        self.float64_error = ""
        self.casts: list[Rounding] = []
        self.results: Results = {}
        self._is_repeatable = False
        self._rearrange: Callable[[Results], Results] = dict
        first = None if side.has_run else self._warm_up(inputs)
        if setup and self._resume(setup):
            return
        attempts = [inputs.at(FLOAT64), inputs.at(FLOAT32)]
        attempts += [] if any(attempt is inputs for attempt in attempts) else [inputs]
        errors = {}
        for self.inputs in attempts:
            try:
                self._start(first)
                if self._misreads_memory():
                    side.may_widen = False
                    self._start(first)
                if self._misreads_memory():
                    raise SideError(side, TypeError("it hands raw memory to code outside torch"))
                return
            except SideError as error:
                errors[self.inputs is inputs] = error
                self.float64_error = self.float64_error or error.summary
        raise errors[True]

    @property
    def setup(self) -> Setup:
        return Setup(self.inputs.precision, self.is_widened, self.casts, self.float64_error)

    def at(self, inputs: Inputs) -> "Run":
        """A run of the same side, in the same way, on other inputs."""
        return Run(self.side, inputs, self.seed, self.setup).rearranged(self._rearrange)

    def rearranged(self, rearrange: Callable[[Results], Results]) -> "Run":
        """The same run, with `rearrange` applied to these results and to all later ones."""
        run = copy.copy(self)
        run.results, run._rearrange = rearrange(self.results), rearrange
        return run

    @property
    def name(self) -> str:
        return self.side.name

    @property
    def outputs(self) -> dict[KeyPath, Array]:
        return {path: array for (kind, path), array in self.results.items() if kind == "output"}

    def mode(self, inputs: Inputs) -> Mode:
        return self._widened_to(inputs.precision) if self.is_widened else UNCHANGED

    def evaluate(
        self,
        inputs: Inputs,
        *,
        gradients: bool = True,
        cotangents: Cotangents | None = None,
        mode: Mode | None = None,
    ) -> Results:
        """The results at other inputs. By default it uses this run's cotangents and mode."""
        with raising_side_errors(self.side):
            drawn = (
                (cotangents or self.cotangents) if gradients and self.side.has_backward else None
            )
            evaluation = self.side.evaluate(inputs, drawn, mode or self.mode(inputs))
        return self._rearrange(_as_results(evaluation, self.side))

    def cotangents(self, outputs: Mapping[KeyPath, Array]) -> list[dict[KeyPath, Array]]:
        return [
            {p: self.side.masked(_cotangent(self.seed, draw, p, x)) for p, x in outputs.items()}
            for draw in (_DRAWS[-1:] if self.inputs.is_large else _DRAWS)
        ]

    def inspect(self, inputs: Inputs, mode: Mode) -> Inspection:
        try:
            found = self.side.inspect(
                inputs, self.cotangents if self.side.has_backward else None, mode
            )
        except (Exception, SystemExit):  # a plain run then shows whether the function itself raises
            return Inspection(is_narrow=True, opaque="code that cannot be traced", failed=True)
        if not self.side.widens_float8:
            found.roundings = [one for one in found.roundings if not is_float8(one.precision)]
        return found

    def sensitivities(
        self, precision: Precision, quantities: Collection[Quantity]
    ) -> Iterator[Results]:
        """How much each element changes when the inputs change by a rounding error of `precision`."""
        eps = epsilon(precision)
        # Measured slightly away from the inputs, since a jump at a tie is not ill-conditioning.
        centre = inputs_for(self.inputs, quantities).jittered(min(256 * eps, 2**-6), self._rng)

        def cotangents(outputs: Mapping[KeyPath, Array]) -> list[dict[KeyPath, Array]]:
            drawn = self.cotangents(outputs)
            return [{p: jitter(a, 2 * eps, self._rng) for p, a in d.items()} for d in drawn]

        return self.spreads(
            quantities,
            lambda: self.evaluate(centre),
            lambda _: self.evaluate(centre.jittered(2 * eps, self._rng), cotangents=cotangents),
        )

    def spreads(
        self,
        quantities: Collection[Quantity],
        centre: Callable[[], Results],
        probe: Callable[[int], Results],
    ) -> Iterator[Results]:
        """Each element's largest distance from the centre's result, after each of a few probes.

        It only grows, so a caller may stop as soon as it explains a difference.
        """
        spread = {quantity: np.zeros(self.results[quantity].shape) for quantity in quantities}
        repeated = set[Quantity]()
        try:
            start = {q: array for q, array in centre().items() if q in spread}
            for number in range(_PROBES):
                probed = probe(number)
                for quantity, max_change in spread.items():
                    ends = start.get(quantity, np.empty(0)), probed.pop(quantity, np.empty(0))
                    if ends[0].shape == ends[1].shape == max_change.shape:
                        update_max_distance(max_change, *ends)
                del probed
                if loose := [q for q in self._far_moved(spread) if q not in repeated]:
                    repeated.update(loose)
                    # Stale memory also changes from run to run, and is no conditioning.
                    again = centre()
                    for quantity in loose:
                        if not is_reordering(start[quantity], again[quantity], self.precision):
                            spread[quantity][...] = 0
                            del start[quantity]
                yield spread
        except SideError:  # inputs on the edge of the function's domain
            yield spread

    def _far_moved(self, spread: Results) -> list[Quantity]:
        bound = epsilon(self.inputs.precision) ** 0.5
        return [q for q, x in spread.items() if max_abs(x) > bound * max_abs(self.results[q])]

    @cached_property
    def limit(self) -> Rounding | None:
        """The coarsest rounding that could not be widened, if it is coarser than the inputs."""
        found = self.inspection.roundings
        if self.inspection.opaque:
            # If the inputs use every digit and a result does not, the code rounded it.
            full = self.inputs.jittered(2**-20, self._rng)
            found = self.inspect(full, self.mode(full)).roundings
            with suppress(SideError):
                for quantity, array in self.evaluate(full).items():
                    if quantity.kind == "output" and (rounded := rounded_to(array, computed=True)):
                        found.append(Rounding(rounded, self.inspection.opaque))
        return coarsest(found, self.inputs.precision)

    @property
    def precision(self) -> Precision:
        """The precision that the results can be expected to have."""
        return narrowest(self.inputs.precision, self.limit.precision if self.limit else FLOAT64)

    def check_determinism(self) -> Finding | None:
        """A finding if a second run on the same inputs gives different results."""
        if self._is_repeatable:
            return None
        again = self.evaluate(self.inputs)
        for quantity, first in (item for item in self.results.items() if item[0].kind != "layer"):
            error, allowed = np.inf, 0.0
            if quantity in again and again[quantity].shape == first.shape:
                if np.array_equal(first, again[quantity]):
                    continue
                error, allowed, _ = strict_comparison(first, again[quantity], self.inputs.precision)
            if error > allowed and not (
                quantity in again and is_reordering(first, again[quantity], self.precision)
            ):
                return Finding(
                    kind="nondeterministic",
                    where=quantity.path.name,
                    message=f"{self.name} disagrees with itself: two runs on the same inputs "
                    f"give different {quantity.kind}s",
                    error=error,
                    tolerance=allowed,
                    cause="randomness",
                    hint="Likely dropout or other randomness, or state that is kept between calls. "
                    "Call `.eval()`, or pass the random numbers in as an input.",
                )
        self._is_repeatable = True
        return None

    def _warm_up(self, inputs: Inputs) -> Results | None:
        """Returns the results if they are in float64, where they can stand for a repeated run."""
        is_float64 = inputs.precision == FLOAT64
        with suppress(Exception, SystemExit), ExitStack() as stack:
            stack.callback(setattr, self.side, "has_run", True)
            evaluation = self.side.warm_up(
                inputs, self.cotangents if is_float64 and self.side.has_backward else None
            )
            return _as_results(evaluation, self.side) if evaluation and is_float64 else None
        return None

    def _resume(self, setup: Setup) -> bool:
        """Evaluate as an earlier run did. Returns False if that does not suit these inputs."""
        _, self.is_widened, self.casts, self.float64_error = setup
        self.inputs = self.given.at(setup.precision)
        found = self.inspection = self.inspect(self.inputs, self.mode(self.inputs))
        inspected = _take_results(found, self.side)
        if found.failed or found.widening_error or (found.is_narrow and not self.is_widened):
            return False
        with suppress(SideError):
            is_usable = inspected and (self.is_widened or not found.is_compiled)
            self.results = (is_usable and inspected) or self.evaluate(self.inputs)
            # A large model has shown that it repeats itself, and a second run would cost seconds.
            self._is_repeatable = self.inputs.is_large
        return bool(self.results)

    def _start(self, first: Results | None) -> None:
        """Evaluate at `self.inputs`, widened if the code uses a lower precision and still runs."""
        self.is_widened = False
        self.casts = []
        self.inspection = self.inspect(self.inputs, UNCHANGED)
        inspected = _take_results(self.inspection, self.side)
        if self.inspection.failed:
            self._require_that_it_runs()
        can_widen = self.side.may_widen and not is_coarser(self.inputs.precision, FLOAT32)
        if self.inspection.is_narrow and can_widen:
            inspected = None if self.inputs.is_large else inspected
            self._widen()
        if not self.is_widened:
            self.results = (
                first if first and _equal(first, inspected) else self.evaluate(self.inputs)
            )
        self._is_repeatable = _equal(self.results, inspected)

    def _require_that_it_runs(self) -> None:
        """Raise if the unchanged code never runs. Widening would hide a mismatch of dtypes."""
        given = self.given
        for inputs in given.at(FLOAT64), given.at(FLOAT32), *given.as_meant():
            with suppress(SideError):
                self.evaluate(inputs, mode=UNCHANGED)
                return
        self.evaluate(given, mode=UNCHANGED)

    def _misreads_memory(self) -> bool:
        """Whether code that gets a raw pointer gives other results than in its usual dtypes."""
        is_as_given = self.inputs is self.given and not self.is_widened
        if is_as_given or not self.inspection.exports_memory:
            return False
        with suppress(SideError):
            usual = self.evaluate(self.given, mode=UNCHANGED)
            return any(relative_error(self.results[q], x) > _GARBAGE for q, x in usual.items())
        return False

    def _widened_to(self, precision: Precision) -> Mode:
        return Mode(widen=precision, widens_float8=self.side.widens_float8)

    def _widen(self) -> None:
        wide = self._widened_to(self.inputs.precision)
        remaining = self.inspect(self.inputs, wide)
        if remaining.widening_error:
            self.inspection.widening_error = remaining.widening_error
            self.inspection.lacks_hook = remaining.lacks_hook
            return
        try:
            self.results = _take_results(remaining, self.side) or self.evaluate(
                self.inputs, mode=wide
            )
        except SideError as error:
            self.float64_error = self.float64_error or error.summary
            if self.inputs.precision == FLOAT64 and self._widens_to_float32():
                raise
        else:
            self.is_widened, self.casts = True, self.inspection.roundings
            self.inspection = remaining

    def _widens_to_float32(self) -> bool:
        """Whether code that cannot run in float64 can have its 16-bit types widened to float32."""
        if coarsest(self.inspection.roundings, FLOAT32) is None:
            return False
        with suppress(SideError):
            self.evaluate(self.inputs.at(FLOAT32), mode=self._widened_to(FLOAT32))
            return True
        return False

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(self.name.encode())])


def coarsest(roundings: Iterable[Rounding], precision: Precision) -> Rounding | None:
    """The first rounding of the lowest precision, if that is lower than `precision`."""
    coarse = [rounding for rounding in roundings if is_coarser(rounding.precision, precision)]
    return max(coarse, key=lambda rounding: epsilon(rounding.precision), default=None)


def inputs_for(inputs: Inputs, quantities: Iterable[Quantity]) -> Inputs:
    """The same inputs, with only the variables whose gradients are in `quantities`."""
    return inputs.varying(path for kind, path in quantities if kind == "gradient")


def _as_results(evaluation: Evaluation, side: Side) -> Results:
    outputs, gradients = evaluation
    outputs = {path: side.masked(array) for path, array in outputs.items()}
    results = {Quantity("layer" if is_layer(p) else "output", p): a for p, a in outputs.items()}
    return results | {Quantity("gradient", path): a for path, a in gradients.items()}


def _take_results(inspection: Inspection, side: Side) -> Results | None:
    evaluation, inspection.evaluation = inspection.evaluation, None
    return None if evaluation is None else _as_results(evaluation, side)


def _equal(first: Results | None, second: Results | None) -> bool:
    if first is None or second is None or first.keys() != second.keys():
        return False
    return all(np.array_equal(first[quantity], second[quantity]) for quantity in first)


def _cotangent(seed: int, draw: int, path: KeyPath, output: Array) -> Array:
    """Random values of magnitude 1/2 to 2, with so few bits that they are exact in every dtype."""
    if draw == 0 and output.ndim == 0:  # so that a scalar loss gets its ordinary gradient
        return np.ones_like(widened(output))
    rng = rng_for(path, seed, draw)

    def sample() -> Array:
        return np.asarray(
            rng.integers(64, 256, output.shape) * rng.choice((-1, 1), output.shape) / 128
        )

    return np.asarray(sample() + 1j * sample()) if output.dtype.kind == "c" else sample()
