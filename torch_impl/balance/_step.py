"""One balanced step: gather each micro-batch's losses and gradients, then weigh and combine."""

import math
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance import _combiners
from torch_impl.balance._draws import visiting_orders
from torch_impl.balance._geometry import Matrix, cosines, magnitudes, measure, norms
from torch_impl.balance._parameters import Columns
from torch_impl.balance._ranks import Ranks
from torch_impl.balance._weightings import Evidence, Vector, activation, remember, times, weigh
from twinspec.balance import (
    BalanceReport,
    BalancerState,
    Recipe,
    check_coefficients,
    check_losses,
    refuse_non_finite,
    unsound_step,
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
    reached: list[bool]
    columns: Columns


class Outcome(NamedTuple):
    gradient: Float[Tensor, "columns"]
    reached: list[bool]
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
        self._base = times([term.weight for term in recipe.terms], self._ramps)
        self._active = [index for index, base in enumerate(self._base) if base]
        check_losses(recipe.terms, losses, map(bool, self._base))
        self._losses = [losses.get(term.name) for term in recipe.terms]

    def gather(
        self, earlier: Gathered | None, *, last: bool, diagnostics: bool, keep_graph: bool = False
    ) -> Gathered:
        """Add this micro-batch to the earlier ones and, if it is the last, average over the ranks."""
        recipe, ranks = self._recipe, self._ranks
        raw = self._read_losses()
        if earlier:
            raw = [new + old for new, old in zip(raw, earlier.raw, strict=True)]
        if last:
            raw = [total / ranks.size for total in ranks.sum(raw)]
        if last or ranks.size == 1:  # one rank raising alone would leave the others waiting
            faulty = [
                b > 0 and not math.isfinite(x)
                for b, x in zip(self._base, self._normalized(raw), strict=True)
            ]
            refuse_non_finite("loss", recipe.terms, faulty)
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
        rows, reached = self._columns.differentiate(targets, keep_graph or together)
        if not all(reached):
            _refuse_reentrant_checkpoints(targets)
        if earlier:
            rows = rows.add_(earlier.rows)
            reached = list(map(max, reached, earlier.reached))
        if last:
            rows, reached = self._over_ranks(rows), ranks.max(reached)
        gathered = Gathered(self._number, apart, together, raw, rows, reached, self._columns)
        if not last and ranks.size == 1 and self._scaler is None:
            self._require_finite(gathered, measure(rows, self._columns, ranks).finite)
        return gathered

    def resolve(self, gathered: Gathered) -> Outcome:
        recipe = self._recipe
        rows = gathered.rows
        count = len(self._active)
        if count and not any(gathered.reached):
            warnings.warn(
                "no active loss depends on a parameter of model, so there is no gradient; "
                "are the losses detached, made under no_grad, or from another model?",
                stacklevel=3,
            )
        geometry = measure(rows, self._columns, self._ranks)
        if self._scaler is None:
            self._require_finite(gathered, geometry.finite)
        elif not self._usable(gathered, geometry.finite):
            report = self._report(gathered.raw, self._state, [math.nan] * len(self._base), None)
            return Outcome(rows.sum(0), gathered.reached, self._state, report)

        evidence = self._evidence(gathered.raw)
        gram = geometry.gram[:count]
        if self._scaler:
            inflation = self._scaler.get_scale() ** 2
            gram = [[dot / inflation for dot in row] for row in gram]
        if recipe.weighting.reads_gradients(self._number):
            evidence = self._with_gradients(evidence, gram, rows)
        weights, carried = weigh(recipe.weighting, self._state, evidence)
        if gathered.together:
            gradient, bound = rows[-1], geometry.lengths[-1]
        else:
            gradient, factor = self._combine(rows, gram, weights)
            bound = factor * sum(geometry.lengths)
        if self._scaler is None and not bound < self._columns.limit:  # too long to be sure
            overflows = self._ranks.max([not self._columns.fits(gradient)])
            if overflows[0]:
                raise unsound_step()
        state = remember(self._state, evidence.losses, carried)
        measured = gathered.apart and all(geometry.finite)
        report = self._report(gathered.raw, state, weights, gram if measured else None)
        return Outcome(gradient, gathered.reached, state, report)

    def _read_losses(self) -> Vector:
        """All in one transfer. An absent one is NaN."""
        tensors = [loss for loss in self._losses if isinstance(loss, Tensor)]
        tensors = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
        if len({tensor.device for tensor in tensors}) > 1:
            tensors = [tensor.to(self._columns.device) for tensor in tensors]
        with torch.no_grad():
            values = iter(torch.stack(tensors).tolist() if tensors else ())
        given = [next(values) if isinstance(x, Tensor) else x for x in self._losses]
        return [math.nan if x is None else float(x) for x in given]

    def _normalized(self, raw: Vector) -> Vector:
        return [x / term.scale for x, term in zip(raw, self._recipe.terms, strict=True)]

    def _by_term(self, of_active: Vector) -> Vector:
        """0 for the inactive terms."""
        values = iter(of_active)
        return [next(values) if base else 0.0 for base in self._base]

    def _separate_targets(self) -> list[Tensor | None]:
        return [self._target({index: 1.0}) for index in self._active]

    def _target(self, weights: Mapping[int, float]) -> Tensor | None:
        """The weighted sum of some normalised losses, or None if all are constants."""
        total = None
        for index, weight in weights.items():
            loss = self._losses[index]
            factor = weight / self._recipe.terms[index].scale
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
        return Evidence(recipe.seed, self._number, recipe.main, self._base, self._normalized(raw))

    def _with_gradients(self, evidence: Evidence, gram: Matrix, rows: Tensor) -> Evidence:
        if not self._recipe.weighting.reads_magnitudes:
            return evidence._replace(norms=self._by_term(norms(gram)))
        peaks, means = map(self._by_term, magnitudes(rows, self._columns, self._ranks))
        return evidence._replace(peaks=peaks, means=means)

    def _combine(
        self, rows: Tensor, gram: Matrix, weights: Vector
    ) -> tuple[Float[Tensor, "columns"], float]:
        """The combiner's sum on the shared parameters, the weighted sum elsewhere.

        Also a bound on the factors' size.
        """
        weights = factors = [weights[index] for index in self._active]
        if weights and self._recipe.combiner != "sum":
            weighted = [
                times(row, [own * other for other in weights])
                for row, own in zip(gram, weights, strict=True)
            ]
            factors = times(weights, self._coefficients(weighted))
        edge = sum(self._columns.sizes[: self._columns.shared])
        gradient = rows.new_empty(rows.shape[1])
        # With `out=`, autocast leaves the products alone.
        if edge == len(gradient):
            torch.mv(rows.T, rows.new_tensor(factors), out=gradient)
        else:
            for span, vector in (slice(edge), factors), (slice(edge, None), weights):
                torch.mv(rows[:, span].T, rows.new_tensor(vector), out=gradient[span])
        return gradient, sum(map(abs, factors + weights))

    def _coefficients(self, weighted: Matrix) -> Vector:
        recipe, active = self._recipe, self._active
        combiner, dtype = recipe.combiner, self._columns.dtype
        if callable(combiner):
            given = torch.as_tensor(
                combiner(torch.tensor(weighted, dtype=dtype)), dtype=torch.float64
            )
            check_coefficients(tuple(given.shape), len(active))
            if not given.isfinite().all():
                raise ValueError(f"the combiner returned {given.tolist()}; all must be finite")
            return given.tolist()
        # The dtype tells a combiner how much of the matrix is rounding error.
        largest = max(map(max, weighted)) or 1
        gram = torch.tensor(
            [[dot / largest for dot in row] for row in weighted], dtype=dtype, device="cpu"
        )
        if combiner == "protect_main":
            if recipe.main not in active:
                return [1.0] * len(active)
            return _combiners.protect_main(gram, active.index(recipe.main)).tolist()
        if combiner == "pcgrad":
            orders = visiting_orders(recipe.seed, self._number, len(gram))
            return _combiners.pcgrad(gram, orders).tolist()
        return list(getattr(_combiners, combiner)(gram).tolist())

    @staticmethod
    def _usable(gathered: Gathered, finite: list[bool]) -> bool:
        return finite[-1] if gathered.together else all(finite)

    def _require_finite(self, gathered: Gathered, finite: list[bool]) -> None:
        if self._usable(gathered, finite):
            return
        if not gathered.apart:
            rows, _ = self._columns.differentiate(self._separate_targets(), keep_graph=True)
            finite = measure(self._over_ranks(rows), self._columns, self._ranks).finite
        faulty = self._by_term([not sound for sound in finite])
        refuse_non_finite("gradient", self._recipe.terms, map(bool, faulty))
        raise unsound_step()

    def _report(
        self, raw: Vector, state: BalancerState, weights: Vector, gram: Matrix | None
    ) -> BalanceReport:
        recipe = self._recipe
        ema = [mean if seen else math.nan for mean, seen in zip(state.ema, state.seen, strict=True)]
        table = [raw, self._normalized(raw), ema, self._ramps, list(weights)]
        if gram is None:
            return BalanceReport(recipe.terms, self._number, table)
        if len(gram) < len(raw) or len(gram[0]) > len(raw):
            rows = dict(zip(self._active, map(self._by_term, gram), strict=True))
            gram = [rows.get(index, [0.0] * len(raw)) for index in range(len(raw))]
        angles, projections = cosines(gram), None
        if recipe.combiner == "protect_main":
            projections = [(before, max(before, 0.0)) for before in angles[recipe.main]]
        return BalanceReport(recipe.terms, self._number, table, norms(gram), angles, projections)


def _refuse_reentrant_checkpoints(targets: list[Tensor | None]) -> None:
    """The parameters inside one are not in the graph, so `autograd.grad` passes them by in silence."""
    waiting = [target.grad_fn for target in targets if target is not None]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is None or node in seen:
            continue
        if node.name() == "CheckpointFunctionBackward":
            raise ValueError(
                "a loss passes through a reentrant checkpoint, whose parameters would get no "
                "gradient; checkpoint with use_reentrant=False"
            )
        seen.add(node)
        waiting += [below for below, _ in node.next_functions]
