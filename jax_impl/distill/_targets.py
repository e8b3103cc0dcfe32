"""Turns the teacher, labels and mask into one clean target for each position, and finds faults."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jax_impl.distill._coefficients import Coefficients
from twinspec.distill import EMPTY_SLOT, MASS_TOLERANCE, NO_LABEL, Fault, TeacherTopK

Faults = dict[str, Fault[Array]]


class Targets(NamedTuple):
    """What each position is scored against. An unused index is `V`, which scatters drop.

    A position without a teacher has all its mass in the tail, where the student's must then be too:
    its divergence is 0 with no special case.
    """

    scored: Bool[Array, "N"]
    ids: Int[Array, "N K"]
    log_p: Float[Array, "N K+1"]
    label: Int[Array, "N"]
    label_weight: Float[Array, "N"]

    def without_teacher(self) -> "Targets":
        return self._replace(ids=self.ids[:, :0], log_p=jnp.zeros_like(self.log_p[:, :1]))


def build_targets(
    teacher: TeacherTopK[Array] | None,
    labels: Int[Array, "N"],
    mask: Shaped[Array, "N"],
    *,
    vocabulary: int,
    divergence: str,
    coefficients: Coefficients,
) -> tuple[Targets, Faults]:
    """Decide which positions are scored, and on what."""
    dtype = coefficients.ce_weight.dtype
    unmasked = mask.astype(bool)
    labelled = unmasked & (labels != NO_LABEL)
    if teacher is None:
        scored = labelled
        label_weight = jnp.ones(len(labels), dtype)
        ids = jnp.zeros((len(labels), 0), labels.dtype)
        log_p = jnp.zeros((len(labels), 1), dtype)
        faults: Faults = {}
    else:
        taught = unmasked & (teacher.ids.max(-1) >= 0)
        if teacher.present is not None:
            taught &= teacher.present.astype(bool)
        scored = taught if divergence == "ace" else taught | labelled
        label_weight = jnp.where(taught, coefficients.ce_weight, coefficients.fallback_weight)
        ids, log_p, faults = _teacher_buckets(teacher, taught, vocabulary, dtype)
        if (present := teacher.present) is not None:
            is_stray = present != present.astype(bool).astype(present.dtype)
            faults["present"] = Fault(unmasked & is_stray, present)

    label_in_range = (labels >= 0) & (labels < vocabulary)
    faults["mask"] = Fault(mask != unmasked.astype(mask.dtype), mask)
    faults["labels"] = Fault(scored & labelled & ~label_in_range, labels)
    targets = Targets(
        scored=scored,
        ids=ids,
        log_p=log_p,
        label=jnp.where(label_in_range, labels, vocabulary),
        label_weight=jnp.where(labelled, label_weight, 0),
    )
    return targets, faults


def _teacher_buckets(
    teacher: TeacherTopK[Array], taught: Bool[Array, "N"], vocabulary: int, dtype: DTypeLike
) -> tuple[Int[Array, "N K"], Float[Array, "N K+1"], Faults]:
    """The distinct ids in rising order, `V` in other slots, and each bucket's log mass."""
    given = teacher.ids.astype(int)
    ids = jnp.where(taught[:, None] & (given >= 0), jnp.minimum(given, vocabulary), vocabulary)
    # The sort is stable, so of a repeated id the first entry leads its run.
    ids, logp = jax.lax.sort((ids, teacher.logp.astype(dtype)), num_keys=1, is_stable=True)
    ids = ids.at[:, 1:].set(jnp.where(ids[:, 1:] == ids[:, :-1], vocabulary, ids[:, 1:]))
    logp = jnp.where(ids == vocabulary, -jnp.inf, logp)

    given_tail = jnp.where(taught, teacher.tail_mass.astype(dtype), 1)
    has_tail = (ids < vocabulary).sum(-1) < vocabulary
    tail = jnp.where(has_tail & (given_tail > 0), given_tail, 0)

    # Zeroing a tail must not hide that it was far from 0, so both totals have to be near 1.
    totals = jnp.exp(logp).sum(-1, keepdims=True) + jnp.stack([given_tail, tail], axis=-1)
    off = ~(jnp.abs(totals - 1) <= MASS_TOLERANCE)
    out_of_range = (given < EMPTY_SLOT) | (given >= vocabulary)
    culprit = jnp.take_along_axis(given, out_of_range.argmax(-1, keepdims=True), axis=-1)
    faults = {
        "ids": Fault(taught & out_of_range.any(-1), culprit[:, 0]),
        "mass": Fault(off.any(-1), jnp.where(off[:, 0], totals[:, 0], totals[:, 1])),
    }
    return ids, jnp.column_stack([logp, jnp.log(tail)]), faults
