"""Error messages for invalid values. Each side finds them on its device, and reports them here."""

from collections.abc import Mapping
from typing import Any, Generic, NamedTuple

import numpy as np
from jaxtyping import Bool, Shaped

from twinspec.distill._records import ArrayT
from twinspec.distill._settings import EMPTY_SLOT, MASS_TOLERANCE, NO_LABEL

# In order of priority, since a bad id also makes the mass wrong.
_MESSAGES = {
    "mask": "mask is {value} at position {position}; it must be 0 or 1 (scale with weights=)",
    "present": "teacher.present is {value} at position {position}; it must be 0 or 1",
    "ids": (
        "teacher.ids holds {value} at position {position}; an id must be in [0, {vocabulary}), "
        f"or {EMPTY_SLOT} for an empty slot"
    ),
    "labels": (
        "labels is {value} at position {position}; a label must be in [0, {vocabulary}), "
        f"or {NO_LABEL} for none"
    ),
    "previous": (
        "markov.previous is {value} at position {position}; it must be in [0, {previous_size}) "
        "wherever a position is scored"
    ),
    "mass": (
        "the teacher's mass is {value:.4g} at position {position}; exp(teacher.logp) over distinct "
        f"ids plus teacher.tail_mass must be within {MASS_TOLERANCE} of 1 "
        "(were raw logits passed as logp?)"
    ),
    "weights": "weights is {value} at position {position}; it must be finite, "
    "and negative only with a normalizer, or without the mean",
    "normalizer": "normalizer is {value}, but position {position} is scored; "
    "it must be finite and above 0",
}


class Fault(NamedTuple, Generic[ArrayT]):
    """Whether each position breaks one rule, and the value to report if it does."""

    broken: Bool[ArrayT, "N"]
    value: Shaped[ArrayT, "N"]


def raise_first_fault(
    faults: Mapping[str, Fault[Any]], *, batch: tuple[int, ...], vocabulary: int, previous_size: int
) -> None:
    """Raises `ValueError` for the first broken rule, naming its first position."""
    for rule, message in _MESSAGES.items():
        if rule in faults and faults[rule].broken.any():
            row = faults[rule].broken.tolist().index(True)
            raise ValueError(
                message.format(
                    value=faults[rule].value[row].item(),
                    position=[int(axis) for axis in np.unravel_index(row, batch or (1,))],
                    vocabulary=vocabulary,
                    previous_size=previous_size,
                )
            )
