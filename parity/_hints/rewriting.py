"""Applies each known pitfall to the torch side, and keeps those that reproduce the other's results."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch.overrides import TorchFunctionMode

from parity._core.arrays import Array
from parity._core.tolerance import relative_error
from parity._hints.hint import Hint
from parity._hints.pitfalls import PITFALLS, Call

_SITES_TRIED_ALONE = 6  # the last ones, which are nearest to the mismatch
_MAX_PITFALLS = 3
_IMPROVEMENT = 8  # a pitfall is reported only if it reduces the error by this factor
_EXPLAINED = 1e-9  # a rewrite that leaves this fraction of the error ends the search
_ROUNDING = 1e-13  # a relative error that needs no explanation


class _Choice(NamedTuple):
    hint: Hint
    site: int | None  # the index of the call to rewrite, or None for all calls


class _Rewriter(TorchFunctionMode):
    def __init__(self, chosen: list[_Choice]) -> None:
        self._chosen = chosen
        self.sites: list[list[Hint]] = []

    def __torch_function__(self, fn: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(fn, tuple(args), kwargs or {})
        pitfall = PITFALLS.get(getattr(fn, "__name__", ""))
        if pitfall and (rewrites := dict(pitfall(call))):
            for hint, site in self._chosen:
                if hint in rewrites and site in (None, len(self.sites)):
                    call = rewrites[hint](call)
            self.sites.append(list(rewrites))
        return call.run()


def find_pitfalls(
    run: Callable[[], Mapping[Any, Array]], target: Mapping[Any, Array]
) -> list[Hint]:
    """The hints of the fewest rewrites that remove most of the error, the largest effect first."""

    def error_with(rewriter: _Rewriter) -> float:
        try:
            with rewriter:
                results = run()
            return sum(relative_error(results[key], array) for key, array in target.items())
        except Exception:  # a rewrite that does not fit the function explains nothing
            return np.inf

    error = error_with(trace := _Rewriter([]))
    hints = dict.fromkeys(hint for site in reversed(trace.sites) for hint in site)
    choices = [_Choice(hint, None) for hint in hints]
    for site, options in reversed(list(enumerate(trace.sites))[-_SITES_TRIED_ALONE:]):
        shared = [hint for hint in options if sum(hint in other for other in trace.sites) > 1]
        choices += [_Choice(hint, site) for hint in shared]

    # Two pitfalls of similar size each halve the error, so a small gain is followed but not trusted.
    chosen: list[_Choice] = []
    trusted, trusted_error = 0, error
    while len(chosen) < _MAX_PITFALLS and error > _ROUNDING:
        errors = {}
        for choice in choices:
            errors[choice] = error_with(_Rewriter([*chosen, choice]))
            if errors[choice] < max(_EXPLAINED * trusted_error, _ROUNDING):
                break
        best = min(errors, key=errors.__getitem__, default=None)
        if best is None or not errors[best] < 0.9 * error:
            break
        chosen.append(best)
        choices.remove(best)
        error = errors[best]
        if error < trusted_error / _IMPROVEMENT:
            trusted, trusted_error = len(chosen), error
    return list(dict.fromkeys(choice.hint for choice in chosen[:trusted]))
