"""Distillation, loss balancing and an attached memory for Hugging Face models.

This package needs the `hf` extra.
"""

from torch_impl.hf._attach import attach_memory
from torch_impl.hf._balanced import BalancedTrainer, BalancerCallback
from torch_impl.hf._callback import MemoryCallback
from torch_impl.hf._chat import ChatDataset
from torch_impl.hf._distillation import DistillationTrainer
from torch_impl.hf._examples import Example, collate_examples
from torch_impl.hf._memory import Memory
from torch_impl.hf._model import MemoryModel
from torch_impl.hf._recall import evaluate_policy, evaluate_recall, score_answers
from torch_impl.hf._settings import AttachSettings
from torch_impl.hf._slab_stats import SlabStatsCallback
from torch_impl.hf._teacher import cache_teacher
from twinspec.teacher_cache import TeacherCache

__all__ = [
    "AttachSettings",
    "BalancedTrainer",
    "BalancerCallback",
    "ChatDataset",
    "DistillationTrainer",
    "Example",
    "Memory",
    "MemoryCallback",
    "MemoryModel",
    "SlabStatsCallback",
    "TeacherCache",
    "attach_memory",
    "cache_teacher",
    "collate_examples",
    "evaluate_policy",
    "evaluate_recall",
    "score_answers",
]
