"""Turns the teacher, labels and mask into one target for each position, and finds bad values."""

import math
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from twinspec.distill import EMPTY_SLOT, MASS_TOLERANCE, NO_LABEL, Fault, LossSettings, TeacherTopK

Faults = dict[str, Fault[Tensor]]


class Targets(NamedTuple):
    """What each position is scored against.

    A position without a teacher has all its mass in the tail. So does the student's then, and the
    divergence is 0 with no special case.

    Attributes:
        scored: Whether the position counts.
        ids: The teacher's distinct ids in ascending order. An empty slot holds 0.
        filled: False in an empty slot. Torch's scatters have no index that they drop.
        log_p: The teacher's log-probability of each bucket. The last is the tail.
        label: The label, or 0 where there is none.
        label_weight: The coefficient of the label's cross-entropy.
    """

    scored: Bool[Tensor, "N"]
    ids: Int[Tensor, "N K"]
    filled: Bool[Tensor, "N K"]
    log_p: Float[Tensor, "N K+1"]
    label: Int[Tensor, "N"]
    label_weight: Float[Tensor, "N"]

    def without_labels(self) -> "Targets":
        return self._replace(label_weight=torch.zeros_like(self.label_weight))

    def without_teacher(self) -> "Targets":
        log_p = torch.zeros_like(self.log_p[:, :1])
        return self._replace(ids=self.ids[:, :0], filled=self.filled[:, :0], log_p=log_p)


def build_targets(
    teacher: TeacherTopK[Tensor] | None,
    labels: Int[Tensor, "N"],
    mask: Shaped[Tensor, "N"],
    *,
    vocabulary: int,
    dtype: torch.dtype,
    settings: LossSettings,
) -> tuple[Targets, Faults]:
    """Decides which positions are scored, and against what."""
    is_unmasked, has_label = mask != 0, labels != NO_LABEL
    label_weight = has_label.to(dtype)
    if teacher is None:
        scored = is_unmasked & has_label
        ids = labels.new_zeros(len(labels), 0)
        log_p = label_weight.new_zeros(len(labels), 1)
        faults: Faults = {}
    else:
        has_teacher = is_unmasked & (teacher.ids.long() >= 0).any(-1)
        if teacher.present is not None:
            has_teacher = has_teacher & (teacher.present != 0)
        scored = (
            has_teacher if settings.divergence == "ace" else has_teacher | (is_unmasked & has_label)
        )
        label_weight = torch.where(
            has_teacher, label_weight * settings.ce_weight, label_weight * settings.fallback_weight
        )
        ids, log_p, faults = _teacher_buckets(teacher, has_teacher, vocabulary, dtype)
        if (present := teacher.present) is not None:
            faults["present"] = Fault(is_unmasked & (present != 0) & (present != 1), present)

    faults["mask"] = Fault(is_unmasked & (mask != 1), mask)
    faults["labels"] = Fault(scored & has_label & ((labels < 0) | (labels >= vocabulary)), labels)
    targets = Targets(
        scored=scored,
        ids=ids.clamp(min=0),
        filled=ids >= 0,
        log_p=log_p,
        label=labels.clamp(0, vocabulary - 1),
        label_weight=label_weight,
    )
    return targets, faults


def _teacher_buckets(
    teacher: TeacherTopK[Tensor],
    has_teacher: Bool[Tensor, "N"],
    vocabulary: int,
    dtype: torch.dtype,
) -> tuple[Int[Tensor, "N K"], Float[Tensor, "N K+1"], Faults]:
    """Returns the distinct ids in ascending order, -1 in other slots, and each bucket's log mass."""
    given = teacher.ids.long()
    usable = has_teacher[:, None] & (given >= 0) & (given < vocabulary)
    # The sort is stable, so the first entry of a repeated id is the one that is kept.
    ids, order = torch.where(usable, given, vocabulary).sort(dim=-1, stable=True)
    is_first = ids.diff(dim=-1, prepend=torch.full_like(ids[:, :1], -1)) != 0
    filled = is_first & (ids < vocabulary)
    logp = torch.where(filled, teacher.logp.detach().to(dtype).gather(-1, order), -math.inf)

    given_tail = torch.where(has_teacher, teacher.tail_mass.detach().to(dtype), 1)
    tail = torch.where(filled.sum(-1) == vocabulary, 0, given_tail.clamp(min=0))

    # Zeroing a tail must not hide that it was far from 0, so both totals have to be near 1.
    top_mass = logp.exp().sum(-1)
    mass = top_mass + torch.where(_near_one(top_mass + given_tail), tail, given_tail)
    lowest, highest = given.amin(-1), given.amax(-1)
    faults = {
        "ids": Fault(
            has_teacher & ((lowest < EMPTY_SLOT) | (highest >= vocabulary)),
            torch.where(highest >= vocabulary, highest, lowest),
        ),
        "mass": Fault(~_near_one(mass), mass),
    }
    log_p = torch.cat([logp, tail.log()[:, None]], dim=-1)
    return torch.where(filled, ids, EMPTY_SLOT), log_p, faults


def _near_one(mass: Float[Tensor, "N"]) -> Bool[Tensor, "N"]:
    return (mass - 1).abs() <= MASS_TOLERANCE
