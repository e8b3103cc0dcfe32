"""Slab AdamW's grouping rules, records and checks."""

from twinspec.optim._checks import (
    BETAS,
    EPS,
    LR,
    WEIGHT_DECAY,
    check_adam_settings,
    check_same_groups,
)
from twinspec.optim._describe import describe_groups
from twinspec.optim._groups import Group, plan_groups
from twinspec.optim._patterns import plain_name, prefixes, suggestion
from twinspec.optim._rules import GroupRules, Rule
from twinspec.optim._stats import (
    BY_GROUP_AND_SLAB,
    GroupStats,
    StepStats,
    checked_kinds,
    stats_rows,
)
from twinspec.optim._tables import AUTO_RULES, SLAB_RULES

__all__ = [
    "AUTO_RULES",
    "BETAS",
    "BY_GROUP_AND_SLAB",
    "EPS",
    "LR",
    "SLAB_RULES",
    "WEIGHT_DECAY",
    "Group",
    "GroupRules",
    "GroupStats",
    "Rule",
    "StepStats",
    "check_adam_settings",
    "check_same_groups",
    "checked_kinds",
    "describe_groups",
    "plain_name",
    "plan_groups",
    "prefixes",
    "stats_rows",
    "suggestion",
]
