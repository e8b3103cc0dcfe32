"""One step's statistics, by group and by slab."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float

from twinspec.optim._groups import Group


class GroupStats(NamedTuple):
    """A change is the real one, after rounding to the parameter's dtype. 0/0 is 0; x/0 is infinite.

    Attributes:
        grad_norm: L2 norm of the gradient that the step used.
        weight_norm: L2 norm of the weights after the step.
        update_ratio: `sum|change| / sum|weights after|`.
        update_ratio_l2: `norm(change) / norm(weights before)`.
    """

    grad_norm: Any
    weight_norm: Any
    update_ratio: Any
    update_ratio_l2: Any
    tensors: int
    elements: int


@dataclass(frozen=True)
class StepStats:
    """The figures are floats in torch, and scalars of one array in JAX.

    Attributes:
        table: The four figures of `GroupStats`, for each row of `stats_rows(plan)`.
        plan: The groups.
    """

    table: Float[Any, "rows 4"]
    plan: tuple[Group, ...]

    @property
    def groups(self) -> dict[str, GroupStats]:
        return self._records(slice(len(self.plan)))

    @property
    def slabs(self) -> dict[str, GroupStats]:
        return self._records(slice(len(self.plan), None))

    def flatten(self, prefix: str = "") -> dict[str, float]:
        """Python floats under keys such as `grad_norm/slab3/attn` and `grad_norm/slab3`."""
        table = self.table.tolist() if hasattr(self.table, "tolist") else self.table
        return {
            f"{prefix}{figure}/{name}": value
            for (name, _), row in zip(stats_rows(self.plan), table, strict=True)
            for figure, value in zip(GroupStats._fields, row, strict=False)
        }

    def _records(self, span: slice) -> dict[str, GroupStats]:
        records = {}
        for index, (name, members) in list(enumerate(stats_rows(self.plan)))[span]:
            groups = [self.plan[member] for member in members]
            counts = sum(len(g.param_names) for g in groups), sum(g.elements for g in groups)
            records[name] = GroupStats._make((*self.table[index], *counts))
        return records


def stats_rows(plan: Sequence[Group]) -> list[tuple[str, list[int]]]:
    """Each group, then each slab, with the indices of the groups that it covers."""
    slabs: dict[str, list[int]] = {}
    for index, group in enumerate(plan):
        slabs.setdefault(group.slab, []).append(index)
    return [*((group.name, [index]) for index, group in enumerate(plan)), *slabs.items()]
