"""The losses to balance, and the checks of what a step gives for them."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from twinspec.checks import check_integer, check_number, unwrap_numbers
from twinspec.optim import suggestion

LAST_STEP = 2**31 - 1


@dataclass(frozen=True)
class Ramp:
    """A schedule that switches a term on, linearly or at once, and may switch it off again.

    Its value at a step is:

        0                                  if step < start or step >= end
        (step - start) / (full - start)    else if step < full
        1                                  otherwise

    Attributes:
        start: The step at which the ramp begins.
        full: The step at which it reaches 1. With None, it is 1 from `start` on.
        end: The step from which it is 0 again. With None, it stays on.

    Examples:
        >>> import torch
        >>> from torch_impl.balance import Balancer, LossTerm, Ramp
        >>> balancer = Balancer([LossTerm("pde", schedule=Ramp(start=10, full=20, end=30))])
        >>> x = torch.ones((), requires_grad=True)
        >>> reports = [balancer.backward({"pde": x}, [x], step=step) for step in (10, 15, 20, 30)]
        >>> [report.activation["pde"] for report in reports]
        [0.0, 0.5, 1.0, 0.0]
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
    """Describes one of the losses that a balancer combines.

    The weightings' formulas use these quantities:

        L = raw loss / scale           the normalised loss
        g = gradient of L
        b = weight * schedule(step)    the base weight

    A term is inactive while `b` is 0. It is then not differentiated, and its loss may be NaN or left out.

    Attributes:
        name: The term's key in the losses and in the report.
        main: Whether the other terms are measured against this one. At most one term is main, and only
            `gradient_statistics`, `annealing` and `protect_main` need one.
        weight: A constant factor of 0 or more.
        scale: A typical size of the raw loss, above 0.
        unit: The raw loss's unit. It only labels the saved report.
        schedule: A `Ramp`, or any function from the step to a number of 0 or more. Under `jax.jit` the
            function gets a traced step, as optax's schedules do. None is a constant 1.

    Examples:
        >>> import torch
        >>> from torch_impl.balance import Balancer, LossTerm
        >>> term = LossTerm("pressure", weight=0.5, scale=100.0, unit="Pa^2")
        >>> x = torch.ones((), requires_grad=True)
        >>> report = Balancer([term]).backward({"pressure": 400 * x}, [x], step=0)
        >>> report.normalized, report.total, x.grad
        ({'pressure': 4.0}, 2.0, tensor(2.))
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
            raise TypeError(f"a term's name is {self.name!r}; pass a non-empty string")
        if not isinstance(self.main, bool):
            raise TypeError(f"main of term {self.name!r} is {self.main!r}; pass True or False")
        check_number(f"the weight of term {self.name!r}", self.weight)
        check_number(f"the scale of term {self.name!r}", self.scale, zero=False)
        if not (isinstance(self.schedule, Ramp | None) or callable(self.schedule)):
            raise TypeError(
                f"the schedule of term {self.name!r} is {self.schedule!r}; "
                "pass a Ramp, a function or None"
            )


class OptionalLoss(NamedTuple):
    """A loss that counts as None unless `present` is true, for when that is decided under `jax.jit`.

    Attributes:
        value: The loss. If it is not present, it and its gradient may be anything, such as NaN.
        present: A boolean scalar, which says whether the batch has labels for the term.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jax_impl.balance import Balancer, LossTerm, OptionalLoss
        >>> balancer = Balancer([LossTerm("fit"), LossTerm("rare")])
        >>> def loss_fn(x, labelled):
        ...     return {"fit": x.sum(), "rare": OptionalLoss(x.mean(where=labelled), labelled.any())}
        >>> @jax.jit
        ... def gradient(labelled):
        ...     return balancer.grad(loss_fn, jnp.ones(2), balancer.init(), labelled, step=0)[0]
        >>> gradient(jnp.array([True, False])).tolist(), gradient(jnp.array([False, False])).tolist()
        ([2.0, 1.0], [1.0, 1.0])
    """

    value: Any
    present: Any


def checked_terms(terms: Iterable[LossTerm]) -> tuple[tuple[LossTerm, ...], int | None]:
    """Returns the terms as a tuple, and the index of the main one."""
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
    """Raises unless `losses` maps known names to real scalars, with every required term among them."""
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
        if isinstance(loss, OptionalLoss):
            _check_presence(name, loss.present)
            loss = loss.value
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
        if needed and name not in losses:
            raise ValueError(
                f"the losses lack {name!r}, which is active at this step; "
                "if this batch has no labels for it, give None"
            )


def _check_presence(name: str, present: Any) -> None:
    kind = getattr(present, "dtype", type(present).__name__)
    shape = list(getattr(present, "shape", ()))
    if "bool" not in str(kind) or shape:
        raise TypeError(
            f"present of the loss {name!r} is {kind}{shape}; "
            "it must be one bool, such as mask.any()"
        )


def raise_if_non_finite(what: str, terms: Sequence[LossTerm], non_finite: Iterable[bool]) -> None:
    """`what` is "loss" or "gradient"."""
    if names := [repr(term.name) for term, flag in zip(terms, non_finite, strict=True) if flag]:
        raise ValueError(
            f"the {what} of {' and '.join(names)} is not finite; the balancer is left as it was"
        )


def check_activations(terms: Sequence[LossTerm], activations: Iterable[float]) -> None:
    for term, value in zip(terms, activations, strict=True):
        if not 0 <= value < math.inf:
            raise ValueError(
                f"the schedule of term {term.name!r} gave {value}; it must be finite and 0 or more"
            )


def non_finite_step_error() -> ValueError:
    return ValueError(
        "the combined gradient is not finite, though each term's is: a weight or a combiner's "
        "coefficient is too large or is NaN, the derivative of the trunk below features is not "
        "finite, or the step is negative; the balancer is left as it was"
    )
