"""Meshes of CPU devices, each in processes of its own, against torch on one."""

from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

import parity
from jax_impl import training
from jax_impl.distill import bucket_loss
from jax_impl.models import SlabVLM
from tests.helpers.ranks import free_port, run_on_ranks
from tests.helpers.vlm_in_jax import assert_same_step, assert_same_weights, jax_learner, jax_model
from tests.helpers.vlm_problem import PLAIN, awkward_steps, make_batch, torch_learner, torch_model

pytestmark = pytest.mark.slow


def configure(devices, rank=0, port=None):
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.config.update("jax_num_cpu_devices", devices)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)


def on_four_devices(_):
    configure(4)
    mesh = training.Parallelism(shard=2, tensor=2).build_mesh()
    learner, single = jax_learner(mesh), torch_learner()
    for whole, _ in awkward_steps()[:3]:
        assert_same_step(learner.step(whole, stats=True), single.step(whole, stats=True), 1e-10)
    assert_same_weights(learner.model, single.model, 1e-10)
    even = PLAIN | {"vocabulary": 12}  # which the tensor axis divides
    model, batch = training.parallelize(jax_model(even), mesh), make_batch(0)
    arguments = model, training.shard_batch(batch, mesh)
    traced = jax.jit(lambda model, batch: model(batch).losses["distill"]).trace(*arguments)
    assert "pmax[axes=('tensor',)" in str(traced.jaxpr)
    expected = torch_model(even)(batch).losses["distill"].item()
    assert traced.lower().compile()(*arguments) == pytest.approx(expected, abs=1e-10)
    query = learner.model.language_model.slabs[0].attn.q.kernel[...]
    moment = learner.optimizer_state.moments["slab0/attn"][
        "language_model.slabs.0.attn.q.kernel"
    ].mu
    assert query.sharding.spec == moment.sharding.spec == PartitionSpec("shard", "tensor")

    built = training.build(lambda: SlabVLM(**PLAIN, rngs=nnx.Rngs(0)), mesh)
    assert built.language_model.slabs[0].attn.q.kernel[...].sharding == query.sharding
    whole = SlabVLM(**PLAIN, rngs=nnx.Rngs(0))
    jax.tree.map(
        lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6),
        nnx.state(built),
        nnx.state(whole),
    )
    for axis in "context", "pipeline":
        with pytest.raises(ValueError, match=f"has no {axis} parallelism"):
            training.parallelize(
                jax_model(), training.Parallelism(shard=2, **{axis: 2}).build_mesh()
            )


def test_four_devices_give_one_processs_numbers():
    run_on_ranks(on_four_devices, 1, join=False)


def on_two_processes(rank, port, folder):
    configure(2, rank, port)
    learner = jax_learner(training.Parallelism(replicate=2, shard=2).build_mesh())
    single = torch_learner()
    for whole, shares in awkward_steps()[:4]:
        padding = {
            key: np.zeros_like(x) for key, x in make_batch(0).items()
        }  # one shape, one compilation
        found = learner.step([shares[rank], padding] if rank == 0 else shares[rank], stats=True)
        assert_same_step(found, single.step(whole, stats=True), 1e-10)
    assert_same_weights(learner.model, single.model, 1e-10)

    mesh = training.Parallelism(context=2, tensor=2).build_mesh()
    given = [{"tokens": np.arange(6).reshape(2, 3), "name": "é"}, {"only here": np.ones(2)}]
    np.testing.assert_equal(training.broadcast_batch(given[rank], mesh), given[0])
    assert training.data_rank(mesh) == (0, 1)

    mesh = training.Parallelism(shard=4).build_mesh()
    learner = jax_learner(mesh, False, PLAIN)
    single = torch_learner(None, False, PLAIN)
    whole, shares = awkward_steps()[4]
    assert_same_step(learner.step(shares[rank]), single.step(whole), 1e-10)
    learner.save(folder)
    with pytest.raises(ValueError, match="seed was None and is now 1"):
        learner.resume(folder, {"seed": 1})
    resumed = jax_learner(training.Parallelism(replicate=2, tensor=2).build_mesh(), False, PLAIN)
    assert resumed.resume(folder)
    whole, shares = awkward_steps()[5]
    assert_same_step(resumed.step(shares[rank]), single.step(whole), 1e-10)
    single = parity.copy_run(resumed, torch_learner(None, False, PLAIN))
    parity.copy_run(single, learner)
    whole, shares = awkward_steps()[4]
    assert_same_step(learner.step(shares[rank]), single.step(whole), 1e-10)
    assert_same_weights(learner.model, single.model, 1e-10, PLAIN)


def test_two_processes_give_one_processs_numbers_and_one_resumes(tmp_path, x64):
    run_on_ranks(on_two_processes, 2, free_port(), tmp_path, join=False)
    resumed = jax_learner(None, False, PLAIN)
    single = torch_learner(None, False, PLAIN)
    assert resumed.resume(tmp_path)
    single.step(awkward_steps()[4][0])
    assert_same_step(
        resumed.step(make_batch(9), stats=True), single.step(make_batch(9), stats=True), 1e-10
    )


def under_shard_map(_):
    configure(4)
    mesh = training.Parallelism(replicate=4).build_mesh()
    whole = PartitionSpec()
    rows = PartitionSpec("replicate")
    random, batch = np.random.default_rng(0), make_batch(0, rows=8)
    batch["mask"][:2] = False

    def loss(head, hidden, batch, axis_name=None):
        counts = training.count_tokens(batch, axis_name)
        labels = training.next_token_targets(
            batch["tokens"], batch["mask"] & batch["attention_mask"]
        )
        own = bucket_loss(hidden, head, None, labels=labels, normalizer=counts.normalizer).loss
        own += training.token_loss(
            hidden @ head.T, batch["tokens"], normalizer=counts.normalizer
        ).loss
        return own if axis_name is None else jax.lax.pmean(own, axis_name), counts[1:]

    split = jax.shard_map(
        partial(loss, axis_name="replicate"),
        mesh=mesh,
        in_specs=(whole, rows, rows),
        out_specs=whole,
    )
    arguments = random.normal(size=(11, 3)), random.normal(size=(8, 7, 3)), batch
    found, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1), has_aux=True))(*arguments) for f in (split, loss)
    )
    jax.tree.map(partial(np.testing.assert_allclose, rtol=0, atol=1e-7), found, expected)


def test_the_counts_and_both_losses_work_under_shard_map():
    run_on_ranks(under_shard_map, 1, join=False)
