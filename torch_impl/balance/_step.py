"""One balanced step, from each loss's own gradient or from that of their weighted sum."""

import itertools
import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_impl.balance._combiners import combine
from torch_impl.balance._features import FeatureGradients
from torch_impl.balance._geometry import Geometry, Matrix, norms
from torch_impl.balance._gradients import Combined, ParameterGradients
from torch_impl.balance._objective import Losses, Objective
from torch_impl.balance._parameters import ParameterLayout
from torch_impl.balance._ranks import Ranks
from torch_impl.balance._report import build_report, by_term
from torch_impl.balance._schedules import schedule
from torch_impl.balance._weightings import record_step, update_weights
from twinspec.balance import (
    BalancerBase,
    BalanceReport,
    BalancerState,
    Fixed,
    Observation,
    non_finite_step_error,
    raise_if_non_finite,
)


class Request(NamedTuple):
    """The checked arguments of a call."""

    step: int
    update: bool
    layout: ParameterLayout
    ranks: Ranks
    features: list[Tensor] | None
    scaler: torch.amp.GradScaler | None


class Accumulated(NamedTuple):
    """The sums over a step's micro-batches so far. `summed`, if present, is the step's gradient.

    `per_loss` has a row for each term that its schedule lets in, absent or not.
    """

    request: Request
    raw: list[float]
    shares: list[float]  # of the ranks that have each term; until the last, of this one alone
    per_loss: ParameterGradients | FeatureGradients | None
    summed: ParameterGradients | None
    new_state: BalancerState | None  # Holds the weights that `summed` used.


class Outcome(NamedTuple):
    gradient: Combined
    state: BalancerState
    report: BalanceReport


class Step:
    """Reads a balancer's settings and state, and changes neither."""

    def __init__(
        self, settings: BalancerBase, state: BalancerState, losses: Losses, request: Request
    ) -> None:
        self._settings, self._state, self._request = settings, state, request
        self._weighting = settings.weighting if request.update else Fixed()
        self._scheduled = schedule(settings.terms, request.step, None if request.update else state)
        self.objective = Objective(losses, settings.terms, self._scheduled.active, request.scaler)

    def accumulate(
        self,
        earlier: Accumulated | None,
        *,
        last: bool,
        diagnostics: bool,
        keep_graph: bool = False,
    ) -> Accumulated:
        """Adds this micro-batch to the earlier ones and, if it is the last, averages over the ranks."""
        _, _, layout, ranks, _, scaler = self._request
        self._check_sharded_ranks()
        if earlier:
            takes_summed, takes_per_loss = earlier.summed is not None, earlier.per_loss is not None
        else:
            takes_summed = self._can_sum_first(last)
            takes_per_loss = diagnostics or not takes_summed
        raw, shares = self._losses_so_far(earlier, last)
        current = self._observe(raw, shares)
        if last or ranks.size == 1:  # one rank raising alone would leave the others waiting
            pairs = zip(current.active, current.losses, strict=True)
            non_finite = [is_active and not math.isfinite(loss) for is_active, loss in pairs]
            raise_if_non_finite("loss", self._settings.terms, non_finite)
        per_loss = self._per_loss(keep_graph or takes_summed) if takes_per_loss else None
        summed = new_state = None
        if takes_summed:
            new_state = update_weights(self._weighting, self._state, current)
            weights = zip(new_state.weights, shares, strict=True)
            target = self.objective.summed([weight / (share or 1) for weight, share in weights])
            # The graph is kept, so that a gradient that is not finite can be traced to its term.
            summed = ParameterGradients.of([target], layout, ranks, keep_graph=True)
        accumulated = Accumulated(
            self._request,
            raw,
            shares,
            _add_micro_batch(per_loss, earlier and earlier.per_loss, last),
            _add_micro_batch(summed, earlier and earlier.summed, last),
            new_state,
        )
        if not last and ranks.size == 1 and scaler is None:
            result: Any = accumulated.summed or accumulated.per_loss
            if not all(result.geometry().finite):
                raise self._non_finite_error(accumulated.per_loss)
        return accumulated

    def resolve(self, accumulated: Accumulated) -> Outcome:
        _, raw, shares, per_loss, summed, new_state = accumulated
        per_loss = per_loss and self._of_present_terms(per_loss, shares)
        current, geometry = self._observe(raw, shares), per_loss.geometry() if per_loss else None
        if summed and new_state:
            gradient = Combined(summed.rows[0], summed.reached)
        elif geometry and all(geometry.finite):
            gradient, new_state = self._combine(per_loss, self._unscaled(geometry.gram), current)
        else:
            return self._overflowed(accumulated, current, None, None)
        if any(current.active) and not any(gradient.reached):
            warnings.warn(
                "no active loss depends on a parameter of model, so there is no gradient; "
                "are the losses detached, computed under no_grad, or from another model?",
                stacklevel=3,
            )
        if not self._is_representable(gradient):
            return self._overflowed(accumulated, current, gradient, new_state)
        state = self._state
        if self._request.update and (any(current.active) or not any(current.absent)):
            state = record_step(state, new_state, current)
        reported = state._replace(weights=new_state.weights)
        return Outcome(gradient, state, self._report(current, accumulated, reported, geometry))

    def _can_sum_first(self, last: bool) -> bool:
        """Whether one backward pass will do, which needs the weights at the first micro-batch."""
        if self._settings.combiner != "sum" or self._weighting.reads_gradients(self._request.step):
            return False
        pairs = zip(self._scheduled.active, self.objective.given, strict=True)
        lacks_a_term = any(is_active and not is_given for is_active, is_given in pairs)
        more_to_come, lacks_a_term = self._request.ranks.max([not last, lacks_a_term])
        return not (more_to_come and (lacks_a_term or self._weighting.reads_losses))

    def _check_sharded_ranks(self) -> None:
        """FSDP2 communicates in each backward pass, so a rank that skipped one would hang the rest."""
        if self._request.layout.sharded:
            ranks, terms = self._request.ranks, self._settings.terms
            counts = zip(
                terms, self._scheduled.active, ranks.sum(self.objective.given), strict=True
            )
            if uneven := [t.name for t, is_active, n in counts if is_active and 0 < n < ranks.size]:
                raise ValueError(
                    f"the loss {uneven[0]!r} is None on some ranks only, but under FSDP2 all must "
                    "differentiate the same losses; divide its sum by the count over all ranks, "
                    "and give None only if that is 0"
                )

    def _losses_so_far(
        self, earlier: Accumulated | None, last: bool
    ) -> tuple[list[float], list[float]]:
        """Returns the raw losses, 0 where there is none, and `Accumulated.shares`."""
        raw, has = self.objective.values(), list(map(float, self.objective.given))
        if earlier:
            raw = [new + old for new, old in zip(raw, earlier.raw, strict=True)]
            has = list(map(max, has, earlier.shares))
        if not last:
            return raw, has
        ranks = self._request.ranks
        totals, counts = ranks.sum([raw, has])
        means = [total / (count or 1) for total, count in zip(totals, counts, strict=True)]
        return means, [count / ranks.size for count in counts]

    def _observe(self, raw: list[float], shares: list[float]) -> Observation:
        settings, (_, base, scheduled) = self._settings, self._scheduled
        losses = [x / t.scale for x, t in zip(_or_nan(raw, shares), settings.terms, strict=True)]
        active = [on and share > 0 for on, share in zip(scheduled, shares, strict=True)]
        absent = [on and not share for on, share in zip(scheduled, shares, strict=True)]
        step = self._request.step
        return Observation(settings.seed, step, settings.main, active, absent, base, losses)

    def _of_present_terms(self, per_loss: Any, shares: list[float]) -> Any:
        """Drops the absent terms' rows, and makes each other a mean over the ranks that have it."""
        by_row = list(itertools.compress(shares, self._scheduled.active))
        if all(share == 1 for share in by_row):
            return per_loss
        return per_loss.selected({row: 1 / share for row, share in enumerate(by_row) if share})

    def _per_loss(self, keep_graph: bool) -> ParameterGradients | FeatureGradients:
        _, _, layout, ranks, features, _ = self._request
        targets = self.objective.per_loss()
        if features is None:
            return ParameterGradients.of(targets, layout, ranks, keep_graph)
        return FeatureGradients.of(targets, features, layout, ranks, keep_graph)

    def _combine(
        self, per_loss: Any, gram: Matrix, current: Observation
    ) -> tuple[Combined, BalancerState]:
        if self._weighting.reads_gradients(current.step):
            current = current._replace(norms=by_term(norms(gram), current.active))
            if self._weighting.reads_magnitudes and gram:
                max_abs, means = (by_term(x, current.active) for x in per_loss.magnitudes())
                current = current._replace(max_abs=max_abs, means=means)
        new_state = update_weights(self._weighting, self._state, current)
        weights = [
            w for w, is_active in zip(new_state.weights, current.active, strict=True) if is_active
        ]
        factors = combine(
            self._settings.combiner, gram, weights, current, self._request.layout.dtype
        )
        return per_loss.combined(factors, weights), new_state

    def _unscaled(self, gram: Matrix) -> Matrix:
        if not (scaler := self._request.scaler):
            return gram
        squared_scale = scaler.get_scale() ** 2
        return [[dot / squared_scale for dot in row] for row in gram]

    def _is_representable(self, gradient: Combined) -> bool:
        layout, ranks = self._request.layout, self._request.ranks
        overflows = [not layout.is_representable(gradient.flat)]
        return not (ranks.max(overflows) if layout.sharded else overflows)[0]

    def _overflowed(
        self,
        accumulated: Accumulated,
        current: Observation,
        gradient: Combined | None,
        weighted: BalancerState | None,
    ) -> Outcome:
        """A scaler must see the overflow, so as to skip the step. Without one it is an error."""
        per_loss: Any = accumulated.per_loss
        if self._request.scaler is None:
            raise self._non_finite_error(per_loss)
        ones = [1.0] * sum(self._scheduled.active)
        if weighted is None:  # no weights could be computed, so the last update's are reported
            last = current.active, self._state.weights or current.base, current.base
            held = [on * (old if old > 0 else base) for on, old, base in zip(*last, strict=True)]
            weighted = self._state._replace(weights=held)
        report = self._report(current, accumulated, weighted, None)
        return Outcome(gradient or per_loss.combined(ones, ones), self._state, report)

    def _non_finite_error(
        self, per_loss: ParameterGradients | FeatureGradients | None
    ) -> ValueError:
        finite = (per_loss or self._per_loss(keep_graph=True).averaged()).geometry().finite
        non_finite = by_term([not x for x in finite], self._scheduled.active)
        raise_if_non_finite("gradient", self._settings.terms, map(bool, non_finite))
        return non_finite_step_error()

    def _report(
        self,
        current: Observation,
        accumulated: Accumulated,
        state: BalancerState,
        geometry: Geometry | None,
    ) -> BalanceReport:
        gram = self._unscaled(geometry.gram) if geometry and all(geometry.finite) else None
        raw = _or_nan(accumulated.raw, accumulated.shares)
        return build_report(self._settings, current, raw, self._scheduled.activations, state, gram)


def _or_nan(raw: list[float], shares: list[float]) -> list[float]:
    return [x if share else math.nan for x, share in zip(raw, shares, strict=True)]


def _add_micro_batch(gradients: Any, earlier: Any, last: bool) -> Any:
    if gradients is None:
        return None
    gradients = gradients.plus(earlier) if earlier else gradients
    return gradients.averaged() if last else gradients
