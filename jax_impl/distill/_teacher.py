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
    at_temperature,
    bad_kept_id,
    check_restriction,
    check_teacher_record,
    check_top_k,
)


def teacher_top_k(
    logits: Float[Array, "*batch V"], k: int, temperature: Scalar = 1.0
) -> TeacherTopK[Array]:
    """Reduces a teacher's logits to its `k` likeliest tokens and the probability of all others.

    The tail is summed over the other tokens rather than subtracted from 1, so a small one is accurate.

        p         = softmax(logits / temperature)
        ids       = the k tokens of highest p
        logp      = log(p[ids])
        tail_mass = the sum of p over all other tokens

    Args:
        logits: The teacher's logits, `[*batch, V]`. No gradient flows back to them.
        k: How many tokens to keep, from 1 to V. Ties go to the lower id. It is static.
        temperature: A positive number. Pass the same one to `bucket_loss`. It may be traced, and an
            invalid one then gives NaN.

    Returns:
        A `TeacherTopK` with `ids` and `logp` of shape `[*batch, k]`, likeliest first, and `tail_mass`
        of shape `[*batch]`. Its floats are float32, or float64 if the logits are.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax_impl.distill import teacher_top_k
        >>> logits = jnp.log(jnp.array([[1.0, 4.0, 3.0]]))  # p = [1/8, 4/8, 3/8]
        >>> teacher = teacher_top_k(logits, k=2)
        >>> teacher.ids.tolist(), round(teacher.tail_mass.item(), 4)
        ([[1, 2]], 0.125)
    """
    logits = jnp.asarray(logits)
    check_top_k(logits, k)
    is_array = hasattr(temperature, "shape")
    check_array("temperature", temperature if is_array else None, "any", ())
    if not isinstance(temperature, jax.core.Tracer):
        check_number("temperature", float(temperature) if is_array else temperature, zero=False)
    teacher: TeacherTopK[Array] = _top_k(logits, k, temperature)
    if isinstance(temperature, int | float) and temperature != 1:
        return at_temperature(teacher, temperature)
    return teacher


def restrict_vocabulary(
    teacher: TeacherTopK[Any], kept_ids: Int[Array, "V_kept"]
) -> TeacherTopK[Array]:
    """Adapts a teacher to a student whose head is `head[kept_ids]`.

    The probability of each token that is not kept moves to the tail, and its slot becomes empty. A
    position that keeps none of its tokens has no teacher. The caller must renumber any labels.

    Args:
        teacher: A teacher over the whole vocabulary.
        kept_ids: The distinct ids that the student keeps, `[V_kept]`, in the order of its head's rows.

    Returns:
        A `TeacherTopK` of the same shapes, whose ids are indices into `kept_ids`.

    Raises:
        ValueError: If `kept_ids` holds a negative or repeated id. Under `jit` that gives a NaN
            `tail_mass` instead.

    Examples:
        Token 7 is not kept, and token 3 becomes token 1.

        >>> import jax.numpy as jnp
        >>> from jax_impl.distill import TeacherTopK, restrict_vocabulary
        >>> teacher = TeacherTopK([[7, 3]], jnp.log(jnp.array([[0.5, 0.25]])), [0.25])
        >>> restricted = restrict_vocabulary(teacher, kept_ids=[9, 3, 4])
        >>> restricted.ids.tolist(), round(restricted.tail_mass.item(), 4)
        ([[-1, 1]], 0.75)
    """
    check_teacher_record(teacher)
    teacher = type(teacher)(*(None if field is None else jnp.asarray(field) for field in teacher))
    kept_ids = jnp.asarray(kept_ids)
    check_restriction(teacher, kept_ids)
    restricted: TeacherTopK[Array]
    restricted, is_bad = _restrict(teacher, kept_ids)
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
    _, ids = jax.lax.top_k(jnp.where(logits == 0, 0, logits), k)  # It would rank -0.0 below 0.0
    log_p = jax.nn.log_softmax((logits - logits.max(-1, keepdims=True)) / temperature)
    rest = jnp.put_along_axis(jnp.exp(log_p), ids, 0, axis=-1, inplace=False)
    return TeacherTopK(ids, jnp.take_along_axis(log_p, ids, axis=-1), rest.sum(-1))


@jax.jit
def _restrict(
    teacher: TeacherTopK[Array], kept_ids: Int[Array, "V_kept"]
) -> tuple[TeacherTopK[Array], Bool[Array, "V_kept"]]:
    teacher = jax.lax.stop_gradient(teacher)
    ids, kept_ids = teacher.ids.astype(int), kept_ids.astype(int)
    order = jnp.argsort(kept_ids)
    new_ids = order.at[jnp.searchsorted(kept_ids, ids, sorter=order)].get(mode="clip")
    is_dropped = (ids >= 0) & (kept_ids[new_ids] != ids)

    is_float64 = jnp.float64 in (teacher.logp.dtype, teacher.tail_mass.dtype)
    logp, tail_mass = (x.astype(jnp.float64 if is_float64 else jnp.float32) for x in teacher[1:3])
    # The sort is stable, so the first entry of a repeated id is the one that counts.
    sorted_ids, mass = jax.lax.sort((ids, jnp.where(is_dropped, jnp.exp(logp), 0)), num_keys=1)
    is_repeat = sorted_ids[..., 1:] == sorted_ids[..., :-1]
    tail_mass += mass[..., 0] + jnp.where(is_repeat, 0, mass[..., 1:]).sum(-1)

    is_bad = (kept_ids < 0) | _is_repeated(kept_ids, order)
    restricted = type(teacher)(
        jnp.where(is_dropped, EMPTY_SLOT, jnp.where(ids < 0, ids, new_ids.astype(int))),
        jnp.where(is_dropped, -jnp.inf, logp),
        jnp.where(is_bad.any(), jnp.nan, tail_mass),
        teacher.present,
    )
    return restricted, is_bad


def _is_repeated(ids: Int[Array, "N"], order: Int[Array, "N"]) -> Bool[Array, "N"]:
    return jnp.zeros(len(ids), bool).at[order[1:]].set(ids[order[1:]] == ids[order[:-1]])
