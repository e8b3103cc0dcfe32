"""Distillation, loss balancing and an attached memory for Hugging Face models.

This package needs the `hf` extra.
"""

from torch_impl.hf._callbacks.balanced import BalancedTrainer, BalancerCallback
from torch_impl.hf._callbacks.slab_stats import SlabStatsCallback
from torch_impl.hf._chat_dataset import ChatDataset
from torch_impl.hf._distillation.teacher import cache_teacher
from torch_impl.hf._distillation.trainer import DistillationTrainer
from torch_impl.hf._examples import Example, collate_examples
from torch_impl.hf._memory.attach import attach_memory
from torch_impl.hf._memory.callback import MemoryCallback
from torch_impl.hf._memory.contents import Memory
from torch_impl.hf._memory.model import MemoryModel
from torch_impl.hf._memory.recall import evaluate_policy, evaluate_recall, score_answers
from torch_impl.hf._memory.settings import AttachSettings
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
