"""The losses to balance, and the checks of what a step gives for them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from twinspec.checks import check_integer, check_number, unwrap_numbers
from twinspec.optim import suggestion

LAST_STEP = 2**31 - 1


@dataclass(frozen=True)
class Ramp:
    """0 before `start` and from `end` on, 1 from `full` on, and a straight line between.

    Without `full`, the term is switched on at `start`. Without `end`, it stays on.
    """

    start: int = 0
    full: int | None = None
    end: int | None = None

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        check_integer("the ramp's start", self.start, 0, LAST_STEP)
        if self.full is not None:
            check_integer("the ramp's full", self.full, self.start, LAST_STEP)
        if self.end is not None:
            check_integer("the ramp's end", self.end, self.start, LAST_STEP)


@dataclass(frozen=True)
class LossTerm:
    """One loss. It is divided by `scale`, and its base weight is `weight * schedule(step)`.

    Attributes:
        main: Whether the other terms are measured against this one. At most one term is main.
        scale: A typical size of the raw loss, in its unit.
        unit: Only for the report.
        schedule: A `Ramp`, or any function from the step to a number of 0 or more. Under `jit` it gets
            a traced step, as optax's schedules do.
    """

    name: str
    main: bool = False
    weight: float = 1.0
    scale: float = 1.0
    unit: str = ""
    schedule: Ramp | Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        unwrap_numbers(self)
        if not (isinstance(self.name, str) and self.name):
            raise TypeError(f"a term's name is {self.name!r}; pass some text")
        if not isinstance(self.main, bool):
            raise TypeError(f"main of term {self.name!r} is {self.main!r}; pass True or False")
        check_number(f"the weight of term {self.name!r}", self.weight)
        check_number(f"the scale of term {self.name!r}", self.scale, zero=False)
        if not (isinstance(self.schedule, Ramp | None) or callable(self.schedule)):
            raise TypeError(
                f"the schedule of term {self.name!r} is {self.schedule!r}; "
                "pass a Ramp, a function or None"
            )


def checked_terms(terms: Iterable[LossTerm]) -> tuple[tuple[LossTerm, ...], int | None]:
    """The terms, and the index of the main one."""
    if not (found := tuple(terms)):
        raise ValueError("terms is empty; pass a list of LossTerm")
    for term in found:
        if not isinstance(term, LossTerm):
            raise TypeError(f"terms holds {term!r}; pass a list of LossTerm")
    names = [term.name for term in found]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two terms are called {repeated[0]!r}")
    mains = [term.name for term in found if term.main]
    if len(mains) > 1:
        raise ValueError(f"the terms {mains} are all main; give at most one main=True")
    return found, names.index(mains[0]) if mains else None


def check_losses(terms: Sequence[LossTerm], losses: Any, required: Iterable[bool]) -> None:
    """Raise unless `losses` maps known names to real scalars, with every required term among them."""
    names = [term.name for term in terms]
    if not isinstance(losses, Mapping):
        raise TypeError(
            f"the losses are a {type(losses).__name__}; give a dictionary with a scalar for each "
            f"of {names}"
        )
    for name, loss in losses.items():
        if name not in names:
            raise ValueError(
                f"the loss {name!r} is none of the terms {names}{suggestion(name, names)}"
            )
        if loss is None or isinstance(loss, int | float):
            continue
        if not hasattr(loss, "shape") or "complex" in str(loss.dtype):
            kind = getattr(loss, "dtype", type(loss).__name__)
            raise TypeError(f"the loss {name!r} is a {kind}; it must be a real scalar")
        if loss.shape:
            raise ValueError(
                f"the loss {name!r} has shape {list(loss.shape)}; reduce it to a scalar, "
                "such as its mean"
            )
    for name, needed in zip(names, required, strict=True):
        if needed and losses.get(name) is None:
            raise ValueError(f"the losses lack {name!r}, which is active at this step")


def refuse_non_finite(what: str, terms: Sequence[LossTerm], faulty: Iterable[bool]) -> None:
    """`what` is "loss" or "gradient"."""
    if names := [repr(term.name) for term, fault in zip(terms, faulty, strict=True) if fault]:
        raise ValueError(
            f"the {what} of {' and '.join(names)} is not finite; the balancer is left as it was"
        )


def check_activations(terms: Sequence[LossTerm], activations: Iterable[float]) -> None:
    for term, value in zip(terms, activations, strict=True):
        if not 0 <= value < math.inf:
            raise ValueError(
                f"the schedule of term {term.name!r} gave {value}; it must be finite and 0 or more"
            )


def non_finite_step() -> ValueError:
    return ValueError(
        "the combined gradient is not finite, though each term's is: a weight or a combiner's "
        "coefficient is too large or is no number, the derivative of the trunk below features is not "
        "finite, or the step is negative; the balancer is left as it was"
    )
