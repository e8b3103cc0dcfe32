import ast
import importlib
import re

import pytest

from tests.helpers.public_api import COMPONENTS, SNAPSHOT, lines

ONE_SIDED = {"SlabAdamW", "StatsRecorder", "materialize", "clip_grad_norm_"}
ONE_SIDED |= {"slab_adamw", "step_stats", "SlabAdamWState", "SlabTransformation", "shard_batch"}
ONE_SIDED |= {"cache_teacher"}  # torch's is in `hf`


def test_the_public_names_signatures_and_flags_are_as_recorded():
    recorded = set(SNAPSHOT.read_text().splitlines())
    present = set(lines())
    assert not recorded - present, "programs may rely on these; only add optional arguments to them"
    assert not present - recorded, "record what is new with `python -m tests.helpers.public_api`"


def parse(listing):
    """Each name's positional arguments in order, each argument's default, and any `**options`."""
    for line in listing:
        name, bracket, rest = re.sub("<.*?>", "...", line).partition("(")
        arguments = ast.parse(f"def f({rest if bracket else ')'}: ...").body[0].args
        positional = [x.arg for x in arguments.posonlyargs + arguments.args]
        missing = [None] * (len(positional) - len(arguments.defaults))
        names = positional + [x.arg for x in arguments.kwonlyargs]
        defaults = [
            x and ast.unparse(x) for x in missing + arguments.defaults + arguments.kw_defaults
        ]
        yield name, (positional, dict(zip(names, defaults, strict=True)), arguments.kwarg)


@pytest.mark.parametrize(
    "release", sorted(SNAPSHOT.parent.glob("public_api_*.txt")), ids=lambda x: x.stem
)
def test_every_call_that_a_release_took_is_still_taken(release):
    present = dict(parse(SNAPSHOT.read_text().splitlines()))
    for name, (positional, defaults, options) in parse(release.read_text().splitlines()):
        new_positional, new_defaults, _ = present[name]
        assert new_positional[: len(positional)] == positional, name
        assert new_defaults.keys() >= defaults.keys(), name
        for argument, default in new_defaults.items():
            # One that was among `**options` may always have been required.
            was_optional = defaults.get(argument, not options)
            assert default or not was_optional, (name, argument)


@pytest.mark.parametrize("component", COMPONENTS)
def test_both_sides_have_the_same_names(component):
    torch_side, jax_side = (
        set(importlib.import_module(f"{side}_impl.{component}").__all__)
        for side in ("torch", "jax")
    )
    assert (torch_side ^ jax_side) - ONE_SIDED <= {"save_state", "load_state", "BalancerState"}
