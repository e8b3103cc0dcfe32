"""Tries one sequence that goes past every length that the models name, and bisects it if that fails."""

import math

from parity._core.conventions import is_positions
from parity._core.program import Program
from parity._exploring.example import Sequence
from parity._exploring.limits import Limit, counted_lengths, lengths_in
from parity._exploring.trials import Explorer, Failure, Trial
from parity._pairing.channels import has_channels
from parity._pairing.pair import Pair
from parity._pairing.wiring import is_weight

_USUAL = 128  # the commonest block size of kernels, and so the length to pass if none is named
_PAST = 2  # a limit may be off by one in either direction
_MAX_EDGES = 2  # each costs a compilation, and few models name more lengths

# The budget counts work, and not seconds, so that a verdict is the same on every machine.
_MAX_LENGTH = 2048 + _PAST
_MAX_PRODUCTS = 1 << 35  # weights times tokens: a few seconds on one core
_MAX_ACTIVATIONS = 1 << 29  # numbers computed in a run
_MAX_SCORES = 1 << 24  # elements of one attention matrix, of which a run holds several in float64
_MAX_UNROLLED = 4000  # operations that a Python loop over tokens may add; XLA compiles each


def explore_lengths(explorer: Explorer) -> Failure | None:
    programs = list(filter(None, explorer.programs))
    counted = {size for program in programs for size in counted_lengths(program)}
    counted |= (
        {explorer.example.rows or 0} if explorer.settings.lengths() and not counted else set()
    )
    sequences = explorer.example.sequences(counted, has_channels=has_channels(explorer.pair.left))
    searches = [_Search(explorer, sequence) for sequence in sequences]
    for search in searches:
        if failure := search.run():
            return failure
    if searches:
        best = max(searches, key=lambda search: (search.agreed, search.is_ports_limit))
        explorer.untested += best.untested()
        explorer.largest = best.longest
    return None


class _Search:
    """The search along one sequence.

    Attributes:
        agreed: The greatest length at which the models have agreed.
        obstacle: Why no greater one was compared, if one was wanted.
    """

    def __init__(self, explorer: Explorer, sequence: Sequence) -> None:
        self._explorer, self._sequence, example = explorer, sequence, explorer.example
        self.agreed, self.longest = sequence.length, explorer.largest
        self.obstacle, self.is_ports_limit = "", False
        is_rows = next(iter(sequence.axes.values())) == (0,)
        self._rows = 1 if explorer.takes_one_row or is_rows else example.rows or 1
        self._arrays = (
            example.with_rows(1) if explorer.takes_one_row and not is_rows else example.arrays
        )
        self._tokens = sequence.length * (1 if is_rows else example.rows or 1)
        self._declared = explorer.settings.longest(sequence.length)
        self._limits = explorer.settings.lengths()
        for program in explorer.programs:
            # A number that equals the example's length most likely is that length.
            found = self._limits_in(program, sequence.length)
            self._limits += [limit for limit in found if limit.value != sequence.length]

    def run(self) -> Failure | None:
        old, cap = self._sequence.length, self._cap()
        wanted = [int(limit.value) + _PAST for limit in self._limits]
        length = max(min(_USUAL + _PAST, cap), *(min(x, cap) for x in wanted if x <= cap + 1), old)
        if length == old and old < cap:  # for code that is right only at the example's length
            length = old + 1
        if length == old:
            return None
        trial, step = self._attempt(length), 1
        multiple = min(math.ceil(length / old), cap // old) * old
        may_need_blocks = trial.outcome in ("invalid", "unsupported") and old < multiple != length
        if may_need_blocks and (whole := self._attempt(multiple)).outcome in ("agree", "differ"):
            trial, length, step = whole, multiple, old
        if trial.outcome != "agree":
            length, trial = self._shortest(length, trial, step)
        elif edge := self._failing_edge(length):
            length, trial = edge
        else:
            return None
        trial = self._explorer.confirmed(trial)
        if trial.outcome == "differ":
            # Recorded again, since code may build its mask only once the input is long enough.
            programs = (self._explorer.program(trial.pair, side) for side in (0, 1))
            in_code = (self._limits_in(program, length) for program in programs)
            suspects = [[x for x in side if abs(x.value + 1 - length) <= 1] for side in in_code]
            named = [x for x in self._limits if x.setting and abs(x.value + 1 - length) <= 1]
            note = f"They agree up to {self.agreed} tokens, and differ from {length}."
            if self.agreed > length:
                note = f"They agree on {self.agreed} tokens, but differ on exactly {length}."
            return Failure(trial.pair, note + (f" See {named[0]}." if named else ""), suspects)
        self.is_ports_limit = trial.outcome == "unsupported"
        self.obstacle = (
            f"on {length} the port {trial.reason}"
            if self.is_ports_limit
            else f"the original rejects {length}"
        )
        return None

    def untested(self) -> list[str]:
        missed = [limit for limit in self._limits if limit.value >= self.agreed]
        named = {limit.value: limit for limit in missed[::-1] if limit.setting}
        others = {x.value: x for x in missed if all(abs(x.value - y) > 1 for y in named)}
        stop = f"No input had over {self.agreed} tokens, since {self.obstacle}."
        if listed := [str(limit) for _, limit in sorted((others | named).items())][:3]:
            advice = "Build both models with smaller values, or pass a longer example."
            return [f"{stop} That does not reach {', '.join(listed)}. {advice}"]
        return [f"{stop} Pass a longer example."] * self.is_ports_limit

    def _attempt(self, length: int) -> Trial:
        trial = self._explorer.attempt(self._pair(length))
        if trial.outcome == "agree" and length > self.agreed:
            self.agreed, self.longest = length, dict(trial.pair.variation)
        return trial

    def _pair(self, length: int) -> Pair:
        arrays = self._explorer.example.with_length(self._arrays, self._sequence, length)
        return self._explorer.varied(arrays)

    def _failing_edge(self, longest: int) -> tuple[int, Trial] | None:
        """Code that switches on the whole length may be wrong only at the setting's own value."""
        named = {int(limit.value) for limit in self._limits if limit.setting}
        edges = sorted(x for x in named if self._sequence.length < x < longest)[-_MAX_EDGES:]
        trials = ((edge, self._attempt(edge)) for edge in edges)
        return next(((edge, trial) for edge, trial in trials if trial.outcome == "differ"), None)

    def _shortest(self, high: int, trial: Trial, step: int) -> tuple[int, Trial]:
        """Bisects. The likeliest lengths come first, since each trial costs a compilation."""
        low = self._sequence.length
        edges = {int(limit.value) + past for limit in self._limits for past in (0, 1)}
        while high - low > step:
            likely = sorted(x for x in edges if low < x < high and x % step == 0)
            middle = likely[len(likely) // 2] if likely else (low + high) // 2 // step * step
            if trial.outcome != "differ" and low == self._sequence.length:
                middle = low + step  # most such models are built for one length
            found = self._attempt(middle)
            # A difference is worth more than a shorter input that proves nothing.
            if found.outcome == "differ" or (
                found.outcome != "agree" and trial.outcome != "differ"
            ):
                high, trial = middle, found
            else:
                low = middle
        return high, trial

    def _limits_in(self, program: Program | None, length: int) -> list[Limit]:
        if program is None:
            return []
        sizes = {length, self._declared.value if self._declared else 0}
        given = [n for p, n in program.inputs.items() if not is_weight(p) and is_positions(p.name)]
        return lengths_in(program, sizes, given)

    def _cap(self) -> int:
        """The greatest length that may be tried. It also sets `obstacle`."""
        old, rows = self._sequence.length, self._rows
        caps = [_MAX_LENGTH, _MAX_PRODUCTS / (rows * self._explorer.pair.inputs.size)]
        for side, program in enumerate(self._explorer.programs):
            if program is None:
                continue
            live = program.descendants(n for p, n in program.inputs.items() if not is_weight(p))
            steps = (step for step in program.steps if step.kind == "arithmetic")
            computed = sum(
                math.prod(program.shapes[s.outputs[0]]) for s in steps if s.outputs[0] in live
            )
            caps.append(_MAX_ACTIVATIONS * self._tokens / (rows * max(computed, 1)))
            squares = (math.prod(x) for x in program.shapes if x[-2:] == (old, old) and old > 1)
            heads = max(squares, default=0) / (old * self._tokens)
            caps.append((_MAX_SCORES / (rows * max(heads, 1))) ** 0.5)
            if self._explorer.pair.sides[side].framework == "jax":
                longer = self._explorer.program(self._pair(old + 1), side)
                if longer and (added := _unrolled(longer) - _unrolled(program)) > 0:
                    caps.append(old + _MAX_UNROLLED / added)
        cap, self.obstacle = int(min(caps)), "a longer one would take too long"
        if self._declared and self._declared.value <= cap:
            cap, self.obstacle = int(self._declared.value), f"the model declares {self._declared}"
        return cap


def _unrolled(program: Program) -> int:
    """The number of operations outside the framework's own loops."""
    stacks = (step.source.stack for step in program.steps if step.source.stack)
    return sum(all(frame.file for frame in stack) for stack in stacks)
