import importlib

import pytest

from tests.helpers.public_api import COMPONENTS, SNAPSHOT, lines

ONE_SIDED = {"SlabAdamW", "StatsRecorder", "materialize", "clip_grad_norm_"}
ONE_SIDED |= {"slab_adamw", "step_stats", "SlabAdamWState", "SlabTransformation", "shard_batch"}
ONE_SIDED |= {"cache_teacher"}  # torch's is in `hf`


def test_what_the_manual_shows_is_as_recorded():
    recorded = set(SNAPSHOT.read_text().splitlines())
    present = set(lines())
    assert not recorded - present, "programs may rely on these; a change needs an upgrade step"
    assert not present - recorded, "record what is new with `python -m tests.helpers.public_api`"


@pytest.mark.parametrize("component", COMPONENTS)
def test_both_sides_have_the_same_names(component):
    torch_side, jax_side = (
        set(importlib.import_module(f"{side}_impl.{component}").__all__)
        for side in ("torch", "jax")
    )
    assert (torch_side ^ jax_side) - ONE_SIDED <= {"save_state", "load_state", "BalancerState"}
