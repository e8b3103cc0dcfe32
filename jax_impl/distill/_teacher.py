"""Makes a `TeacherTopK` from a live teacher's logits, and fits one to a smaller vocabulary."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_impl.distill._coefficients import Scalar
from twinspec.checks import check_array, check_number
from twinspec.distill import (
    EMPTY_SLOT,
    TeacherTopK,
    bad_kept_id,
    check_restriction,
    check_teacher_record,
    check_top_k,
)


def teacher_top_k(
    logits: Float[Array, "*batch V"], k: int, temperature: Scalar = 1.0
) -> TeacherTopK[Array]:
    """Cut `softmax(logits / temperature)` down to its `k` likeliest tokens and a tail.

    Example:
        >>> teacher = teacher_top_k(jnp.log(jnp.array([[1.0, 4.0, 3.0]])), k=1)
        >>> teacher.ids.tolist(), round(teacher.tail_mass.item(), 6)
        ([[1]], 0.5)

    Args:
        logits: The teacher's. No gradient flows back to them.
        k: How many tokens to keep; static. Of equal logits, the lower id comes first.
        temperature: Give `bucket_loss` the same one. It may be traced; a bad one then gives NaN.

    Returns:
        The tokens, likeliest first, in float32 or wider. The tail is summed over the other tokens,
        so it keeps its digits however small it is.
    """
    logits = jnp.asarray(logits)
    check_top_k(logits, k)
    is_array = hasattr(temperature, "shape")
    check_array("temperature", temperature if is_array else None, "any", ())
    if not isinstance(temperature, jax.core.Tracer):
        check_number("temperature", float(temperature) if is_array else temperature, zero=False)
    teacher: TeacherTopK[Array] = _top_k(logits, k, temperature)
    return teacher


def restrict_vocabulary(
    teacher: TeacherTopK[Any], kept_ids: Int[Array, "V_kept"]
) -> TeacherTopK[Array]:
    """Fit a teacher to a student whose head is `head[kept_ids]`. Other tokens join the tail.

    Example:
        >>> teacher = TeacherTopK([[7, 3]], jnp.log(jnp.array([[0.5, 0.25]])), [0.25])
        >>> kept = restrict_vocabulary(teacher, [9, 3, 4])
        >>> kept.ids.tolist(), kept.tail_mass.tolist()
        ([[-1, 1]], [0.75])

    Args:
        teacher: Over the whole vocabulary.
        kept_ids: Distinct ids, in the order of the student's rows. Under `jit`, others give NaN.

    Returns:
        A teacher whose ids are places in `kept_ids`. Labels must be renumbered likewise. A position
        that keeps none of its tokens has no teacher.
    """
    check_teacher_record(teacher)
    teacher = TeacherTopK(*(None if field is None else jnp.asarray(field) for field in teacher))
    kept_ids = jnp.asarray(kept_ids)
    check_restriction(teacher, kept_ids)
    restricted: TeacherTopK[Array]
    restricted, is_bad = _restricted(teacher, kept_ids)
    if not isinstance(is_bad, jax.core.Tracer) and is_bad.any():
        raise bad_kept_id(int(kept_ids[is_bad].min()))
    return restricted


@partial(jax.jit, static_argnames="k")
def _top_k(logits: Float[Array, "*batch V"], k: int, temperature: Scalar) -> TeacherTopK[Array]:
    dtype = jnp.float64 if logits.dtype == jnp.float64 else jnp.float32
    logits, temperature = jax.lax.stop_gradient(
        (logits.astype(dtype), jnp.asarray(temperature, dtype))
    )
    temperature = jnp.where((temperature > 0) & (temperature < jnp.inf), temperature, jnp.nan)
    _, ids = jax.lax.top_k(jnp.where(logits == 0, 0, logits), k)  # which ranks -0.0 below 0.0
    log_p = jax.nn.log_softmax((logits - logits.max(-1, keepdims=True)) / temperature)
    rest = jnp.put_along_axis(jnp.exp(log_p), ids, 0, axis=-1, inplace=False)
    return TeacherTopK(ids, jnp.take_along_axis(log_p, ids, axis=-1), rest.sum(-1))


@jax.jit
def _restricted(
    teacher: TeacherTopK[Array], kept_ids: Int[Array, "V_kept"]
) -> tuple[TeacherTopK[Array], Bool[Array, "V_kept"]]:
    teacher = jax.lax.stop_gradient(teacher)
    ids, kept_ids = teacher.ids.astype(int), kept_ids.astype(int)
    order = jnp.argsort(kept_ids)
    places = order.at[jnp.searchsorted(kept_ids, ids, sorter=order)].get(mode="clip")
    is_dropped = (ids >= 0) & (kept_ids[places] != ids)

    is_wide = jnp.float64 in (teacher.logp.dtype, teacher.tail_mass.dtype)
    logp, tail_mass = (x.astype(jnp.float64 if is_wide else jnp.float32) for x in teacher[1:3])
    # The sort is stable, so of a repeated id the first entry leads its run.
    runs, mass = jax.lax.sort((ids, jnp.where(is_dropped, jnp.exp(logp), 0)), num_keys=1)
    tail_mass += mass[..., 0] + jnp.where(runs[..., 1:] == runs[..., :-1], 0, mass[..., 1:]).sum(-1)

    is_bad = (kept_ids < 0) | _is_repeated(kept_ids, order)
    restricted = TeacherTopK(
        jnp.where(is_dropped, EMPTY_SLOT, jnp.where(ids < 0, ids, places.astype(int))),
        jnp.where(is_dropped, -jnp.inf, logp),
        jnp.where(is_bad.any(), jnp.nan, tail_mass),
        teacher.present,
    )
    return restricted, is_bad


def _is_repeated(ids: Int[Array, "N"], order: Int[Array, "N"]) -> Bool[Array, "N"]:
    return jnp.zeros(len(ids), bool).at[order[1:]].set(ids[order[1:]] == ids[order[:-1]])
