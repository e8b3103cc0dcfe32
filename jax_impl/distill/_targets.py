"""Turns the teacher, labels and mask into one target for each position, and finds bad values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jax_impl.distill._coefficients import Coefficients
from twinspec.distill import EMPTY_SLOT, MASS_TOLERANCE, NO_LABEL, Fault, LossSettings, TeacherTopK

Faults = dict[str, Fault[Array]]


class Targets(NamedTuple):
    """What each position is scored against.

    A position without a teacher has all its mass in the tail. So does the student's then, and the
    divergence is 0 with no special case.

    Attributes:
        scored: Whether the position counts.
        ids: The teacher's distinct ids in ascending order. An empty slot holds `V`, which scatters drop.
        log_p: The teacher's log-probability of each bucket. The last is the tail.
        label: The label, or `V` where there is none.
        label_weight: The coefficient of the label's cross-entropy.
    """

    scored: Bool[Array, "N"]
    ids: Int[Array, "N K"]
    log_p: Float[Array, "N K+1"]
    label: Int[Array, "N"]
    label_weight: Float[Array, "N"]

    def without_labels(self) -> "Targets":
        return self._replace(label_weight=jnp.zeros_like(self.label_weight))

    def without_teacher(self) -> "Targets":
        return self._replace(ids=self.ids[:, :0], log_p=jnp.zeros_like(self.log_p[:, :1]))


def build_targets(
    teacher: TeacherTopK[Array] | None,
    labels: Int[Array, "N"],
    mask: Shaped[Array, "N"],
    *,
    vocabulary: int,
    dtype: DTypeLike,
    settings: LossSettings,
    coefficients: Coefficients,
) -> tuple[Targets, Faults]:
    """Decides which positions are scored, and against what."""
    unmasked = mask.astype(bool)
    has_label = unmasked & (labels != NO_LABEL)
    if teacher is None:
        scored = has_label
        label_weight = jnp.ones(len(labels), dtype)
        ids = jnp.zeros((len(labels), 0), labels.dtype)
        log_p = jnp.zeros((len(labels), 1), dtype)
        faults: Faults = {}
    else:
        has_teacher = unmasked & (teacher.ids.max(-1) >= 0)
        if teacher.present is not None:
            has_teacher &= teacher.present.astype(bool)
        scored = has_teacher if settings.divergence == "ace" else has_teacher | has_label
        label_weight = jnp.where(has_teacher, coefficients.ce_weight, coefficients.fallback_weight)
        ids, log_p, faults = _teacher_buckets(teacher, has_teacher, vocabulary, dtype)
        if (present := teacher.present) is not None:
            is_not_binary = present != present.astype(bool).astype(present.dtype)
            faults["present"] = Fault(unmasked & is_not_binary, present)

    label_in_range = (labels >= 0) & (labels < vocabulary)
    faults["mask"] = Fault(mask != unmasked.astype(mask.dtype), mask)
    faults["labels"] = Fault(scored & has_label & ~label_in_range, labels)
    targets = Targets(
        scored=scored,
        ids=ids,
        log_p=log_p,
        label=jnp.where(label_in_range, labels, vocabulary),
        label_weight=jnp.where(has_label, label_weight, 0),
    )
    return targets, faults


def _teacher_buckets(
    teacher: TeacherTopK[Array], has_teacher: Bool[Array, "N"], vocabulary: int, dtype: DTypeLike
) -> tuple[Int[Array, "N K"], Float[Array, "N K+1"], Faults]:
    """Returns the distinct ids in ascending order, `V` in other slots, and each bucket's log mass."""
    given = teacher.ids.astype(int)
    ids = jnp.where(has_teacher[:, None] & (given >= 0), jnp.minimum(given, vocabulary), vocabulary)
    # The sort is stable, so the first entry of a repeated id is the one that is kept.
    ids, logp = jax.lax.sort((ids, teacher.logp.astype(dtype)), num_keys=1, is_stable=True)
    ids = ids.at[:, 1:].set(jnp.where(ids[:, 1:] == ids[:, :-1], vocabulary, ids[:, 1:]))
    logp = jnp.where(ids == vocabulary, -jnp.inf, logp)

    given_tail = jnp.where(has_teacher, teacher.tail_mass.astype(dtype), 1)
    has_tail = (ids < vocabulary).sum(-1) < vocabulary
    tail = jnp.where(has_tail & (given_tail > 0), given_tail, 0)

    # Zeroing a tail must not hide that it was far from 0, so both totals have to be near 1.
    totals = jnp.exp(logp).sum(-1, keepdims=True) + jnp.stack([given_tail, tail], axis=-1)
    is_off = ~(jnp.abs(totals - 1) <= MASS_TOLERANCE)
    out_of_range = (given < EMPTY_SLOT) | (given >= vocabulary)
    bad_id = jnp.take_along_axis(given, out_of_range.argmax(-1, keepdims=True), axis=-1)
    faults = {
        "ids": Fault(has_teacher & out_of_range.any(-1), bad_id[:, 0]),
        "mass": Fault(is_off.any(-1), jnp.where(is_off[:, 0], totals[:, 0], totals[:, 1])),
    }
    return ids, jnp.column_stack([logp, jnp.log(tail)]), faults
