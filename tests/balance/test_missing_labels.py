"""A task that a batch, a micro-batch or a rank has no labels for."""

import copy
import itertools
import subprocess
import sys
from dataclasses import dataclass

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from transformers.utils import ModelOutput

from jax_impl import balance as jax_side
from tests.helpers.balance_sides import SIDES
from tests.helpers.ranks import run_on_ranks
from torch_impl.balance import COMBINERS, WEIGHTINGS, Balancer, LossTerm, OptionalLoss
from torch_impl.hf import BalancedTrainer
from twinspec.balance import Annealing, GradientNorms

TERMS = [LossTerm("often", main=True), LossTerm("rare", weight=0.7, scale=2.0)]
RNG = np.random.default_rng(0)
GRADS, RAW = RNG.standard_normal((60, 2, 5)), RNG.uniform(1, 2, (60, 2))
NAN = np.array([1, np.nan])
ROUTES = [("uncertainty", "sum"), ("dwa", "sum"), ("relobralo", "sum"), ("gradient_norms", "mgda")]

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(params=SIDES)
def make(request):
    return SIDES[request.param]


def without_rare(side, step, **options):
    grads, raw = GRADS[step] * NAN[:, None], RAW[step] * NAN
    return side.step(grads, raw, step, absent=["rare"], **options)


# The other weightings compare a term's progress with that of the rest, which goes on without it.
@pytest.mark.slow
@pytest.mark.parametrize(
    "weighting",
    [
        "fixed",
        "uncertainty",
        "gradient_statistics",
        "gradnorm",
        Annealing(),
        GradientNorms(every=1),
    ],
    ids=str,
)
def test_one_batch_in_ten_gives_the_weights_of_those_batches_alone(make, weighting):
    mixed, alone = make(TERMS, weighting), make(TERMS, weighting)
    for step in range(60):
        if step % 10:
            without_rare(mixed, step)
            continue
        found, expected = (x.step(GRADS[step], RAW[step], step)[1] for x in (mixed, alone))
        assert float(found.weights["rare"]) == pytest.approx(
            float(expected.weights["rare"]), rel=1e-12
        )


@pytest.mark.parametrize(("weighting", "combiner"), [*zip(WEIGHTINGS, itertools.cycle(COMBINERS))])
def test_an_absent_term_keeps_its_state_and_stalls_no_combiner(weighting, combiner):
    side = SIDES["torch"](TERMS, weighting, combiner)
    for step in range(3):
        last = side.step(GRADS[step], RAW[step], step)[1].weights["rare"]
    before = side.state_dict()["terms"]["rare"]
    for step in range(3, 13):
        grad, report = without_rare(side, step)
        np.testing.assert_allclose(grad, report.weights["often"] * GRADS[step, 0])
        assert (report.weights["rare"], report.to_dict()["raw"]["rare"]) == (0, None)
        assert report.total == pytest.approx(report.weights["often"] * RAW[step, 0])
    assert side.state_dict()["terms"]["rare"] == before
    assert side.step(GRADS[13], RAW[13], 13, update=False)[1].weights["rare"] == last


@pytest.mark.parametrize("combiner", ["sum", "upgrad"])
def test_a_batch_without_any_labels_changes_nothing(make, combiner):
    side = make(TERMS, "dwa", combiner)
    before = side.state_dict()
    grad, report = side.step(GRADS[0] * np.nan, absent=["often", "rare"])
    assert (grad.any(), report.total, side.state_dict()) == (False, 0, before)


@pytest.mark.parametrize("present", [1, np.ones(2, bool), None])
def test_a_presence_that_is_not_one_bool_is_refused(present):
    x = torch.ones((), requires_grad=True)
    with pytest.raises(TypeError, match="present of the loss 'rare'"):
        Balancer(TERMS).backward({"often": x, "rare": OptionalLoss(x, present)}, [x], step=0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2)).double()


def batch(rows):
    return torch.randn(rows, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def balanced(method, parts, model=None, at_features=False, **options):
    """Each part is a micro-batch: for each term, its rows of the batch, or None."""
    model, balancer, x = model or network(), Balancer(TERMS, *method), batch(8)
    layers = getattr(model, "module", model)
    for step, (index, part) in itertools.product(range(3), enumerate(parts, 1)):
        hidden = layers[:2](x) if at_features else None
        errors = ((layers[2](hidden) if at_features else model(x)) - step).square()
        losses = {
            term.name: rows and errors[rows, column].sum()
            for column, (term, rows) in enumerate(zip(TERMS, part, strict=True))
        }
        report = balancer.backward(
            losses,
            model,
            step=step,
            last=index == len(parts),
            features=hidden,
            **options,
        )
    return [param.grad for param in model.parameters()], report.weights, report.total


@pytest.mark.parametrize("at_features", [False, True])
@pytest.mark.parametrize("method", ROUTES, ids=str)
def test_micro_batches_that_lack_a_term_add_up(method, at_features):
    first, second = slice(4), slice(4, 8)
    for parts, whole in [
        ([(first, None), (second, second)], (slice(8), second)),
        ([(first, first), (second, None)], (slice(8), first)),
        ([(first, None), (second, None)], (slice(8), None)),
        ([(None, None), (None, None)], (None, None)),
    ]:
        assert_close(*(balanced(method, x, None, at_features) for x in (parts, [whole])))


def average_over_the_ranks_that_have_a_term(rank):
    alone = [dist.new_group([one]) for one in range(2)][rank]
    first, second = slice(4), slice(4, 8)
    for method, at_features in itertools.product(ROUTES, [False, True]):
        expected = balanced(method, [(first, second)], None, at_features, group=alone)
        for parts in [
            [[(first, None)], [(None, second)]],
            [[(None, None), (first, None)], [(None, second)]],
            [[(first, second), (None, None)], [(first, None)]],
        ]:
            found = balanced(method, parts[rank], DistributedDataParallel(network()), at_features)
            # At the features, the gradients of a term that two ranks share lie side by side.
            if not (at_features and method[1] != "sum"):
                assert_close(found, expected, rtol=0, atol=1e-11)
            everyones = [None, None]
            dist.all_gather_object(everyones, found)
            assert_close(*everyones, rtol=0, atol=0)
    sharded = fully_shard(network(), mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(ValueError, match="'rare' is None on some ranks only"):
        balanced(ROUTES[0], [(first, second if rank else None)], sharded)
    assert balanced(ROUTES[0], [(first, None)], sharded)[1]["rare"] == 0


@pytest.mark.slow
def test_ranks_that_lack_different_terms_stay_equal():
    run_on_ranks(average_over_the_ranks_that_have_a_term)


def jax_losses(w, rows):
    """A row is an input and two labels, of which a missing one is 0. A mean of nothing is NaN."""
    errors, labelled = (jnp.tanh(rows[:, :3] @ w) - rows[:, 3:]) ** 2, rows[:, 3:] != 0
    means = (errors * labelled).sum(0) / labelled.sum(0)
    return {t.name: OptionalLoss(means[i], labelled[:, i].any()) for i, t in enumerate(TERMS)}


def separate_losses(w, rows):
    """Each term alone, since a NaN derivative would spread within one vector of means."""
    return {
        term.name: jax_losses(w, rows.at[:, 4 - index].set(1))[term.name]
        for index, term in enumerate(TERMS)
    }


W = RNG.standard_normal((3, 2))
ROWS = RNG.standard_normal((8, 5))
ROWS[4:, 3] = ROWS[:4, 4] = 0


def jax_step(method, *args, **options):
    balancer = jax_side.Balancer(TERMS, *method)
    grad, state, report = balancer.grad(
        separate_losses, jnp.array(W), balancer.init(), *args, step=0, **options
    )
    return grad, state, report.table


@pytest.mark.slow
@pytest.mark.parametrize("method", ROUTES[::3], ids=str)
def test_in_jax_a_micro_batch_may_lack_a_term(method):
    split = jax.jit(lambda rows: jax_step(method, micro_batches=rows.reshape(2, 4, 5)))
    chex.assert_trees_all_close(split(ROWS), jax_step(method, jnp.array(ROWS)), atol=1e-12)


@pytest.mark.slow
def test_in_jax_none_is_absent_and_a_line_search_passes_an_absent_nan():
    balancer, rows = jax_side.Balancer(TERMS), jnp.array(ROWS[:4])

    def step(w, losses=separate_losses):
        return balancer.grad(losses, w, balancer.init(), rows, step=0, update=False)

    expected = step(W, lambda *args: separate_losses(*args) | {"rare": None})[0]
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(jax.jit(jax.grad(lambda w: step(w)[2].total))(W), expected)


def average_over_the_devices_that_have_a_term():
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_enable_x64", True)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    for method, check in itertools.product(ROUTES[::3], [True, False]):
        mapped = jax.shard_map(
            lambda rows, method=method: jax_step(method, rows, axis_name="data"),
            mesh=mesh,
            in_specs=jax.P("data"),
            out_specs=jax.P(),
            check_vma=check,
        )
        expected = jax_step(method, jnp.array(ROWS))
        chex.assert_trees_all_close(jax.jit(mapped)(ROWS), expected, atol=1e-12)


@pytest.mark.slow
def test_devices_that_lack_different_terms_give_the_whole_batchs_step():
    subprocess.run([sys.executable, "-m", __spec__.name], check=True, timeout=300)


@dataclass
class Losses(ModelOutput):
    often: torch.Tensor = None
    rare: torch.Tensor = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x, has_rare):
        errors = self.layers(x).square()
        return Losses(errors[:, 0].mean(), errors[has_rare, 1].mean() if has_rare.any() else None)


def train(folder, size, terms=TERMS, **options):
    args = transformers.TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=4 // size,
        use_cpu=True,
        disable_tqdm=True,
        save_strategy="no",
    )
    rows = [{"x": x, "has_rare": index % 10 == 0} for index, x in enumerate(batch(24))]
    balancer = Balancer(terms, "uncertainty")
    trainer = BalancedTrainer(Net(), args, None, rows, balancer=balancer, **options)
    trainer.train()
    return copy.deepcopy(trainer.model.state_dict()), balancer.state_dict()["terms"]


def test_the_trainer_gives_the_same_run_for_any_split_or_asks_for_the_counts(tmp_path):
    def count_items(inputs):
        return {"often": len(inputs["x"]), "rare": inputs["has_rare"].sum()}

    whole = train(tmp_path, 4)
    assert 0 < whole[1]["rare"]["extra_0"] <= 3  # the steps of its Adam
    assert_close(train(tmp_path, 1, count_items=count_items), whole)
    with pytest.raises(ValueError, match="pass count_items"):
        train(tmp_path, 1)
    with pytest.raises(ValueError, match="lack 'rear'"):
        train(tmp_path, 4, [TERMS[0], LossTerm("rear")])


if __name__ == "__main__":
    average_over_the_devices_that_have_a_term()
