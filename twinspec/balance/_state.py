"""A balancer's state, and the dictionary that both sides save it as."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxtyping import Bool, Float, Int

from twinspec.balance._gradient_weightings import Annealing
from twinspec.balance._loss_weightings import ReLoBRaLo, ReLoBRaLoStyle
from twinspec.balance._settings import Fixed
from twinspec.balance._terms import LossTerm
from twinspec.balance._weighting import Weighting
from twinspec.checks import check_format, check_integer

FORMAT = "gradtwin balancer"
FORMAT_VERSION = 1

_NUMBERS = ("first", "previous", "ema", "carried")


class BalancerState(NamedTuple):
    """What a balancer keeps between steps.

    In JAX it is a pytree of arrays, which `Balancer.init` creates and `Balancer.grad` takes and returns.
    The torch balancer keeps its own, as lists. Every field from `first` to `weights` has shape
    `[terms]`, and all losses in it are normalised.

    Attributes:
        calls: The number of updates so far.
        first: Each term's first loss that was finite and not 0. It is 0 until there is one.
        previous: The latest such loss. It is 0 until there is one.
        ema: The exponential moving average of the finite losses. It is 0 until there is one.
        carried: The weighting's own number for each term, such as the factor `s` in its formula.
        seen: Whether the term has had a finite loss.
        weights: The weights of the last update, in which an absent term kept its own. They are NaN if a
            loaded state did not hold them.
        extra: The weighting's further arrays of shape `[terms]`, such as Adam's moments.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.balance import Balancer, LossTerm
        >>> balancer = Balancer([LossTerm("fit", scale=2.0)])
        >>> _, state, _ = balancer.grad(lambda x: {"fit": x**2}, jnp.array(4.0), balancer.init(), step=0)
        >>> int(state.calls), state.first.tolist()
        (1, [8.0])
    """

    calls: Int[Any, ""]
    first: Float[Any, "terms"]
    previous: Float[Any, "terms"]
    ema: Float[Any, "terms"]
    carried: Float[Any, "terms"]
    seen: Bool[Any, "terms"]
    weights: Any = None
    extra: tuple[Float[Any, "terms"], ...] = ()


def initial_state(count: int, weighting: Weighting) -> BalancerState:
    zeros = [0.0] * count
    extra = (zeros,) * weighting.extra_numbers
    return BalancerState(0, zeros, zeros, zeros, [1.0] * count, [False] * count, zeros, extra)


def missing_weights_error() -> ValueError:
    return ValueError(
        "update is False, but the state was saved without its last weights; first take a step that updates"
    )


def state_to_dict(
    state: BalancerState, terms: Sequence[LossTerm], weighting: Weighting
) -> dict[str, Any]:
    columns = {field: getattr(state, field) for field in _NUMBERS}
    columns |= dict(zip(_extra_fields(weighting), state.extra, strict=True))
    if state.weights is not None and all(map(math.isfinite, state.weights)):
        columns["weight"] = state.weights
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "weighting": weighting.name,
        "calls": int(state.calls),
        "terms": {
            term.name: {field: float(column[index]) for field, column in columns.items()}
            | {"seen": bool(state.seen[index])}
            for index, term in enumerate(terms)
        },
    }


def state_from_dict(
    saved: Mapping[str, Any], terms: Sequence[LossTerm], weighting: Weighting
) -> BalancerState:
    """Terms are matched by name, so their order may differ."""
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

    def column(field: str) -> list[float]:
        return [_number(records[name], name, field) for name in names]

    first, previous, ema, carried = map(column, _NUMBERS)
    has_weights = "weight" in records[names[0]]
    weights = column("weight") if has_weights else _implied_weights(carried, terms, weighting)
    seen, extra = list(map(bool, column("seen"))), tuple(map(column, _extra_fields(weighting)))
    return BalancerState(saved["calls"], first, previous, ema, carried, seen, weights, extra)


def _extra_fields(weighting: Weighting) -> list[str]:
    return [f"extra_{index}" for index in range(weighting.extra_numbers)]


def _implied_weights(
    carried: list[float], terms: Sequence[LossTerm], weighting: Weighting
) -> list[float]:
    """Version 0.1 saved neither the last weights nor their step."""
    if isinstance(weighting, ReLoBRaLoStyle):
        return carried
    if isinstance(weighting, Fixed | ReLoBRaLo | Annealing) and not any(t.schedule for t in terms):
        return [term.weight * factor for term, factor in zip(terms, carried, strict=True)]
    return [math.nan] * len(terms)


def _number(record: Any, name: str, field: str) -> float:
    value = record.get(field) if isinstance(record, Mapping) else None
    if not (isinstance(value, int | float) and math.isfinite(value)):
        raise ValueError(f"the state is damaged: {field!r} of term {name!r} is {value!r}")
    return float(value)
