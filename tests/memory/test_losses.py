"""What holds for the write/read loss, the reader, the adapter and the joint loss on both sides."""

import numpy as np
import pytest

from tests.helpers.memory_sides import assert_same, both_sides, plain
from twinspec.memory import Port

pytestmark = pytest.mark.usefixtures("x64")

FEATURES = np.random.default_rng(0).standard_normal((3, 40, 12))
EVERYWHERE = np.ones((3, 40), bool)


def write_read(side, features=FEATURES, observed=EVERYWHERE, memory=None, **options):
    memory = memory or side.make("PortMemory", {"text": Port(12)}, 8)
    return memory.write_read_loss(
        *side.convert(({"text": features}, {"text": observed})), **options
    )


@pytest.mark.slow
@both_sides
@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize(
    "features", [FEATURES, FEATURES[:, :1].repeat(40, 1)], ids=["random", "one"]
)
def test_the_write_lowers_the_read_loss(side, depth, features):
    memory = side.make("PortMemory", {"text": Port(12)}, 8, depth=depth)
    out = write_read(side, features, memory=memory)
    assert out.loss == out.after < out.before


@both_sides
def test_only_the_evenly_spaced_pairs_are_written(side):
    memory = side.make("PortMemory", {"text": Port(12)}, 8)
    with_nan = np.full_like(FEATURES, np.nan)
    used = [0, 1, 12, 13, 25, 26, 38, 39]
    with_nan[:, used] = FEATURES[:, used]
    out = write_read(side, with_nan, memory=memory, pairs=4)
    assert out.pairs == 12
    assert_same(out, write_read(side, memory=memory, pairs=4))


@pytest.mark.slow
@both_sides
def test_an_example_without_pairs_is_left_out_of_the_mean(side):
    memory = side.make("PortMemory", {"text": Port(12)}, 8)
    out = write_read(side, observed=EVERYWHERE & [[True], [True], [False]], memory=memory)
    assert_same(out[:4], write_read(side, FEATURES[:2], EVERYWHERE[:2], memory)[:4])
    assert plain(write_read(side, observed=~EVERYWHERE)[:4]) == (0, 0, 0, 0)


@both_sides
def test_an_unknown_port_is_named(side):
    memory = side.make("PortMemory", {"texts": Port(12)}, 8)
    with pytest.raises(ValueError, match=r"'text' is none of the ports.*texts"):
        write_read(side, memory=memory)


@both_sides
def test_a_slot_holds_the_mean_of_its_tokens(side):
    tokens = side.convert(np.arange(7.0).reshape(1, 1, 7, 1))
    slots = side.make("SlotReader", slots=2).write(
        tokens, tokens, side.convert(np.arange(7)[None] > 1)
    )
    assert_same(slots.values[0, 0, :, 0], np.array([3, 5.5]))


@pytest.mark.slow
@both_sides
def test_the_adapter_takes_one_clipped_step_for_each_example(side):
    adapter = side.make("EpisodicAdapter", {"mlp": (12, 12)}, 2, rate=0.5, max_norm=0.1)

    def write(x):
        x = side.convert(x)
        fast = adapter.write(lambda fast: ((adapter(x, fast["mlp"]) - x) ** 2).sum((1, 2)), len(x))
        return plain(fast["mlp"].up)

    assert_same(np.linalg.norm(write(FEATURES), axis=(1, 2)), np.full(3, 0.05), 1e-7)
    assert_same(write(FEATURES)[1:2], write(FEATURES[1:2]))


@both_sides
def test_the_joint_loss_adds_over_micro_batches(side):
    zero, memory, tokens = side.convert((np.array(0.0), np.array([1.0, 2, 4]), np.array([3, 0, 5])))
    parts = [
        side.joint_loss(zero, memory[rows], tokens[rows], num_items_in_batch=8)
        for rows in (slice(2), slice(2, 3))
    ]
    assert_same([sum(parts), side.joint_loss(zero, memory, tokens)], [0.05 * 23 / 8] * 2)
