"""One side's run on one set of inputs: its results, and their sensitivity to rounding errors."""

import traceback
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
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
    narrowest,
    widened,
)
from parity._core.inputs import Inputs, jitter, rng_for
from parity._core.pytrees import KeyPath
from parity._core.rounding import Rounding, rounded_to
from parity._core.side import UNCHANGED, Cotangents, Evaluation, Inspection, Mode, Side
from parity._core.tolerance import strict_comparison, update_max_distance
from parity._report import Finding

_DRAWS = (0, 1, 2)
_LARGE_INPUT = 1 << 23  # input elements; each cotangent adds one gradient of that size to every run
_PROBES = 3


class Quantity(NamedTuple):
    """An output, or the gradients of an input."""

    kind: Literal["output", "gradient"]
    path: KeyPath

    def element(self, at: tuple[int, ...]) -> tuple[int, ...]:
        """`at` without the leading axis of a gradient, which indexes the cotangents."""
        return at[1:] if self.kind == "gradient" else at


Results = dict[Quantity, Array]


class SideError(Exception):
    """The function under test raised. It becomes a finding, and never reaches the caller."""

    def __init__(self, side: Side, error: Exception) -> None:
        super().__init__("".join(traceback.format_exception_only(error)).strip())
        self.finding = Finding(kind="exception", where=side.name, message=str(self)[:2000])

    @property
    def summary(self) -> str:
        return str(self).splitlines()[0][:200]


@contextmanager
def raising_side_errors(side: Side) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise SideError(side, error) from error


class Run:
    """A side, run at the highest precision that it accepts, with its own casts widened to that.

    Attributes:
        inputs: The inputs as the side received them.
        is_widened: False if there was nothing to widen, or if the side raises when it is widened.
        casts: The roundings in the unchanged code, if they were widened.
        inspection: What remains in the code as it was run.
        float64_error: The error that kept it from running widened in float64, or "".

    Raises:
        SideError: If it raises at every precision.
    """

    def __init__(self, side: Side, inputs: Inputs, seed: int, widest: Precision = FLOAT64) -> None:
        self.side, self.seed = side, seed
        self.inputs = self._original_inputs = inputs
        self.float64_error = ""
        self.results: Results = {}
        self._is_repeatable = False
        self._sensitivities: dict[Precision, Results] = {}
        first = None if side.has_run else self._warm_up(inputs)
        attempts = [inputs.at(p) for p in (FLOAT64, FLOAT32) if not is_coarser(widest, p)]
        for self.inputs in (*attempts, inputs):
            try:
                self._start(first)
                break
            except SideError as error:
                first, self.float64_error = None, self.float64_error or error.summary
                if self.inputs is inputs:
                    raise

    @property
    def name(self) -> str:
        return self.side.name

    @property
    def outputs(self) -> dict[KeyPath, Array]:
        return {path: array for (kind, path), array in self.results.items() if kind == "output"}

    def mode(self, inputs: Inputs) -> Mode:
        return Mode(widen=inputs.precision) if self.is_widened else UNCHANGED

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
            return _as_results(self.side.evaluate(inputs, drawn, mode or self.mode(inputs)))

    def cotangents(self, outputs: Mapping[KeyPath, Array]) -> list[dict[KeyPath, Array]]:
        large = sum(array.size for array in self.inputs.stored.values()) > _LARGE_INPUT
        return [
            {path: _cotangent(self.seed, draw, path, array) for path, array in outputs.items()}
            for draw in (_DRAWS[-1:] if large else _DRAWS)
        ]

    def inspect(self, inputs: Inputs, mode: Mode) -> Inspection:
        try:
            return self.side.inspect(
                inputs, self.cotangents if self.side.has_backward else None, mode
            )
        except Exception:  # a plain run then shows whether the function itself raises
            return Inspection(is_narrow=True, opaque="code that cannot be traced", failed=True)

    def sensitivity(self, precision: Precision, quantities: Collection[Quantity]) -> Results:
        """How much each element changes when the inputs change by a rounding error of `precision`."""
        known = self._sensitivities.setdefault(precision, {})
        if missing := [quantity for quantity in quantities if quantity not in known]:
            eps = epsilon(precision)
            # Measured slightly away from the inputs, since a jump at a tie is not ill-conditioning.
            centre = inputs_for(self.inputs, missing).jittered(min(256 * eps, 2**-6), self._rng)

            def cotangents(outputs: Mapping[KeyPath, Array]) -> list[dict[KeyPath, Array]]:
                drawn = self.cotangents(outputs)
                return [{p: jitter(a, 2 * eps, self._rng) for p, a in d.items()} for d in drawn]

            known |= self.spread(
                missing,
                lambda: self.evaluate(centre),
                lambda _: self.evaluate(centre.jittered(2 * eps, self._rng), cotangents=cotangents),
            )
        return known

    def spread(
        self,
        quantities: Collection[Quantity],
        centre: Callable[[], Results],
        probe: Callable[[int], Results],
    ) -> Results:
        """Each element's largest distance from the centre's result, over a few probes."""
        spread = {quantity: np.zeros(self.results[quantity].shape) for quantity in quantities}
        with suppress(SideError):  # inputs on the edge of the function's domain
            start = centre()
            for number in range(_PROBES):
                probed = probe(number)
                for quantity, max_change in spread.items():
                    ends = [results.get(quantity, np.empty(0)) for results in (start, probed)]
                    if ends[0].shape == ends[1].shape == max_change.shape:
                        update_max_distance(max_change, *ends)
                del probed, ends
        return spread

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
        for quantity, first in self.results.items():
            error, allowed = np.inf, 0.0
            if quantity in again and again[quantity].shape == first.shape:
                if np.array_equal(first, again[quantity]):
                    continue
                error, allowed, _ = strict_comparison(first, again[quantity], self.inputs.precision)
            if error > allowed:
                return Finding(
                    kind="nondeterministic",
                    where=quantity.path.name,
                    message=f"{self.name} disagrees with itself: two runs on the same inputs "
                    f"give different {quantity.kind}s",
                    error=error,
                    tolerance=allowed,
                    hint="Likely dropout or other randomness, or state that is kept between calls. "
                    "Call `.eval()`, or pass the random numbers in as an input.",
                )
        self._is_repeatable = True
        return None

    def keep_only(self, quantities: Collection[Quantity]) -> None:
        self.results = {quantity: self.results[quantity] for quantity in quantities}
        self._sensitivities.clear()

    def _warm_up(self, inputs: Inputs) -> Results | None:
        """Let the function fill any cache in its usual dtypes. Returns the results if reusable."""
        self.side.has_run, is_float64 = True, inputs.precision == FLOAT64
        with suppress(SideError):
            results = self.evaluate(inputs, gradients=is_float64, mode=UNCHANGED)
            return results if is_float64 and results else None
        return None

    def _start(self, unchanged: Results | None) -> None:
        """Evaluate at `self.inputs`, widened if the code uses a lower precision and still runs."""
        self.is_widened = False
        self.casts: list[Rounding] = []
        self.inspection = self.inspect(self.inputs, UNCHANGED)
        inspected = _take_results(self.inspection)
        # An inspection that repeats the results saves a run.
        self._is_repeatable = _equal(unchanged, inspected)
        if self.inspection.failed and unchanged is None:
            self._require_that_it_runs()
        can_widen = self.side.may_widen and not is_coarser(self.inputs.precision, FLOAT32)
        if self.inspection.is_narrow and can_widen:
            inspected = None
            self._widen()
        if not self.is_widened:
            self.results = unchanged or self.evaluate(self.inputs)
            self._is_repeatable |= _equal(self.results, inspected)

    def _require_that_it_runs(self) -> None:
        """Raise if the unchanged code never runs. Widening would hide a mismatch of dtypes."""
        for precision in (FLOAT64, FLOAT32):
            with suppress(SideError):
                self.evaluate(self._original_inputs.at(precision), mode=UNCHANGED)
                return
        self.evaluate(self._original_inputs, mode=UNCHANGED)

    def _widen(self) -> None:
        wide = Mode(widen=self.inputs.precision)
        remaining = self.inspect(self.inputs, wide)
        if remaining.widening_error:
            self.inspection.widening_error = remaining.widening_error
            self.inspection.lacks_hook = remaining.lacks_hook
            return
        try:
            self.results = _take_results(remaining) or self.evaluate(self.inputs, mode=wide)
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
            self.evaluate(self.inputs.at(FLOAT32), mode=Mode(widen=FLOAT32))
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


def _as_results(evaluation: Evaluation) -> Results:
    return {Quantity("output", path): a for path, a in evaluation.outputs.items()} | {
        Quantity("gradient", path): a for path, a in evaluation.gradients.items()
    }


def _take_results(inspection: Inspection) -> Results | None:
    evaluation, inspection.evaluation = inspection.evaluation, None
    return None if evaluation is None else _as_results(evaluation)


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
