"""Bugs in work that is split over two ranks, compared with the same work on one."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np
import torch
from jax.sharding import Mesh, PartitionSpec
from torch import nn

import parity
from experiments.known_bugs import _loops
from experiments.known_bugs._bug import Bug, Params, Trial, on_models, params_of
from experiments.known_bugs._layers import WIDTH, features

RANKS, AXIS, EPSILON = 2, "ranks", 1e-6
_BY_FEATURE = PartitionSpec(None, None, AXIS)


def _mesh() -> Mesh:
    return Mesh(np.array(jax.devices("cpu")[:RANKS]), (AXIS,))


def _row_parallel(bias_on_each: bool, params: Params, x: jax.Array) -> jax.Array:
    def on_rank(weight: jax.Array, bias: jax.Array, x: jax.Array) -> jax.Array:
        part = x @ weight.T
        y: jax.Array = jax.lax.psum(part + bias if bias_on_each else part, AXIS)
        return y if bias_on_each else y + bias

    specs = PartitionSpec(None, AXIS), PartitionSpec(), _BY_FEATURE
    sharded = jax.shard_map(on_rank, mesh=_mesh(), in_specs=specs, out_specs=PartitionSpec())
    return jax.numpy.asarray(jax.jit(sharded)(params["weight"], params["bias"], x))


def _split_norm(stays_local: bool, params: Params, x: jax.Array) -> jax.Array:
    def on_rank(weight: jax.Array, x: jax.Array) -> jax.Array:
        power = (x * x).mean(-1, keepdims=True)
        power = power if stays_local else jax.lax.pmean(power, AXIS)
        return weight * x * jax.lax.rsqrt(power + EPSILON)

    specs = PartitionSpec(AXIS), _BY_FEATURE
    sharded = jax.shard_map(on_rank, mesh=_mesh(), in_specs=specs, out_specs=_BY_FEATURE)
    return jax.numpy.asarray(jax.jit(sharded)(params["weight"], x))


def _clipping_shards(
    stays_local: bool, model: nn.Module, batches: list[_loops.Batch]
) -> Iterator[nn.Module]:
    """Each rank owns a slice of every gradient's first axis, as under FSDP."""
    optimizer, schedule = _loops.optimizer_for(model)
    for input_ids, labels in batches:
        optimizer.zero_grad()
        (_loops.summed_loss(model, input_ids, labels) / _loops.count(labels)).backward()
        slices = [p.grad.chunk(RANKS) for p in model.parameters() if p.grad is not None]
        ranks = list(zip(*slices, strict=True))
        norms = torch.stack([nn.utils.get_total_norm(shards) for shards in ranks])
        for shards, own in zip(ranks, norms, strict=True):
            norm = own if stays_local else torch.linalg.vector_norm(norms)
            for shard in shards:
                shard.mul_((_loops.MAX_NORM / (norm + 1e-6)).clamp(max=1))
        optimizer.step()
        schedule.step()
        yield model


def _repeated_bias(faulty: bool) -> Trial:
    original = nn.Linear(WIDTH, WIDTH)
    port = partial(_row_parallel, faulty), params_of(original)
    return on_models(parity.compare_modules, original, port, features())


def _local_norm(faulty: bool) -> Trial:
    original = nn.RMSNorm(WIDTH, EPSILON)
    port = partial(_split_norm, faulty), params_of(original)
    return on_models(parity.compare_modules, original, port, features())


BUGS = (
    Bug(
        "every rank adds the bias",
        "https://github.com/Wenyueh/MinivLLM/issues/80",
        _repeated_bias,
    ),
    Bug(
        "a norm sees only its rank's features",
        "https://github.com/sgl-project/sglang/pull/38230",
        _local_norm,
    ),
    Bug(
        "each rank clips by its own norm",
        "https://github.com/areal-project/AReaL/issues/312",
        lambda faulty: _loops.against_plain_loop(partial(_clipping_shards, faulty)),
    ),
)
