"""AdamW grouped by slab and role, with statistics for each group."""

from torch_impl.optim._adamw import SlabAdamW
from torch_impl.optim._groups import build_groups
from torch_impl.optim._stats import StatsRecorder
from twinspec.optim import AUTO_RULES, SLAB_RULES, Group, GroupRules, GroupStats, Rule, StepStats

__all__ = [
    "AUTO_RULES",
    "SLAB_RULES",
    "Group",
    "GroupRules",
    "GroupStats",
    "Rule",
    "SlabAdamW",
    "StatsRecorder",
    "StepStats",
    "build_groups",
]
