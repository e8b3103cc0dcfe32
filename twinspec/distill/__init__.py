"""Records, settings and input checks of the bucket loss."""

from twinspec.distill._faults import Fault, raise_first_fault
from twinspec.distill._records import BucketLossOutput, MarkovBias, TeacherTopK
from twinspec.distill._settings import (
    DIVERGENCES,
    DRAFT_POSITION_WEIGHTS,
    EMPTY_SLOT,
    FALLBACK_WEIGHT,
    MASS_TOLERANCE,
    NO_LABEL,
    REVERSE_KL_FLOOR,
    SECOND_DERIVATIVE_ERROR,
    Backend,
    Divergence,
    LossSettings,
    divergence_for,
    even_chunk_size,
)
from twinspec.distill._shapes import check_records, check_shapes

__all__ = [
    "DIVERGENCES",
    "DRAFT_POSITION_WEIGHTS",
    "EMPTY_SLOT",
    "FALLBACK_WEIGHT",
    "MASS_TOLERANCE",
    "NO_LABEL",
    "REVERSE_KL_FLOOR",
    "SECOND_DERIVATIVE_ERROR",
    "Backend",
    "BucketLossOutput",
    "Divergence",
    "Fault",
    "LossSettings",
    "MarkovBias",
    "TeacherTopK",
    "check_records",
    "check_shapes",
    "divergence_for",
    "even_chunk_size",
    "raise_first_fault",
]
