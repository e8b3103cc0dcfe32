"""Distillation from a teacher's cached top-K log-probabilities."""

from torch_impl.distill._loss import bucket_loss
from twinspec.distill import (
    DIVERGENCES,
    DRAFT_POSITION_WEIGHTS,
    BucketLossOutput,
    Divergence,
    MarkovBias,
    TeacherTopK,
)

__all__ = [
    "DIVERGENCES",
    "DRAFT_POSITION_WEIGHTS",
    "BucketLossOutput",
    "Divergence",
    "MarkovBias",
    "TeacherTopK",
    "bucket_loss",
]
