"""An optimizer's groups as a table."""

from collections.abc import Sequence
from typing import Any

from twinspec.optim._groups import Group


def describe_groups(groups: Sequence[Group], weight_decays: Sequence[Any]) -> str:
    """A table with one row for each group."""
    rows = [("group", "tensors", "elements", "lr scale", "decay", "warm-up", "thaws at")]
    for group, decay in zip(groups, weight_decays, strict=True):
        thaws = ",".join(str(step) for step in sorted(set(group.thaw_steps)) if step)
        counts = str(len(group.param_names)), f"{group.elements:,}"
        rows.append(
            (
                group.name,
                *counts,
                f"{group.lr_scale:g}",
                f"{decay:g}",
                str(group.warmup or "-"),
                thaws or "-",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    )
