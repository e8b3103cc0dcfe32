"""A `lax.cond` that traces only one branch if its condition is static."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

ResultT = TypeVar("ResultT")


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def cond(condition: Any, then: Callable[[], ResultT], otherwise: Callable[[], ResultT]) -> ResultT:
    if is_traced(condition):
        result: ResultT = jax.lax.cond(condition, then, otherwise)
        return result
    return then() if condition else otherwise()
