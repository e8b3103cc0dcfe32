"""One balanced step, from each loss's own gradient or from that of their weighted sum."""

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
from torch_impl.balance._parameters import Columns
from torch_impl.balance._ranks import Ranks
from torch_impl.balance._report import by_term, report_of
from torch_impl.balance._schedules import schedule
from torch_impl.balance._weightings import remember, weigh
from twinspec.balance import (
    BalanceReport,
    BalancerState,
    Fixed,
    Observation,
    Recipe,
    non_finite_step,
    refuse_non_finite,
)


class Request(NamedTuple):
    """The checked arguments of a call."""

    step: int
    update: bool
    columns: Columns
    ranks: Ranks
    features: list[Tensor] | None
    scaler: torch.amp.GradScaler | None


class Gathered(NamedTuple):
    """The sums over a step's micro-batches so far. If there is `summed`, it is the step's result."""

    request: Request
    raw: list[float]
    per_loss: ParameterGradients | FeatureGradients | None
    summed: ParameterGradients | None
    weighed: BalancerState | None  # with the weights in `summed`


class Outcome(NamedTuple):
    gradient: Combined
    state: BalancerState
    report: BalanceReport


class Step:
    """Reads a balancer's settings and state, and changes neither."""

    def __init__(
        self, recipe: Recipe, state: BalancerState, losses: Losses, request: Request
    ) -> None:
        self._recipe, self._state, self._request = recipe, state, request
        self._weighting = recipe.weighting if request.update else Fixed()
        self._scheduled = schedule(recipe.terms, request.step, None if request.update else state)
        self._objective = Objective(losses, recipe.terms, self._scheduled.active, request.scaler)

    def gather(
        self, earlier: Gathered | None, *, last: bool, diagnostics: bool, keep_graph: bool = False
    ) -> Gathered:
        """Add this micro-batch to the earlier ones and, if it is the last, average over the ranks."""
        step, _, columns, ranks, _, scaler = self._request
        raw = self._objective.values()
        if earlier:
            raw = [new + old for new, old in zip(raw, earlier.raw, strict=True)]
        if last:
            raw = [total / ranks.size for total in ranks.sum(raw)]
        now = self._observe(raw)
        if last or ranks.size == 1:  # one rank raising alone would leave the others waiting
            pairs = zip(now.active, now.losses, strict=True)
            faulty = [is_active and not math.isfinite(loss) for is_active, loss in pairs]
            refuse_non_finite("loss", self._recipe.terms, faulty)
        if earlier:
            sums, separates = earlier.summed is not None, earlier.per_loss is not None
        else:
            sums = self._recipe.combiner == "sum" and not self._weighting.reads_gradients(step)
            sums &= last or not self._weighting.reads_losses
            separates = diagnostics or not sums
        per_loss = self._per_loss(keep_graph or sums) if separates else None
        summed = weighed = None
        if sums:
            weighed = weigh(self._weighting, self._state, now)
            target = self._objective.summed(weighed.weights)
            # The graph is kept, so that a gradient that is not finite can be traced to its term.
            summed = ParameterGradients.of([target], columns, ranks, keep_graph=True)
        gathered = Gathered(
            self._request,
            raw,
            _accumulated(per_loss, earlier and earlier.per_loss, last),
            _accumulated(summed, earlier and earlier.summed, last),
            weighed,
        )
        if not last and ranks.size == 1 and scaler is None:
            result: Any = gathered.summed or gathered.per_loss
            if not all(result.geometry().finite):
                raise self._fault(gathered.per_loss)
        return gathered

    def resolve(self, gathered: Gathered) -> Outcome:
        _, raw, per_loss, summed, weighed = gathered
        now, geometry = self._observe(raw), per_loss.geometry() if per_loss else None
        if summed and weighed:
            gradient = Combined(summed.rows[0], summed.reached)
        elif geometry and all(geometry.finite):
            gradient, weighed = self._combine(per_loss, self._unscaled(geometry.gram), now)
        else:
            return self._overflowed(gathered, now, None)
        if any(now.active) and not any(gradient.reached):
            warnings.warn(
                "no active loss depends on a parameter of model, so there is no gradient; "
                "are the losses detached, made under no_grad, or from another model?",
                stacklevel=3,
            )
        if not self._fits(gradient):
            return self._overflowed(gathered, now, gradient)
        if self._request.update:
            weighed = remember(weighed, now.losses)
        report = self._report(now, raw, weighed, geometry)
        return Outcome(gradient, weighed if self._request.update else self._state, report)

    def _observe(self, raw: list[float]) -> Observation:
        recipe, (_, base, active) = self._recipe, self._scheduled
        losses = [x / term.scale for x, term in zip(raw, recipe.terms, strict=True)]
        return Observation(recipe.seed, self._request.step, recipe.main, active, base, losses)

    def _per_loss(self, keep_graph: bool) -> ParameterGradients | FeatureGradients:
        _, _, columns, ranks, features, _ = self._request
        targets = self._objective.per_loss()
        if features is None:
            return ParameterGradients.of(targets, columns, ranks, keep_graph)
        return FeatureGradients.of(targets, features, columns, ranks, keep_graph)

    def _combine(
        self, per_loss: Any, gram: Matrix, now: Observation
    ) -> tuple[Combined, BalancerState]:
        if self._weighting.reads_gradients(now.step):
            now = now._replace(norms=by_term(norms(gram), now.active))
            if self._weighting.reads_magnitudes and gram:
                peaks, means = (by_term(x, now.active) for x in per_loss.magnitudes())
                now = now._replace(peaks=peaks, means=means)
        weighed = weigh(self._weighting, self._state, now)
        weights = [w for w, is_active in zip(weighed.weights, now.active, strict=True) if is_active]
        factors = combine(self._recipe.combiner, gram, weights, now, self._request.columns.dtype)
        return per_loss.combined(factors, weights), weighed

    def _unscaled(self, gram: Matrix) -> Matrix:
        if not (scaler := self._request.scaler):
            return gram
        inflation = scaler.get_scale() ** 2
        return [[dot / inflation for dot in row] for row in gram]

    def _fits(self, gradient: Combined) -> bool:
        columns, ranks = self._request.columns, self._request.ranks
        overflows = [not columns.fits(gradient.flat)]
        return not (ranks.max(overflows) if columns.sharded else overflows)[0]

    def _overflowed(
        self, gathered: Gathered, now: Observation, gradient: Combined | None
    ) -> Outcome:
        """A scaler must see the overflow, so as to skip the step. Without one it is an error."""
        per_loss: Any = gathered.per_loss
        if self._request.scaler is None:
            raise self._fault(per_loss)
        ones = [1.0] * sum(now.active)
        unknown = self._state._replace(weights=by_term([math.nan] * len(ones), now.active))
        report = self._report(now, gathered.raw, unknown, None)
        return Outcome(gradient or per_loss.combined(ones, ones), self._state, report)

    def _fault(self, per_loss: ParameterGradients | FeatureGradients | None) -> ValueError:
        finite = (per_loss or self._per_loss(keep_graph=True).averaged()).geometry().finite
        faulty = by_term([not x for x in finite], self._scheduled.active)
        refuse_non_finite("gradient", self._recipe.terms, map(bool, faulty))
        return non_finite_step()

    def _report(
        self, now: Observation, raw: list[float], state: BalancerState, geometry: Geometry | None
    ) -> BalanceReport:
        gram = self._unscaled(geometry.gram) if geometry and all(geometry.finite) else None
        return report_of(self._recipe, now, raw, self._scheduled.activations, state, gram)


def _accumulated(gradients: Any, earlier: Any, last: bool) -> Any:
    if gradients is None:
        return None
    gradients = gradients.plus(earlier) if earlier else gradients
    return gradients.averaged() if last else gradients
