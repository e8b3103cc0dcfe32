import itertools

import pytest
import torch
from torch.testing import assert_close

import parity
from jax_impl import training as jax_training
from tests.helpers.vlm_in_jax import jax_learner
from tests.helpers.vlm_problem import MODEL, PLAIN, make_batch, metrics, torch_learner
from torch_impl import training

pytestmark = pytest.mark.usefixtures("x64")


def loader(side, seed=0):
    batch = make_batch(0, rows=21)
    rows = [{key: x[index] for key, x in batch.items()} for index in range(21)]
    return side.SeededLoader(rows, 3, seed=seed)


def train(learner, steps):
    batches = itertools.chain.from_iterable(itertools.repeat(learner.loader))
    return [metrics(learner.step(next(batches), stats=True)) for _ in range(steps)]


@pytest.mark.slow
def test_twenty_steps_on_each_side_in_turn_equal_sixty_on_one(tmp_path):
    whole, moved = (torch_learner(options=MODEL, loader=loader(training)) for _ in range(2))
    in_jax = jax_learner(loader=loader(jax_training))
    found = train(moved, 20)
    moved.save(tmp_path)
    found += train(parity.copy_run(moved, in_jax), 20)
    in_jax.save(tmp_path)
    found += train(parity.copy_run(in_jax, moved), 20)
    assert moved.save(tmp_path).name == "step-00000060"
    assert_close(found, train(whole, 60), rtol=0, atol=1e-8, check_dtype=False)
    assert_close(moved.model.state_dict(), whole.model.state_dict(), rtol=0, atol=1e-8)


@pytest.mark.slow
def test_a_frozen_part_stays_out():
    options = PLAIN | {"frozen": ["vision_encoder"]}
    source, target = torch_learner(options=options), torch_learner(options=options)
    source.step(make_batch(0))
    assert parity.copy_run(parity.copy_run(source, jax_learner(options=options)), target).steps == 1
    assert metrics(target.step(make_batch(1), stats=True)) == metrics(
        source.step(make_batch(1), stats=True)
    )


def other_combiner(learner):
    learner.balancer.combiner = "sum"


def other_learning_rate(learner):
    learner.scheduler.base_lrs = [2 * lr for lr in learner.scheduler.base_lrs]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (other_combiner, "combiner was 'pcgrad', and is now 'sum'"),
        (other_learning_rate, "learning rate is 2 times"),
        (lambda learner: setattr(learner, "balancer", None), "the balancer was there"),
        (lambda learner: setattr(learner, "loader", loader(training, 1)), "seed was 0, not 1"),
    ],
)
def test_another_kind_of_run_is_refused_and_the_target_left_alone(change, message):
    source, target = (torch_learner(options=PLAIN, loader=loader(training)) for _ in range(2))
    train(source, 2)
    change(target)
    before = {name: x.clone() for name, x in target.model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        parity.copy_run(source, target)
    assert all(torch.equal(x, before[name]) for name, x in target.model.state_dict().items())
    assert (target.steps, target.scheduler.last_epoch, target.loader.batch) == (0, 0, 0)
    assert not any(state["step"] for state in target.optimizer.state.values())
