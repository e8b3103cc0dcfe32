"""Several losses' gradients, compared at the parameters."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._geometry import (
    Geometry,
    abs_max_and_sum,
    finite_rows,
    gram_matrix,
    weighted_sum_,
)
from torch_impl.balance._graph import upstream_leaves
from torch_impl.balance._parameters import ParameterLayout
from torch_impl.balance._ranks import Ranks


class Combined(NamedTuple):
    """One gradient for all parameters, and which of them any loss has reached."""

    flat: Float[Tensor, "columns"]
    reached: list[bool]


class ParameterGradients(NamedTuple):
    rows: Float[Tensor, "losses columns"]
    reached: list[bool]
    layout: ParameterLayout
    ranks: Ranks

    @classmethod
    def of(
        cls,
        targets: Sequence[Tensor | None],
        layout: ParameterLayout,
        ranks: Ranks,
        keep_graph: bool,
    ) -> Self:
        rows = layout.new_rows(len(targets))
        reached = [False] * len(layout.params)
        final = max((index for index, x in enumerate(targets) if x is not None), default=0)
        for index, (target, row) in enumerate(zip(targets, rows.unbind(), strict=True)):
            if target is None:
                row.zero_()
                continue
            grads = layout.differentiate(target, keep_graph or index < final)
            reached = [was or grad is not None for was, grad in zip(reached, grads, strict=True)]
            layout.flatten(grads, row)
        if not all(reached):
            upstream_leaves(targets)  # This raises for a reentrant checkpoint.
        return cls(rows, reached, layout, ranks)

    def plus(self, earlier: Self) -> Self:
        reached = list(map(max, self.reached, earlier.reached))
        return self._replace(rows=self.rows.add_(earlier.rows), reached=reached)

    def averaged(self) -> Self:
        """Averages over the ranks, unless FSDP2 has already done so."""
        rows = self.rows if self.layout.sharded else self.ranks.average_(self.rows)
        return self._replace(rows=rows, reached=self.ranks.max(self.reached))

    def selected(self, factors: Mapping[int, float]) -> Self:
        """Keeps the rows that `factors` names, each times its factor."""
        rows = self.rows[list(factors)]
        return self._replace(rows=rows.mul_(rows.new_tensor([*factors.values()])[:, None]))

    def geometry(self) -> Geometry:
        rows, layout = self.rows, self.layout
        if layout.sharded:
            blocks = rows.split_with_sizes(layout.sizes, 1)
            pairs = zip(blocks, layout.replicas(self.ranks.size), strict=True)
            parts = torch.stack([gram_matrix(block) / replicas for block, replicas in pairs])
            both = torch.stack([parts[: layout.shared].sum(0), parts.sum(0)])
            gram, whole = self.ranks.sum(both.tolist())
        elif layout.shared_size < rows.shape[1]:
            inside = gram_matrix(rows[:, : layout.shared_size])
            gram, whole = torch.stack(
                [inside, inside + gram_matrix(rows[:, layout.shared_size :])]
            ).tolist()
        else:
            gram = whole = gram_matrix(rows).tolist()
        return Geometry(gram, finite_rows(whole))

    def magnitudes(self) -> tuple[list[float], list[float]]:
        """`max|g|`, and the mean of each tensor's `mean|g|`, over the shared matrices.

        Where there is no matrix, all shared tensors count.
        """
        layout, ranks, params = self.layout, self.ranks, self.layout.params
        shared = [index for index in range(layout.shared) if params[index].numel()]
        chosen = [index for index in shared if params[index].ndim > 1] or shared
        replicas = layout.replicas(ranks.size) if layout.sharded else [1.0] * len(params)
        blocks = self.rows.split_with_sizes(layout.sizes, 1)
        max_abs, sums = torch.stack([abs_max_and_sum(blocks[index]) for index in chosen], 1)
        counts = sums.new_tensor([[params[index].numel() * replicas[index]] for index in chosen])
        peak, mean = torch.stack([max_abs.amax(0), (sums / counts).mean(0)]).tolist()
        return (ranks.max(peak), ranks.sum(mean)) if layout.sharded else (peak, mean)

    def combined(self, factors: list[float], weights: list[float]) -> Combined:
        """Applies `factors` to the shared parameters' gradients, and `weights` to the others'."""
        rows, shared_size = self.rows, self.layout.shared_size
        flat = rows.new_empty(rows.shape[1])
        if shared_size == len(flat):
            weighted_sum_(flat, rows, factors)
        else:
            weighted_sum_(flat[:shared_size], rows[:, :shared_size], factors)
            weighted_sum_(flat[shared_size:], rows[:, shared_size:], weights)
        return Combined(flat, self.reached)
