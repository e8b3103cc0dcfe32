"""AdamW grouped by slab and role, with statistics for each group."""

from jax_impl.optim._adamw import SlabTransformation, slab_adamw
from jax_impl.optim._groups import build_groups
from jax_impl.optim._state import SlabAdamWState, load_state, save_state
from jax_impl.optim._stats import step_stats
from twinspec.optim import AUTO_RULES, SLAB_RULES, Group, GroupRules, GroupStats, Rule, StepStats

__all__ = [
    "AUTO_RULES",
    "SLAB_RULES",
    "Group",
    "GroupRules",
    "GroupStats",
    "Rule",
    "SlabAdamWState",
    "SlabTransformation",
    "StepStats",
    "build_groups",
    "load_state",
    "save_state",
    "slab_adamw",
    "step_stats",
]
