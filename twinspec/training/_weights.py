"""Matching weights to load against a model's own."""

from collections.abc import Mapping, Sequence
from typing import Any

from twinspec.training._records import LoadedKeys


def compare_keys(
    expected: Mapping[str, Sequence[int]], given: Mapping[str, Sequence[int]]
) -> LoadedKeys:
    """Takes shapes by name, and raises if one differs."""
    for name in expected:
        if name in given and tuple(expected[name]) != tuple(given[name]):
            raise ValueError(
                f"{name} has shape {list(given[name])} in the weights and {list(expected[name])} in the "
                "model; nothing was loaded"
            )
    return LoadedKeys(
        sorted(expected.keys() - given.keys()), sorted(given.keys() - expected.keys())
    )


def without_extra_state(weights: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in weights.items() if not name.endswith("_extra_state")}
