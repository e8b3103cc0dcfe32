"""The bucket loss on DTensors, in real processes, against one process."""

import itertools

import numpy as np
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from parity.twins.distill import call
from parity.twins.distill.cases import CASES, SINGLE_OPTIONS, ordinary
from tests.helpers.bucket_sides import (
    OUTPUTS,
    TRAINED,
    as_torch,
    assert_same,
    named,
    run_torch,
    upstream,
)
from tests.helpers.ranks import run_on_ranks
from torch_impl.distill import DIVERGENCES, bucket_loss

pytestmark = pytest.mark.slow


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def run_sharded(case, mesh, placements, **options):
    case = as_torch(case)
    for name in case.keys() & placements.keys():
        case[name] = distribute_tensor(case[name], mesh, placements[name], src_data_rank=None)
    trained = {name: case[name].requires_grad_() for name in TRAINED if name in case}
    output = list(map(whole, named(call(bucket_loss, case, **options)).values()))
    (output[0] * torch.from_numpy(upstream(output[0].shape))).sum().backward()
    grads = {
        k: torch.zeros(v.shape) if v.grad is None else whole(v.grad) for k, v in trained.items()
    }
    results = dict(zip(OUTPUTS, output, strict=True)) | grads
    return {name: tensor.detach().double().numpy() for name, tensor in results.items()}


def every_case():
    """Each quirk under one divergence, and two that have every option under each."""
    cases = {
        name: build for name, build in (CASES | SINGLE_OPTIONS).items() if "dtypes" not in name
    }
    rich = [cases[name] for name in cases if name.startswith(("every", "softened"))]
    yield from ((build(), "kl") for build in cases.values())
    yield from ((build(), name) for build, name in itertools.product(rich, DIVERGENCES))


class Traffic(TorchDispatchMode):
    elements = largest = 0

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.namespace in ("c10d", "_c10d_functional"):
            self.elements += sum(x.numel() for x in args[0])
        elif type(result) is torch.Tensor:
            self.largest = max(self.largest, result.numel())
        return result


def on_two_ranks(rank):
    mesh, rows = init_device_mesh("cpu", (2,)), [Shard(0)]
    layouts = [
        {"head": rows},  # 13 tokens, so the shards are ragged
        {"head": rows, "proj": rows, "bias": rows, "hidden": [Shard(1)]},
        {"hidden": rows, "labels": rows},
        {"hidden": [Shard(1)], "head": [Replicate()]},
    ]
    for (case, divergence), placements in itertools.product(every_case(), layouts):
        found = run_sharded(case, mesh, placements, divergence=divergence)
        assert_same(found, run_torch(case, divergence=divergence), 1e-10)

    case = CASES["softened, smoothed and unreduced"]()
    for split in 10, 0:
        own = torch.tensor(np.split(case["head"], [split])[rank], requires_grad=True)
        head = DTensor.from_local(own, mesh, rows, shape=torch.Size((13, 6)), stride=(6, 1))
        loss = call(bucket_loss, as_torch(case) | {"head": head}).loss
        (loss * torch.from_numpy(upstream(loss.shape))).sum().backward()
        np.testing.assert_allclose(
            own.grad, np.split(run_torch(case)["head"], [split])[rank], atol=1e-10
        )

    divide_the_work(mesh)
    refuse_on_every_rank(mesh, rank)


def divide_the_work(mesh):
    positions, width, vocabulary = 16, 8, 400
    case = as_torch(ordinary(batch=(positions,), width=width, vocabulary=vocabulary))
    case = {name: x for name, x in case.items() if name not in ("embed", "proj", "previous")}
    case["hidden"].requires_grad_()
    with FlopCounterMode(display=False) as alone:
        call(bucket_loss, case).loss.backward()
    for name in "head", "hidden":
        sharded = case | {name: distribute_tensor(case[name].detach(), mesh, [Shard(0)])}
        sharded["hidden"].requires_grad_()
        with FlopCounterMode(display=False) as counter, Traffic() as traffic:
            call(bucket_loss, sharded).loss.backward()
        assert 2 * counter.get_total_flops() == alone.get_total_flops() > 0
        assert traffic.elements <= positions * (width + 4 + 3) + 20
        assert name == "hidden" or traffic.largest < positions * vocabulary * 0.6


def refuse_on_every_rank(mesh, rank):
    with pytest.raises(ValueError, match="different hidden states"):
        run_sharded(ordinary() | {"hidden": ordinary(rank)["hidden"]}, mesh, {"head": [Shard(0)]})
    case = ordinary()
    case["labels"][1, 0] = 13
    with pytest.raises(ValueError, match="labels is 13" if rank else "another rank's share"):
        run_sharded(case, mesh, {"hidden": [Shard(0)]})
    case = as_torch(ordinary())
    head = distribute_tensor(case["head"], mesh, [Shard(0)])
    own = case["proj"].split([7, 6])[rank][: 7 - 2 * rank]  # too short on rank 1 alone
    short = DTensor.from_local(own, mesh, [Shard(0)], shape=torch.Size((13, 3)), stride=(3, 1))
    elsewhere = distribute_tensor(case["proj"], init_device_mesh("cpu", (1, 2)), [Shard(0)] * 2)
    for proj, message in (short, "shard them alike"), (elsewhere, "another mesh"):
        with pytest.raises(ValueError, match=message):
            call(bucket_loss, case | {"head": head, "proj": proj})


def test_two_ranks_match_one_process_with_half_the_work():
    run_on_ranks(on_two_ranks)
