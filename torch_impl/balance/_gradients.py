"""Several losses' gradients, compared at the parameters."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from jaxtyping import Float
from torch import Tensor

from torch_impl.balance._geometry import Geometry, finite_rows, gram_of, mix_, peaks_and_sums
from torch_impl.balance._graph import leaves_above
from torch_impl.balance._parameters import Columns
from torch_impl.balance._ranks import Ranks


class Combined(NamedTuple):
    """One gradient for all parameters, and which of them any loss has reached."""

    flat: Float[Tensor, "columns"]
    reached: list[bool]


class ParameterGradients(NamedTuple):
    rows: Float[Tensor, "losses columns"]
    reached: list[bool]
    columns: Columns
    ranks: Ranks

    @classmethod
    def of(
        cls, targets: Sequence[Tensor | None], columns: Columns, ranks: Ranks, keep_graph: bool
    ) -> Self:
        rows = columns.new_rows(len(targets))
        reached = [False] * len(columns.params)
        final = max((index for index, x in enumerate(targets) if x is not None), default=0)
        for index, (target, row) in enumerate(zip(targets, rows.unbind(), strict=True)):
            if target is None:
                row.zero_()
                continue
            grads = columns.differentiate(target, keep_graph or index < final)
            reached = [was or grad is not None for was, grad in zip(reached, grads, strict=True)]
            columns.flatten(grads, row)
        if not all(reached):
            leaves_above(targets)  # which refuses a reentrant checkpoint
        return cls(rows, reached, columns, ranks)

    def plus(self, earlier: Self) -> Self:
        reached = list(map(max, self.reached, earlier.reached))
        return self._replace(rows=self.rows.add_(earlier.rows), reached=reached)

    def averaged(self) -> Self:
        """Over the ranks. FSDP2 has done so already."""
        rows = self.rows if self.columns.sharded else self.ranks.average_(self.rows)
        return self._replace(rows=rows, reached=self.ranks.max(self.reached))

    def geometry(self) -> Geometry:
        rows, columns = self.rows, self.columns
        if columns.sharded:
            blocks = rows.split_with_sizes(columns.sizes, 1)
            pairs = zip(blocks, columns.copies(self.ranks.size), strict=True)
            parts = torch.stack([gram_of(block) / copies for block, copies in pairs])
            both = torch.stack([parts[: columns.shared].sum(0), parts.sum(0)])
            gram, whole = self.ranks.sum(both.tolist())
        elif columns.edge < rows.shape[1]:
            inside = gram_of(rows[:, : columns.edge])
            gram, whole = torch.stack([inside, inside + gram_of(rows[:, columns.edge :])]).tolist()
        else:
            gram = whole = gram_of(rows).tolist()
        return Geometry(gram, finite_rows(whole))

    def magnitudes(self) -> tuple[list[float], list[float]]:
        """`max|g|`, and the mean of each tensor's `mean|g|`, over the shared matrices.

        Where there is no matrix, all shared tensors count.
        """
        columns, ranks, params = self.columns, self.ranks, self.columns.params
        shared = [index for index in range(columns.shared) if params[index].numel()]
        chosen = [index for index in shared if params[index].ndim > 1] or shared
        copies = columns.copies(ranks.size) if columns.sharded else [1.0] * len(params)
        blocks = self.rows.split_with_sizes(columns.sizes, 1)
        peaks, sums = torch.stack([peaks_and_sums(blocks[index]) for index in chosen], 1)
        counts = sums.new_tensor([[params[index].numel() * copies[index]] for index in chosen])
        peak, mean = torch.stack([peaks.amax(0), (sums / counts).mean(0)]).tolist()
        return (ranks.max(peak), ranks.sum(mean)) if columns.sharded else (peak, mean)

    def combined(self, factors: list[float], weights: list[float]) -> Combined:
        """With `factors` on the shared parameters, and `weights` on the others."""
        rows, edge = self.rows, self.columns.edge
        flat = rows.new_empty(rows.shape[1])
        if edge == len(flat):
            mix_(flat, rows, factors)
        else:
            mix_(flat[:edge], rows[:, :edge], factors)
            mix_(flat[edge:], rows[:, edge:], weights)
        return Combined(flat, self.reached)
