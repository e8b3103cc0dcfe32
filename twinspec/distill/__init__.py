"""Records, settings and input checks of the bucket loss."""

from twinspec.distill._faults import Fault, raise_first_fault
from twinspec.distill._records import BucketLossOutput, MarkovBias, TeacherTopK, at_temperature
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
    Reduction,
    divergence_for,
    even_chunk_size,
)
from twinspec.distill._shapes import (
    bad_kept_id,
    check_records,
    check_reduction,
    check_restriction,
    check_shapes,
    check_teacher_record,
    check_top_k,
)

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
    "Reduction",
    "TeacherTopK",
    "at_temperature",
    "bad_kept_id",
    "check_records",
    "check_reduction",
    "check_restriction",
    "check_shapes",
    "check_teacher_record",
    "check_top_k",
    "divergence_for",
    "even_chunk_size",
    "raise_first_fault",
]
