"""What a balancer remembers between steps, and the dictionary that either side saves it as."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxtyping import Bool, Float, Int

from twinspec.balance._settings import Weighting
from twinspec.balance._terms import LossTerm
from twinspec.checks import check_format, check_integer

FORMAT = "gradtwin balancer"
FORMAT_VERSION = 1

_NUMBERS = ("first", "previous", "ema", "carried")


class BalancerState(NamedTuple):
    """Lists in torch, and arrays in JAX. All losses here are normalised.

    Attributes:
        calls: The steps taken.
        first: Each term's first finite, non-zero loss; 0 until there is one.
        previous: The latest such loss; 0 until there is one.
        ema: The running mean of the finite losses; 0 until there is one.
        carried: The weighting's own number for each term: its `w` or `s`.
        seen: Whether `ema` has started.
    """

    calls: Int[Any, ""]
    first: Float[Any, "terms"]
    previous: Float[Any, "terms"]
    ema: Float[Any, "terms"]
    carried: Float[Any, "terms"]
    seen: Bool[Any, "terms"]


def initial_state(count: int) -> BalancerState:
    zeros = [0.0] * count
    return BalancerState(0, zeros, zeros, zeros, [1.0] * count, [False] * count)


def state_to_dict(
    state: BalancerState, terms: Sequence[LossTerm], weighting: Weighting
) -> dict[str, Any]:
    columns = {field: [float(x) for x in getattr(state, field)] for field in _NUMBERS}
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "weighting": weighting.name,
        "calls": int(state.calls),
        "terms": {
            term.name: {field: column[index] for field, column in columns.items()}
            | {"seen": bool(state.seen[index])}
            for index, term in enumerate(terms)
        },
    }


def state_from_dict(
    saved: Mapping[str, Any], terms: Sequence[LossTerm], weighting: Weighting
) -> BalancerState:
    """Terms are matched by name, so their order is free."""
    check_format(saved, FORMAT, FORMAT_VERSION)
    if saved.get("weighting") != weighting.name:
        raise ValueError(
            f"the state is from the weighting {saved.get('weighting')!r}, not {weighting.name!r}"
        )
    names, records = [term.name for term in terms], saved.get("terms")
    if not isinstance(records, Mapping) or records.keys() != set(names):
        found = list(records) if isinstance(records, Mapping) else []
        raise ValueError(f"the state is for the terms {found}, not {names}")
    check_integer("the state's count of calls", saved.get("calls"), 0, 2**31 - 1)
    columns = (
        [_number(records[name], name, field) for name in names] for field in (*_NUMBERS, "seen")
    )
    first, previous, ema, carried, seen = columns
    return BalancerState(saved["calls"], first, previous, ema, carried, list(map(bool, seen)))


def _number(record: Any, name: str, field: str) -> float:
    value = record.get(field) if isinstance(record, Mapping) else None
    if not (isinstance(value, int | float) and math.isfinite(value)):
        raise ValueError(f"the state is damaged: {field!r} of term {name!r} is {value!r}")
    return float(value)
