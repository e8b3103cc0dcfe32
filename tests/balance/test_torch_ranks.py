import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.helpers.ranks import run_on_ranks
from torch_impl.balance import WEIGHTINGS, Balancer, LossTerm
from torch_impl.optim import SlabAdamW

TERMS = [LossTerm("fit", main=True), LossTerm("against", weight=0.7, scale=2.0)]


def losses_of(model, x, normalizer):
    out = model(x)
    return {
        "fit": (out - 1).square().sum() / normalizer,
        "against": (out + 2).square().sum() / normalizer,
    }


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def agree_with_one_process(rank):
    alone = [dist.new_group([one]) for one in range(2)][rank]
    whole = nn.Sequential(nn.Linear(3, 7), nn.Tanh(), nn.Linear(7, 1)).double()
    models = DistributedDataParallel(copy.deepcopy(whole)), sharded(copy.deepcopy(whole))
    for model, *method in itertools.product(models, WEIGHTINGS, ["sum", "pcgrad"]):
        single = Balancer(TERMS, *method)
        shared = Balancer(TERMS, *method)
        for step, x in enumerate(torch.randn(3, 10, 3, dtype=torch.float64)):
            whole.zero_grad()
            model.zero_grad()
            expected = single.backward(
                losses_of(whole, x, 10), whole, step=step, group=alone, diagnostics=step == 1
            )
            parts = x.split([3, 7])[rank].chunk(2 if step else 1)
            for index, part in enumerate(parts, 1):
                report = shared.backward(
                    losses_of(model, part, 5),
                    model,
                    step=step,
                    last=index == len(parts),
                    diagnostics=step == 1,
                )
            for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
                grad = ours.grad if model is models[0] else ours.grad.full_tensor()
                torch.testing.assert_close(grad, theirs.grad, rtol=0, atol=1e-12)
            assert report.weights == pytest.approx(expected.weights)
            assert report.raw == pytest.approx(expected.raw)

    trunk, head = whole[:2], whole[2]
    for method in ("annealing", "upgrad"), ("gradient_norms", "pcgrad"):
        found = []
        for rows, count, group in (x, 10, alone), (x.split([3, 7])[rank], 5, None):
            whole.zero_grad()
            hidden = trunk(rows)
            report = Balancer(TERMS, *method).backward(
                losses_of(head, hidden, count), whole, step=0, group=group, features=hidden
            )
            found.append([report.weights, report.grad_norms, [p.grad for p in whole.parameters()]])
        torch.testing.assert_close(*found, rtol=0, atol=1e-11)

    for model in models:  # a fault on one rank is raised on both
        losses = losses_of(model, x, 5)
        with pytest.raises(ValueError, match="loss of 'fit'"):
            Balancer(TERMS).backward(losses | {"fit": losses["fit"] / rank}, model, step=0)
        losses = losses_of(model, x, 5)
        with pytest.raises(ValueError, match="gradient of 'fit' is"):
            Balancer(TERMS).backward(losses | {"fit": (losses["fit"] * rank).sqrt()}, model, step=0)


@pytest.mark.slow
def test_ddp_and_fsdp2_give_the_whole_batchs_gradient():
    run_on_ranks(agree_with_one_process)


def refuse_what_would_get_no_gradient_or_drift(rank):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    wrapped = FullyShardedDataParallel(copy.deepcopy(model), device_id=torch.device("cpu"))
    with pytest.raises(TypeError, match="FSDP1"):
        Balancer(TERMS).backward(losses_of(wrapped, torch.ones(2, 3), 2), wrapped, step=0)
    ddp = DistributedDataParallel(model)
    optimizer = SlabAdamW(ddp, freeze={"0": None})
    for _ in range(2):  # DDP raises in the second step if it has waited in vain
        ddp(torch.full((2, 3), rank + 1.0)).sum().backward()
        optimizer.step()
    assert not model[0].weight.grad.any()
    model[0].requires_grad_(False)
    with pytest.raises(ValueError, match="DDP would never average"):
        SlabAdamW(DistributedDataParallel(model), freeze={"0": 2})


@pytest.mark.slow
def test_fsdp1_and_a_thaw_that_ddp_would_miss_are_refused():
    run_on_ranks(refuse_what_would_get_no_gradient_or_drift)
