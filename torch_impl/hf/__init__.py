"""Hugging Face models with gradtwin's components. Needs the `hf` extra."""

from torch_impl.hf._teacher import cache_teacher
from twinspec.teacher_cache import TeacherCache

__all__ = ["TeacherCache", "cache_teacher"]
