"""Distillation from a teacher's cached top-K log-probabilities."""

from jax_impl.distill._cache import cache_teacher
from jax_impl.distill._loss import bucket_loss
from jax_impl.distill._teacher import restrict_vocabulary, teacher_top_k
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
    "cache_teacher",
    "restrict_vocabulary",
    "teacher_top_k",
]
