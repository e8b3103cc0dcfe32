"""Distillation from a teacher's cached top-K log-probabilities."""

from torch_impl.distill._loss import bucket_loss
from torch_impl.distill._teacher import restrict_vocabulary, teacher_top_k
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
    "restrict_vocabulary",
    "teacher_top_k",
]
