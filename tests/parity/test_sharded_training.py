"""A sharded loop against a whole one, on real ranks and on several JAX devices."""

import os
import subprocess
import sys
from functools import partial

import jax
import optax
import pytest
import torch
import torch.distributed as dist
from jax.sharding import PartitionSpec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import parity
from tests.helpers.ranks import run_on_ranks
from tests.parity.test_training import BATCHES, cross_entropy, loss_of, mlp, torch_loop

pytestmark = pytest.mark.slow


def check(shard, *, splits=True, **options):
    def loop(model, batches):
        own = [{n: x.chunk(2)[dist.get_rank()] for n, x in one.items()} for one in batches]
        return torch_loop(shard(model), own if splits else batches, **options)

    loops = torch_loop, loop
    return parity.compare_training(mlp(), mlp(), BATCHES[0]["x"], loops=loops, batches=BATCHES)


def on_two_ranks(rank):
    mesh, replicate = init_device_mesh("cpu", (2,)), torch.nn.parallel.DistributedDataParallel
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    check(replicate).raise_if_failed()
    check(partial(fully_shard, mesh=mesh)).raise_if_failed()
    check(lambda model: parallelize_module(model, mesh, plan), splits=False).raise_if_failed()

    def summing(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda x: dist.all_reduce(x.grad))
        return model

    report = check(summing)
    assert report.first_step == 1
    assert "were 2 times" in report.hints[0]
    assert "hold different values" in check(lambda model: model).findings[0].message
    with pytest.raises(ValueError, match="compare_training"):
        parity.compare_modules(mlp(), fully_shard(mlp(), mesh=mesh), BATCHES[0]["x"])

    def failing(model, batch):
        loss = loss_of(model, batch)
        if rank == 1:
            raise KeyError("no such column")
        return loss

    message = check(replicate, loss=failing).findings[0].message
    assert "on rank 1, KeyError: 'no such column'" in message
    dist.distributed_c10d._get_default_store().set(f"done {rank}", "")
    dist.distributed_c10d._get_default_store().wait(["done 0", "done 1"])
    os._exit(0)  # rank 0 still waits in a collective, so the group cannot be closed


def test_data_and_tensor_parallelism_on_two_ranks():
    run_on_ranks(on_two_ranks)


def jax_loop(port, batches, reduce=None):
    apply, params = port
    state = (tx := optax.adam(0.01)).init(params)
    gradients = jax.grad(lambda params, batch: cross_entropy(apply(params, batch["x"]), batch["y"]))
    if reduce:
        gradients = jax.shard_map(
            lambda *args, local=gradients: reduce(local(*args), "data"),
            mesh=jax.sharding.Mesh(jax.devices(), "data"),
            in_specs=(PartitionSpec(), PartitionSpec("data")),
            out_specs=PartitionSpec(),
            check_vma=False,
        )

    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(gradients(params, batch), state)
        return optax.apply_updates(params, updates), state

    for batch in batches:
        params, state = step(params, state, batch)
        yield apply, params


def on_four_devices():
    model = lambda w, x: jax.numpy.tanh(x @ w), jax.random.normal(jax.random.key(0), (4, 3))
    compare = partial(parity.compare_training, model, model, BATCHES[0]["x"], batches=BATCHES)
    compare(loops=(jax_loop, partial(jax_loop, reduce=jax.lax.pmean))).raise_if_failed()
    assert (
        "were 4 times" in compare(loops=(jax_loop, partial(jax_loop, reduce=jax.lax.psum))).hints[0]
    )


def test_a_mean_and_a_sum_over_four_jax_devices():
    code = "from tests.parity.test_sharded_training import on_four_devices as run; run()"
    subprocess.run(
        [sys.executable, "-c", code], check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    )
