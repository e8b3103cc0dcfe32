"""Checks a saved state against the optimizer that is to load it."""

from collections.abc import Mapping, Sequence
from typing import Any

from twinspec.optim import check_same_groups

# Kept in each group, since wrappers such as distributed checkpointing pass on nothing else.
FORMAT_VERSION = 1


def check_state(state_dict: Mapping[str, Any], param_groups: Sequence[Mapping[str, Any]]) -> None:
    saved_groups = state_dict.get("param_groups", [{}])
    versions = {group.get("format_version") for group in saved_groups}
    if versions != {FORMAT_VERSION}:
        found = (
            "was not saved by SlabAdamW"
            if None in versions
            else f"has format version {max(versions)}"
        )
        raise ValueError(
            f"the state {found}; this gradtwin reads SlabAdamW's version {FORMAT_VERSION}. "
            "To continue from a plain AdamW, load its state there, and call SlabAdamW.from_adamw"
        )

    ours = {
        group["name"]: {
            name: p.shape for name, p in zip(group["param_names"], group["params"], strict=True)
        }
        for group in param_groups
    }
    saved: dict[str, dict[str, Any]] = {}
    for group in saved_groups:
        shapes = saved[group["name"]] = {}
        for name, key in zip(group["param_names"], group["params"], strict=True):
            # A parameter that was built on the meta device may have no moments yet.
            moment = state_dict["state"].get(key, {}).get("exp_avg")
            shapes[name] = (
                ours.get(group["name"], {}).get(name, ()) if moment is None else moment.shape
            )
    check_same_groups(ours, saved)
    if list(ours) != list(saved):
        raise ValueError(
            "the state has the same groups in another order; use the rules it was saved with"
        )
