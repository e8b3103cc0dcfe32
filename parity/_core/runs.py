"""One side's run at one point: its results, and how far rounding errors move them."""

import traceback
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from parity._core.arrays import (
    FLOAT32,
    FLOAT64,
    Array,
    Precision,
    epsilon,
    finite_or_zero,
    has_fractions,
    is_inexact,
    narrowest,
    precision_of,
    widened,
)
from parity._core.inputs import Inputs, jitter
from parity._core.pytrees import KeyPath
from parity._core.side import Narrowing, Side
from parity._core.tolerance import distance, strict_gap
from parity._report import Finding

_DRAWS = (0, 1, 2)
_LARGE = 1 << 23  # inputs; each cotangent costs a copy of them in every run that is kept
_PROBES = 3


class Quantity(NamedTuple):
    """An output, or the gradients of an input."""

    kind: Literal["output", "gradient"]
    path: KeyPath

    def element(self, at: tuple[int, ...]) -> tuple[int, ...]:
        """`at` without the axis that counts cotangents."""
        return at[1:] if self.kind == "gradient" else at


Results = dict[Quantity, Array]


class SideError(Exception):
    """The function under test raised. This becomes a finding, never the caller's exception."""

    def __init__(self, side: Side, error: Exception) -> None:
        super().__init__("".join(traceback.format_exception_only(error)).strip())
        message = str(self)[:2000]
        self.finding = Finding(kind="exception", where=side.name, message=message)


class Run:
    """A side, run at the widest precision that it accepts.

    Raises:
        SideError: If it runs at none.
    """

    def __init__(self, side: Side, inputs: Inputs, seed: int) -> None:
        self.side, self.seed = side, seed
        self.refusal = ""
        self._sensitivities: dict[Precision, Results] = {}
        for precision in (FLOAT64, FLOAT32, None):
            self.inputs = inputs if precision is None else inputs.at(precision)
            try:
                self.results = self.evaluate(self.inputs)
                break
            except SideError as error:
                self.refusal = self.refusal or str(error).splitlines()[0]
                if precision is None:
                    raise

    @property
    def name(self) -> str:
        return self.side.name

    @property
    def outputs(self) -> dict[KeyPath, Array]:
        return {path: array for (kind, path), array in self.results.items() if kind == "output"}

    def evaluate(
        self, inputs: Inputs, *, gradients: bool = True, perturbation: float = 0.0
    ) -> Results:
        """Evaluate at `inputs`, with the cotangents moved by up to `perturbation` of themselves."""

        def cotangents(outputs: Mapping[KeyPath, Array]) -> list[dict[KeyPath, Array]]:
            drawn = self.cotangents(outputs)
            if not perturbation:
                return drawn
            return [
                {p: jitter(a, perturbation, self._rng) for p, a in one.items()} for one in drawn
            ]

        try:
            evaluation = self.side.evaluate(inputs, cotangents if gradients else None)
        except Exception as error:
            raise SideError(self.side, error) from error
        return {Quantity("output", path): a for path, a in evaluation.outputs.items()} | {
            Quantity("gradient", path): a for path, a in evaluation.gradients.items()
        }

    def cotangents(self, outputs: Mapping[KeyPath, Array]) -> list[dict[KeyPath, Array]]:
        """Seeded by each output's path, so the order of a side's outputs does not matter."""
        large = sum(array.size for array in self.inputs.arrays.values()) > _LARGE
        return [
            {path: _cotangent(self.seed, draw, path, array) for path, array in outputs.items()}
            for draw in (_DRAWS[-1:] if large else _DRAWS)
        ]

    def sensitivity(self, precision: Precision, quantities: Collection[Quantity]) -> Results:
        """How far each element moves when the inputs move by a rounding error of `precision`."""
        known = self._sensitivities.setdefault(precision, {})
        moved = {q: np.zeros(self.results[q].shape) for q in quantities if q not in known}
        if moved:
            eps = epsilon(precision)
            # Measured a hair away from the inputs: a jump at a tie is not ill-conditioning.
            centre = inputs_for(self.inputs, moved).jittered(min(256 * eps, 2**-6), self._rng)
            with suppress(SideError):  # inputs on the edge of the function's domain
                start = self.evaluate(centre)
                for _ in range(_PROBES):
                    probe = self.evaluate(centre.jittered(2 * eps, self._rng), perturbation=2 * eps)
                    for quantity, most in moved.items():
                        ends = [run.get(quantity, np.empty(0)) for run in (start, probe)]
                        if ends[0].shape == ends[1].shape == most.shape:
                            np.maximum(most, finite_or_zero(distance(*ends)), out=most)
                    del probe
            known |= moved
        return known

    @cached_property
    def narrowing(self) -> Narrowing | None:
        """The coarsest rounding inside the side, if it is coarser than its inputs."""
        found = self.side.rounded_constants + self.narrow_outputs()
        with suppress(Exception):  # a function that cannot be traced is judged by its outputs
            found = self.side.narrowings(self.inputs, self.cotangents) + found
        coarse = [n for n in found if epsilon(n.precision) > epsilon(self.inputs.precision)]
        return max(coarse, key=lambda narrowing: epsilon(narrowing.precision), default=None)

    def narrow_outputs(self) -> list[Narrowing]:
        """Outputs that hold fractions at less than the inputs' precision."""
        return [
            Narrowing(precision_of(array), path.name)
            for path, array in self.outputs.items()
            if is_inexact(array)
            and epsilon(precision_of(array)) > epsilon(self.inputs.precision)
            and has_fractions(array)
        ]

    def precision(self, *, look_inside: bool) -> Precision:
        """The precision that the results can be held to. Looking inside costs a traced run."""
        narrowing = self.narrowing if look_inside or self.narrow_outputs() else None
        return narrowest(self.inputs.precision, narrowing.precision if narrowing else FLOAT64)

    def precision_notes(self, judged_at: Precision) -> list[str]:
        """Why this side could not be judged at float64, if it is a reason."""
        notes = []
        if self.refusal:
            notes.append(
                f"{self.name} cannot run in float64 ({self.refusal}), so faults under about 1e-5 "
                "may pass. If it holds float32 weights, widen them or use compare_modules."
            )
        if judged_at != self.inputs.precision and (narrowing := self.narrowing):
            notes.append(
                f"{self.name} narrows to {narrowing.precision} inside ({narrowing.operation})."
            )
        return notes

    def self_disagreement(self) -> Finding | None:
        """A finding if a second run at the same inputs gives other results."""
        again = self.evaluate(self.inputs)
        for quantity, first in self.results.items():
            error, allowed = np.inf, 0.0
            if quantity in again and again[quantity].shape == first.shape:
                if np.array_equal(first, again[quantity]):
                    continue
                error, allowed, _ = strict_gap(first, again[quantity], self.inputs.precision)
            if error > allowed:
                return Finding(
                    kind="nondeterministic",
                    where=quantity.path.name,
                    message=f"{self.name} disagrees with itself: two runs on the same inputs "
                    f"give different {quantity.kind}s",
                    error=error,
                    tolerance=allowed,
                    hint="Likely dropout or other randomness left on, or state kept between calls. "
                    "Call .eval(), or pass the random numbers in as an input.",
                )
        return None

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(self.name.encode())])


def inputs_for(inputs: Inputs, quantities: Iterable[Quantity]) -> Inputs:
    """The same inputs, with no more gradients taken than `quantities` hold."""
    return inputs.varying(path for kind, path in quantities if kind == "gradient")


def _cotangent(seed: int, draw: int, path: KeyPath, output: Array) -> Array:
    """Values of either sign between 1/2 and 2, with so few bits that every dtype holds them."""
    if draw == 0 and output.ndim == 0:  # so a loss's gradient is reported as the user knows it
        return np.ones_like(widened(output))
    rng = np.random.default_rng([seed, draw, zlib.crc32(repr(path.keys).encode())])

    def sample() -> Array:
        return np.asarray(
            rng.integers(64, 256, output.shape) * rng.choice((-1, 1), output.shape) / 128
        )

    return np.asarray(sample() + 1j * sample()) if output.dtype.kind == "c" else sample()
