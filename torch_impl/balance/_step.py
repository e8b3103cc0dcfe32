"""One balanced step: gather each micro-batch's losses and gradients, then weigh and combine."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from torch_impl.balance import _combiners
from torch_impl.balance._draws import visiting_orders
from torch_impl.balance._geometry import cosines, magnitudes, measure
from torch_impl.balance._parameters import Columns
from torch_impl.balance._ranks import Ranks
from torch_impl.balance._weightings import Evidence, Vector, activation, remember, weigh
from twinspec.balance import (
    BalanceReport,
    BalancerState,
    Recipe,
    check_coefficients,
    check_losses,
    refuse_non_finite,
)

Losses = Mapping[str, Tensor | float | None]


class Gathered(NamedTuple):
    """The sums over a step's micro-batches so far.

    Attributes:
        apart: Whether `rows` starts with each active term's gradient.
        together: Whether it ends with that of the weighted sum, which is then the step's result.
    """

    step: int
    apart: bool
    together: bool
    raw: Vector
    rows: Float[Tensor, "rows columns"]
    reached: Bool[np.ndarray, "parameters"]
    sizes: list[int]


class Outcome(NamedTuple):
    gradient: Float[Tensor, "columns"]
    reached: Bool[np.ndarray, "parameters"]
    state: BalancerState
    report: BalanceReport


class Step:
    """Reads a balancer's settings and state, and changes neither."""

    def __init__(
        self,
        recipe: Recipe,
        state: BalancerState,
        number: int,
        losses: Losses,
        columns: Columns,
        ranks: Ranks,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self._recipe, self._state, self._number = recipe, state, number
        self._columns, self._ranks = columns, ranks
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._ramps = [activation(term.schedule, number) for term in recipe.terms]
        self._base = np.array([term.weight for term in recipe.terms]) * self._ramps
        self._scales = np.array([term.scale for term in recipe.terms], float)
        self._active = np.flatnonzero(self._base)
        check_losses(recipe.terms, losses, self._base > 0)
        self._losses = [losses.get(term.name) for term in recipe.terms]

    def gather(
        self, earlier: Gathered | None, *, last: bool, diagnostics: bool, keep_graph: bool = False
    ) -> Gathered:
        """Add this micro-batch to the earlier ones and, if it is the last, average over the ranks."""
        recipe, ranks = self._recipe, self._ranks
        raw = self._read_losses() + (earlier.raw if earlier else 0)
        if last:
            raw = ranks.sum(raw) / ranks.size
        if last or ranks.size == 1:  # one rank raising alone would leave the others waiting
            refuse_non_finite("loss", recipe.terms, (self._base > 0) & ~np.isfinite(raw))
        if earlier:
            apart, together = earlier.apart, earlier.together
        else:
            weights_known = last or not recipe.weighting.reads_losses
            together = weights_known and not recipe.reads_gradients(self._number)
            apart = diagnostics or not together
        targets = self._separate_targets() if apart else []
        if together:
            weights, _ = weigh(recipe.weighting, self._state, self._evidence(raw))
            targets.append(self._target({index: weights[index] for index in self._active}))
        # The sum's graph is kept, so that a gradient that is not finite can be traced to its term.
        rows, flags = self._columns.differentiate(targets, keep_graph or together)
        reached = np.array(flags)
        if earlier:
            rows, reached = rows.add_(earlier.rows), reached | earlier.reached
        gathered = Gathered(self._number, apart, together, raw, rows, reached, self._columns.sizes)
        if last:
            return gathered._replace(rows=self._over_ranks(rows), reached=ranks.max(reached) > 0)
        if ranks.size == 1 and self._scaler is None:
            self._require_finite(gathered, measure(rows, self._columns, ranks).finite)
        return gathered

    def resolve(self, gathered: Gathered) -> Outcome:
        recipe, rows, count = self._recipe, gathered.rows, len(self._active)
        geometry = measure(rows, self._columns, self._ranks)
        if self._scaler is None:
            self._require_finite(gathered, geometry.finite)
        elif not self._usable(gathered, geometry.finite):
            report = self._report(gathered.raw, self._state, self._base * np.nan, None)
            return Outcome(rows.sum(0), gathered.reached, self._state, report)

        evidence, gram = self._evidence(gathered.raw), None
        if gathered.apart:
            gram = np.zeros((len(recipe.terms),) * 2)
            gram[self._active[:, None], self._active] = geometry.gram[:count, :count]
            gram /= self._scaler.get_scale() ** 2 if self._scaler else 1
        if gram is not None and recipe.weighting.reads_gradients(self._number):
            evidence = self._with_gradients(evidence, gram, rows)
        weights, carried = weigh(recipe.weighting, self._state, evidence)
        gradient = (
            rows[-1] if gram is None or gathered.together else self._combine(rows, gram, weights)
        )
        state = remember(self._state, evidence.losses, carried)
        return Outcome(
            gradient, gathered.reached, state, self._report(gathered.raw, state, weights, gram)
        )

    def _read_losses(self) -> Vector:
        """All in one transfer. An absent one is NaN."""
        tensors = [loss for loss in self._losses if isinstance(loss, Tensor)]
        tensors = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
        if len({tensor.device for tensor in tensors}) > 1:
            tensors = [tensor.to(self._columns.device) for tensor in tensors]
        with torch.no_grad():
            values = iter(torch.stack(tensors).tolist() if tensors else ())
        return np.array([next(values) if isinstance(x, Tensor) else x for x in self._losses], float)

    def _separate_targets(self) -> list[Tensor | None]:
        return [self._target({index: 1.0}) for index in self._active]

    def _target(self, weights: Mapping[Any, float]) -> Tensor | None:
        """The weighted sum of some normalised losses, or None if all are constants."""
        total = None
        for index, weight in weights.items():
            loss, factor = self._losses[index], float(weight / self._scales[index])
            if isinstance(loss, Tensor) and loss.requires_grad:
                if loss.itemsize < 4:
                    loss = loss.float()
                part = loss if factor == 1 else loss * factor
                total = part if total is None else total + part
        return self._scaler.scale(total) if self._scaler and total is not None else total

    def _over_ranks(self, rows: Tensor) -> Tensor:
        return rows if self._columns.sharded else self._ranks.average_(rows)  # FSDP2 has averaged

    def _evidence(self, raw: Vector) -> Evidence:
        recipe = self._recipe
        return Evidence(recipe.seed, self._number, recipe.main, self._base, raw / self._scales)

    def _with_gradients(self, evidence: Evidence, gram: np.ndarray, rows: Tensor) -> Evidence:
        if not self._recipe.weighting.reads_magnitudes:
            return evidence._replace(norms=np.sqrt(gram.diagonal()))
        peaks, means = both = np.zeros((2, len(gram)))
        both[:, self._active] = magnitudes(rows, self._columns, self._ranks)
        return evidence._replace(peaks=peaks, means=means)

    def _combine(self, rows: Tensor, gram: np.ndarray, weights: Vector) -> Float[Tensor, "columns"]:
        """The combiner's sum on the shared parameters, and the weighted sum on the others."""
        weights, edge = weights[self._active], sum(self._columns.sizes[: self._columns.shared])
        weighted = gram[self._active[:, None], self._active] * weights * weights[:, None]
        factors = weights * self._coefficients(weighted) if len(weights) else weights
        gradient = rows.new_empty(rows.shape[1])
        # With `out=`, autocast leaves the products alone.
        if edge == len(gradient):
            return torch.mv(rows.T, torch.from_numpy(factors).to(rows), out=gradient)
        for span, vector in (slice(edge), factors), (slice(edge, None), weights):
            torch.mv(rows[:, span].T, torch.from_numpy(vector).to(rows), out=gradient[span])
        return gradient

    def _coefficients(self, weighted: Float[np.ndarray, "m m"]) -> Any:
        recipe, active = self._recipe, self._active.tolist()
        combiner, dtype = recipe.combiner, self._columns.dtype
        if callable(combiner):
            given = torch.as_tensor(
                combiner(torch.from_numpy(weighted).to(dtype)), dtype=torch.float64
            )
            check_coefficients(tuple(given.shape), len(active))
            if not given.isfinite().all():
                raise ValueError(f"the combiner returned {given.tolist()}; all must be finite")
            return given.numpy(force=True)
        if combiner == "sum" or (combiner == "protect_main" and recipe.main not in active):
            return 1
        # The dtype tells a combiner how much of the matrix is rounding error.
        gram = torch.from_numpy(weighted / (weighted.max() or 1)).to(dtype)
        if combiner == "protect_main":
            return _combiners.protect_main(gram, active.index(recipe.main)).numpy()
        if combiner == "pcgrad":
            return _combiners.pcgrad(
                gram, visiting_orders(recipe.seed, self._number, len(gram))
            ).numpy()
        return getattr(_combiners, combiner)(gram).numpy()

    @staticmethod
    def _usable(gathered: Gathered, finite: np.ndarray) -> bool:
        return bool(finite[-1] if gathered.together else finite.all())

    def _require_finite(self, gathered: Gathered, finite: np.ndarray) -> None:
        if self._usable(gathered, finite):
            return
        if not gathered.apart:
            rows, _ = self._columns.differentiate(self._separate_targets(), keep_graph=True)
            finite = measure(self._over_ranks(rows), self._columns, self._ranks).finite
        faulty = np.zeros(len(self._base), bool)
        faulty[self._active] = ~finite[: len(self._active)]
        refuse_non_finite(
            "gradient", self._recipe.terms, faulty if faulty.any() else self._base > 0
        )

    def _report(
        self, raw: Vector, state: BalancerState, weights: Vector, gram: np.ndarray | None
    ) -> BalanceReport:
        recipe = self._recipe
        ema = np.where(state.seen, state.ema, np.nan)
        table = np.array([raw, raw / self._scales, ema, self._ramps, weights]).tolist()
        if gram is None or not np.isfinite(gram).all():
            return BalanceReport(recipe.terms, self._number, table)
        angles, projections = cosines(gram).tolist(), None
        if recipe.combiner == "protect_main":
            projections = [(before, max(before, 0.0)) for before in angles[recipe.main]]
        norms = np.sqrt(gram.diagonal()).tolist()
        return BalanceReport(recipe.terms, self._number, table, norms, angles, projections)
