"""Compares a pair's outputs on one variation, and tells a fault from an input that proves nothing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from parity._core.arrays import Array, is_constant, max_abs
from parity._core.comparison import compare_runs
from parity._core.conventions import is_positions
from parity._core.errors import SideError
from parity._core.inputs import Inputs
from parity._core.program import Program
from parity._core.pytrees import KeyPath
from parity._core.runs import Quantity, Results, Run
from parity._core.side import UNCHANGED
from parity._core.tolerance import distance
from parity._exploring.example import Arrays, Example
from parity._exploring.limits import Limit, Settings
from parity._pairing.pair import Pair
from parity._pairing.wiring import is_weight
from parity._report import Report

_ARTEFACT = 16  # how much closer the unchanged sides must be, for widening to be the cause


class Trial(NamedTuple):
    """With "invalid" the original rejects the inputs. With "unsupported" the port does `reason`."""

    outcome: Literal["agree", "differ", "invalid", "unsupported"]
    pair: Pair
    reason: str = ""
    runs: Sequence[Run] = ()
    failures: Sequence[Quantity] = ()


class Failure(NamedTuple):
    """The pair on the variation that differs, what matters in it, and each side's limits to blame."""

    pair: Pair
    note: str
    suspects: Sequence[Sequence[Limit]] = ((), ())


class Explorer:
    """What the stages share. `runs` are the two sides' on the example.

    Attributes:
        takes_one_row: Whether the models agreed on a batch of one row.
        largest: The largest batch that agreed, or the longest sequence once that has been tried.
    """

    def __init__(self, pair: Pair, runs: tuple[Run, Run]) -> None:
        self.pair, self._runs = pair, runs
        self.given = {p: x for p, x in pair.inputs.stored.items() if not is_weight(p)}
        self.example = Example(self.given, pair.accept.only_at, pair.seed)
        self.settings = Settings([pair.left, pair.right])
        self.takes_one_row = self.example.rows == 1
        self.largest = self.example.arrays
        self.untested: list[str] = []

    @cached_property
    def programs(self) -> list[Program | None]:
        return [self.program(self.pair, side) for side in (0, 1)]

    def program(self, pair: Pair, side: int) -> Program | None:
        """One side's forward pass on the pair's inputs, or None if it cannot be recorded."""
        inputs = self.inputs(pair, side)
        with suppress(Exception):
            return pair.sides[side].program(inputs, self._runs[side].mode(inputs))
        return None

    def inputs(self, pair: Pair, side: int) -> Inputs:
        return pair.inputs.varying(()).at(self._runs[side].inputs.precision)

    def varied(self, arrays: Arrays, only_at: Array | None = None) -> Pair:
        return self.pair.with_inputs(arrays, replace(self.pair.accept, only_at=only_at))

    def run(self, pair: Pair, side: int) -> Run:
        return Run(pair.sides[side], pair.inputs.varying(()), pair.seed, self._runs[side].setup)

    def attempt(self, pair: Pair) -> Trial:
        original, runs = int(pair.is_reversed), {}
        for side in original, 1 - original:
            try:
                runs[side] = self.run(pair, side)
            except SideError as error:
                return _rejected(pair, side, f"raises ({error.summary[:100]})")
            if side == original and not self._stays_finite(runs[side], side):
                return Trial("invalid", pair)
        both, report = (runs[0], runs[1]), Report(title="")
        inputs = pair.inputs.varying(())
        comparison = compare_runs(both, inputs, report, accept=pair.accept, accuracy=False)
        if comparison.compared is None:
            return Trial("unsupported", pair, "keeps the example's shapes")
        if not comparison.failures:
            return Trial("agree", pair)
        if ignored := self._closed_over:
            return Trial("unsupported", pair, f"does not read {ignored[0].name}, but holds its own")
        return Trial("differ", pair, "", comparison.runs or (), comparison.failures)

    def confirmed(self, trial: Trial) -> Trial:
        """The last checks of a difference, which cost a compilation each."""
        if trial.outcome != "differ":
            return trial
        for side, (run, example) in enumerate(zip(trial.runs, self._runs, strict=True)):
            if _is_out_of_bounds(run) and not _is_out_of_bounds(example):
                return _rejected(trial.pair, side, "reads past the end of a table")
        if any(run.is_widened for run in trial.runs):
            with suppress(SideError):
                inputs = next(trial.pair.inputs.varying(()).as_meant())
                own = [run.evaluate(inputs, gradients=False, mode=UNCHANGED) for run in trial.runs]
                wide = [run.results for run in trial.runs]
                if all(_ARTEFACT * _gap(own, q) < _gap(wide, q) < np.inf for q in trial.failures):
                    return Trial("unsupported", trial.pair, "differs, but only once it is widened")
        return trial

    def _stays_finite(self, run: Run, side: int) -> bool:
        before = self._runs[side].outputs
        were_finite = (p for p in run.outputs if p in before and np.isfinite(before[p]).all())
        return all(np.isfinite(run.outputs[path]).all() for path in were_finite)

    @cached_property
    def _closed_over(self) -> list[KeyPath]:
        """The arguments that only the original reads. The port agreed, so it must hold a copy of them.

        A mask of ones or the usual positions are what it would use in any case.
        """
        read = []
        for program in self.programs[:: -1 if self.pair.is_reversed else 1]:
            if program is None:
                return []
            used = program.ancestors(program.outputs.values())
            read.append({path for path, node in program.inputs.items() if node in used})
        return [
            path
            for path, array in self.given.items()
            if path in read[0] - read[1] and not (is_constant(array) or is_positions(path.name))
        ]


def _rejected(pair: Pair, side: int, reason: str) -> Trial:
    return Trial("invalid" if side == pair.is_reversed else "unsupported", pair, reason)


def _is_out_of_bounds(run: Run) -> bool:
    return run.side.reads_out_of_bounds(run.inputs, run.mode(run.inputs))


def _gap(results: Sequence[Results], quantity: Quantity) -> float:
    errors = distance(results[0][quantity], results[1][quantity])
    return max_abs(errors) if np.isfinite(errors).all() else np.inf
