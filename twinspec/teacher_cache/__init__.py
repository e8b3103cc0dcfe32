"""Stores a teacher's top-K log-probabilities on disk, for use from either framework."""

from twinspec.teacher_cache._jsonl import cache_jsonl
from twinspec.teacher_cache._manifest import TeacherInfo
from twinspec.teacher_cache._reader import CachedBatch, CachedSequence, TeacherCache
from twinspec.teacher_cache._rows import stored_tokens
from twinspec.teacher_cache._writer import TeacherCacheWriter, rewind_to_damage

__all__ = [
    "CachedBatch",
    "CachedSequence",
    "TeacherCache",
    "TeacherCacheWriter",
    "TeacherInfo",
    "cache_jsonl",
    "rewind_to_damage",
    "stored_tokens",
]
