"""The group that `SLAB_RULES` must give each of a list of parameter names."""

import json
from pathlib import Path

GOLDEN = json.loads(Path(__file__).with_suffix(".json").read_text())


def group_of(groups):
    return {name: group.name for group in groups for name in group.param_names}
