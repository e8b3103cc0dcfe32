"""One step's statistics, by group, by slab and by role."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxtyping import Float

from twinspec.optim._groups import Group

BY_GROUP_AND_SLAB = ("group", "slab")
_KINDS = {"group": "name", "slab": "slab", "role": "role"}  # and the attribute that names a row


class GroupStats(NamedTuple):
    """The statistics of one step, over all the parameters of a group, a slab or a role.

    The metrics are floats in torch, and scalar arrays in JAX. `change` is the actual difference in the
    weights after rounding to their dtype, so an update that bfloat16 loses counts as none. In the
    ratios, 0/0 is 0 and x/0 is infinite.

    Attributes:
        grad_norm: The L2 norm of the gradient that the step used.
        weight_norm: The L2 norm of the weights after the step.
        update_ratio: `sum|change| / sum|weights after|`.
        update_ratio_l2: `norm(change) / norm(weights before)`.
        tensors: The number of parameters.
        elements: Their total number of elements.

    Examples:
        Four weights go from 1 to 0.5.

        >>> import torch
        >>> from torch_impl.optim import StatsRecorder
        >>> weight = torch.ones(4, requires_grad=True)
        >>> weight.sum().backward()
        >>> with StatsRecorder({"weight": weight}) as recorder:
        ...     torch.optim.SGD([weight], lr=0.5).step()
        >>> recorder.last_stats.slabs["shared"]
        GroupStats(grad_norm=2.0, weight_norm=1.0, update_ratio=1.0, update_ratio_l2=0.5, tensors=1,
                   elements=4)
    """

    grad_norm: Any
    weight_norm: Any
    update_ratio: Any
    update_ratio_l2: Any
    tensors: int
    elements: int


@dataclass(frozen=True)
class StepStats:
    """The statistics of one step, by group, by slab and by role. In JAX it is a pytree.

    Attributes:
        table: The four metrics of `GroupStats`, as `[groups + slabs + roles, 4]`, in that order. It is
            a list of rows in torch, and one array in JAX.
        plan: The groups.

    Examples:
        >>> import torch
        >>> from torch_impl.optim import SlabAdamW
        >>> params = {f"h.0.{role}.weight": torch.ones(1, 1, requires_grad=True) for role in ("attn", "mlp")}
        >>> (3 * params["h.0.attn.weight"] + 4 * params["h.0.mlp.weight"]).backward()
        >>> stats = SlabAdamW(params).step_with_stats()
        >>> stats.groups["slab0/attn"].grad_norm, stats.slabs["slab0"].grad_norm
        (3.0, 5.0)
        >>> stats.flatten("train/")["train/grad_norm/slab0/mlp"]
        4.0
        >>> stats.flatten(by="role")["grad_norm/all/mlp"]
        4.0
    """

    table: Float[Any, "rows 4"]
    plan: tuple[Group, ...]

    @property
    def groups(self) -> dict[str, GroupStats]:
        """The statistics of each group, by a name such as `slab3/attn`."""
        return self._records("group")

    @property
    def slabs(self) -> dict[str, GroupStats]:
        """The statistics of each slab, by a name such as `slab3` or `shared`."""
        return self._records("slab")

    @property
    def roles(self) -> dict[str, GroupStats]:
        """The statistics of each role over all slabs, by a name such as `attn`."""
        return self._records("role")

    def flatten(
        self, prefix: str = "", by: str | Sequence[str] = BY_GROUP_AND_SLAB
    ) -> dict[str, float]:
        """Converts the statistics to a flat dictionary for a logger. In JAX, call it outside `jit`.

        Args:
            prefix: Text to put before every key.
            by: Which of "group", "slab" and "role" to include.

        Returns:
            The four metrics as Python floats, under keys such as `grad_norm/slab3/attn` for a group,
            `grad_norm/slab3` for a slab and `grad_norm/all/attn` for a role.
        """
        table = self.table.tolist() if hasattr(self.table, "tolist") else self.table
        kinds = checked_kinds(by)
        return {
            f"{prefix}{metric}/{'all/' * (row.kind == 'role')}{row.name}": value
            for row, values in zip(stats_rows(self.plan), table, strict=True)
            if row.kind in kinds
            for metric, value in zip(GroupStats._fields, values, strict=False)
        }

    def with_grad_norms(self, norms: Sequence[float]) -> "StepStats":
        """Replaces the gradient norms, such as by those from before clipping.

        Args:
            norms: One for each group, in the order of `plan`. The slabs' and roles' follow from them.

        Returns:
            The statistics with those norms.

        Examples:
            >>> import torch
            >>> from torch_impl.optim import SlabAdamW
            >>> stats = SlabAdamW({"h.0.attn.w": torch.ones(1, 1, requires_grad=True)}).step_with_stats()
            >>> stats.with_grad_norms([3.0]).slabs["slab0"].grad_norm
            3.0
        """
        totals = (math.hypot(*(norms[i] for i in row.members)) for row in stats_rows(self.plan))
        rows = zip(totals, self.table, strict=True)
        return StepStats([[total, *row[1:]] for total, row in rows], self.plan)

    def _records(self, kind: str) -> dict[str, GroupStats]:
        records = {}
        for index, row in enumerate(stats_rows(self.plan)):
            if row.kind == kind:
                groups = [self.plan[member] for member in row.members]
                counts = sum(len(g.param_names) for g in groups), sum(g.elements for g in groups)
                records[row.name] = GroupStats._make((*self.table[index], *counts))
        return records


class StatsRow(NamedTuple):
    kind: str
    name: str
    members: list[int]  # the indices of the groups that it covers


def stats_rows(plan: Sequence[Group]) -> list[StatsRow]:
    """Each group, then each slab, then each role."""
    members: dict[tuple[str, str], list[int]] = {}
    for kind, attribute in _KINDS.items():
        for index, group in enumerate(plan):
            members.setdefault((kind, getattr(group, attribute)), []).append(index)
    return [StatsRow(*key, indices) for key, indices in members.items()]


def checked_kinds(by: str | Sequence[str]) -> set[str]:
    kinds = {by} if isinstance(by, str) else set(by)
    if not kinds or not kinds <= _KINDS.keys():
        raise ValueError(f"by is {by!r}; pass one or more of {list(_KINDS)}")
    return kinds
