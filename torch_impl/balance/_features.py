"""Several losses' gradients, compared at a trunk's outputs (Sener and Koltun, 2018)."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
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
from torch_impl.balance._gradients import Combined
from torch_impl.balance._graph import cut_at, edge_of, upstream_leaves
from torch_impl.balance._parameters import ParameterLayout
from torch_impl.balance._ranks import Ranks
from torch_impl.devices import float64_device

Features = Tensor | Mapping[str, Tensor] | Iterable[Tensor]


def checked_features(features: Features, layout: ParameterLayout) -> list[Tensor]:
    """Returns the distinct tensors that require a gradient."""
    if layout.sharded:
        raise TypeError("features does not work with FSDP2's sharded parameters; use shared")
    items = features.values() if isinstance(features, Mapping) else features
    given = [items] if isinstance(items, Tensor) or not isinstance(items, Iterable) else list(items)
    for item in given:
        if not isinstance(item, Tensor):
            raise TypeError(
                f"features holds a {type(item).__name__}; pass the tensors that the trunk returned"
            )
        # A hook would run once for each loss, and again on their combination.
        if item._backward_hooks:
            raise ValueError(
                "a tensor of features has a gradient hook; give the heads and features "
                "hooked.view_as(hooked), so that it runs once, on the combined gradient"
            )
    if not (found := [item for item in dict.fromkeys(given) if item.requires_grad]):
        raise ValueError(
            "no tensor of features requires a gradient; if the trunk is frozen, leave features out"
        )
    return found


class FeatureGradients(NamedTuple):
    """The features of all micro-batches and ranks count as one long vector.

    Attributes:
        features: The tensors of each micro-batch in turn. They keep the trunk's graph.
        reached: For each of those tensors, whether any loss depends on it.
        rows: For each of those tensors, every loss's gradient there. Stacking them would cost a pass.
        heads: For each loss, its gradient by the paths that avoid the features, by parameter.
        outputs: How many tensors a micro-batch has.
    """

    features: list[Tensor]
    reached: list[bool]
    rows: list[list[Float[Tensor, " elements"]]]
    heads: list[dict[int, Tensor]]
    outputs: int
    layout: ParameterLayout
    ranks: Ranks
    keep_graph: bool

    @classmethod
    def of(
        cls,
        targets: Sequence[Tensor | None],
        features: list[Tensor],
        layout: ParameterLayout,
        ranks: Ranks,
        keep_graph: bool,
    ) -> Self:
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in features), layout.dtype)
        rows: list[list[Tensor]] = [[] for _ in features]
        cut, heads, reached = set(map(edge_of, features)), [], [False] * len(features)
        column_of = {param: column for column, param in enumerate(layout.params)}
        for target in targets:
            own = [leaf for leaf in upstream_leaves([target], cut) if leaf in column_of]
            grads: Sequence[Tensor | None] = [None] * len(features)
            if target is not None:
                with cut_at(cut):
                    grads = torch.autograd.grad(
                        target, [*features, *own], retain_graph=True, allow_unused=True
                    )
            for feature, row, grad in zip(features, rows, grads, strict=False):
                if grad is None:
                    row.append(feature.new_zeros((), dtype=dtype).expand(feature.numel()))
                else:
                    row.append(_dense(grad, dtype).reshape(-1))
            reached = [was or grad is not None for was, grad in zip(reached, grads, strict=False)]
            pairs = zip(own, grads[len(features) :], strict=True)
            heads.append({column_of[x]: _dense(g, dtype) for x, g in pairs if g is not None})
        if not any(reached) and sum(target is not None for target in targets) > 1:
            raise ValueError(
                "no active loss depends on features; pass the same tensors that the heads were given. "
                "A wrapper such as DDP may return copies, so keep them with a forward hook"
            )
        return cls(features, reached, rows, heads, len(features), layout, ranks, keep_graph)

    def plus(self, earlier: Self) -> Self:
        if self.outputs != earlier.outputs:
            raise ValueError("features has a different number of tensors than earlier in this step")
        heads = [
            old | new | {column: old[column] + new[column] for column in old.keys() & new.keys()}
            for old, new in zip(earlier.heads, self.heads, strict=True)
        ]
        return self._replace(
            features=earlier.features + self.features,
            reached=earlier.reached + self.reached,
            rows=earlier.rows + self.rows,
            heads=heads,
            keep_graph=True,  # if the step fails, its earlier micro-batches must stay usable
        )

    def averaged(self) -> Self:
        """The ranks' features differ, so they exchange nothing until there is one gradient."""
        return self

    def selected(self, factors: Mapping[int, float]) -> Self:
        """Keeps the losses that `factors` names, each times its factor."""
        return self._replace(
            rows=[[rows[index] * x for index, x in factors.items()] for rows in self.rows],
            heads=[{k: g * x for k, g in self.heads[i].items()} for i, x in factors.items()],
        )

    def geometry(self) -> Geometry:
        if not self.heads:
            return Geometry([], [])
        device = float64_device(self.layout.device)
        gram = torch.stack([gram_matrix(rows).to(device) for rows in self.rows]).sum(0)
        # The largest magnitude is finite only if all are.
        max_abs = gram.new_zeros(len(gram))
        for index, grads in enumerate(self.heads):
            max_abs[index] = torch.nn.utils.get_total_norm(grads.values(), torch.inf).to(device)
        both = torch.stack([gram, gram + max_abs]) / self.ranks.size**2
        summed, whole = self.ranks.sum(both.tolist())
        return Geometry(summed, finite_rows(whole))

    def magnitudes(self) -> tuple[list[float], list[float]]:
        """`max|g|`, and the mean of each output's `mean|g|`."""
        ranks, device = self.ranks, float64_device(self.layout.device)
        each = (
            torch.stack([abs_max_and_sum(torch.stack(rows)).to(device) for rows in self.rows], 1)
            / ranks.size
        )
        max_abs, sums = each.unflatten(1, (-1, self.outputs))
        counts = sums.new_tensor([len(rows[0]) for rows in self.rows]).view(-1, self.outputs, 1)
        totals = sums.new_tensor(ranks.sum(torch.cat([sums, counts], 2).sum(0).tolist()))
        filled = totals[totals[:, -1] > 0]
        return ranks.max(max_abs.amax((0, 1)).tolist()), (filled[:, :-1] / filled[:, -1:]).mean(
            0
        ).tolist()

    def combined(self, factors: list[float], weights: list[float]) -> Combined:
        """Applies `factors` to the gradients at the features, and `weights` to the heads' gradients."""
        layout, roots, cotangents = self.layout, [], []
        for feature, rows in compress(zip(self.features, self.rows, strict=True), self.reached):
            combination = weighted_sum_(rows[0].new_empty(len(rows[0])), rows, factors)
            roots.append(feature)
            cotangents.append(combination.view(feature.shape).to(feature.dtype))
        grads: Sequence[Tensor | None] = [None] * len(layout.params)
        if roots:
            grads = torch.autograd.grad(
                roots, layout.params, cotangents, self.keep_graph, allow_unused=True
            )
        flat, reached = layout.new_rows(1)[0], [grad is not None for grad in grads]
        layout.flatten(grads, flat)
        parts = flat.split_with_sizes(layout.sizes)
        for weight, own in zip(weights, self.heads, strict=True):
            for column, grad in own.items():
                parts[column].view(grad.shape).add_(grad.to(flat.device), alpha=weight)
                reached[column] = True
        if not all(reached):
            upstream_leaves(roots)  # This raises for a reentrant checkpoint.
        return Combined(self.ranks.average_(flat), self.ranks.max(reached))


def _dense(grad: Tensor, dtype: torch.dtype) -> Tensor:
    return grad.to_dense().to(dtype)
