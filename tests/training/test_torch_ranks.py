"""Real processes against one."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

import parity
from tests.helpers.disk import full_disk
from tests.helpers.ranks import alone, run_on_ranks
from tests.helpers.vlm_problem import (
    MODEL,
    PLAIN,
    awkward_steps,
    make_batch,
    metrics,
    torch_learner,
    torch_model,
)
from torch_impl import training
from torch_impl.devices import accelerator_paths
from torch_impl.distill import bucket_loss
from torch_impl.optim import SlabAdamW, StatsRecorder

pytestmark = pytest.mark.slow


def trace(learner, batches):
    return [
        (metrics(learner.step(batch, stats=True)), learner.model.gradients) for batch in batches
    ]


def give_the_single_process_numbers(rank, folder, degrees):
    wholes, shares = zip(*awkward_steps(), strict=True)
    runs = [(True, MODEL), (False, MODEL), (False, MODEL | {"frozen": ["vision_encoder"]})]
    with alone():
        singles = [torch_learner(None, *run) for run in runs]
        expected = [(trace(one, wholes), one.evaluate(wholes[0])) for one in singles]
    mesh = training.Parallelism(**degrees).build_mesh()
    share, _ = training.data_rank(mesh)
    own = [None if mesh.get_local_rank("tensor") else pair[share] for pair in shares]
    for number, (run, wanted) in enumerate(zip(runs, expected, strict=True)):
        learner = torch_learner(mesh, *run)
        found = trace(learner, own[:2])
        learner.save(f"{folder}/{number}")
        learner = torch_learner(mesh, *run)
        assert learner.resume(f"{folder}/{number}")
        found += trace(learner, own[2:4])
        learner = parity.copy_run(learner, torch_learner(mesh, *run))
        found += trace(learner, own[4:])
        assert_close((found, learner.evaluate(own[0])), wanted, rtol=0, atol=1e-10)
        assert learner.model.stepped
        assert learner.model.parameter_counts() == singles[number].model.parameter_counts()
        if own[0] is not None:
            own[0]["images"][:] = math.nan if share else 0
        with pytest.raises(ValueError, match=r"not finite|is nan"):
            learner.step(own[0])
        own[0] = own[0] and awkward_steps()[0][1][share]


@pytest.mark.parametrize(
    "degrees",
    [{"replicate": 2}, {"shard": 2}, {"shard": 2, "tensor": 2}, {"replicate": 2, "tensor": 2}],
    ids=str,
)
def test_ranks_give_one_processs_loss_gradients_and_statistics_and_one_resumes(tmp_path, degrees):
    run_on_ranks(give_the_single_process_numbers, math.prod(degrees.values()), tmp_path, degrees)
    wholes = [whole for whole, _ in awkward_steps()]
    resumed = torch_learner()
    assert resumed.resume(tmp_path / "0")
    assert_close(trace(resumed, wholes[2:]), trace(torch_learner(), wholes)[2:], rtol=0, atol=1e-10)


def broadcast_and_refuse(rank):
    mesh = training.Parallelism(context=2, tensor=2).build_mesh()
    first = {"tokens": torch.arange(6).view(2, 3).T, "flag": torch.tensor(True), "none": None}
    first |= {"media": [torch.ones(0, 2), torch.full((2,), 1.5, dtype=torch.bfloat16)]}
    given = [
        first | {"names": ["é", ""]},
        None,
        {"only here": torch.ones(3)},
        {"tokens": torch.ones(9)},
    ]
    found = training.broadcast_batch(given[rank], mesh)
    assert found.pop("names") == ["é", ""]
    assert_close(found, first)
    with pytest.raises(TypeError, match="cannot be sent"):
        training.broadcast_batch({"bad": lambda: rank}, mesh)
    for axis in "context", "pipeline":
        with pytest.raises(ValueError, match=f"has no {axis} parallelism"):
            training.parallelize(
                torch_model(), training.Parallelism(shard=2, **{axis: 2}).build_mesh()
            )
    normed = torch_model()
    normed.projector = torch.nn.BatchNorm1d(4)
    with pytest.raises(ValueError, match="projector is a BatchNorm"):
        training.parallelize(normed, training.Parallelism(replicate=4).build_mesh())
    with pytest.raises(ValueError, match="tensor is 4; it must divide"):
        training.parallelize(torch_model(), training.Parallelism(tensor=4).build_mesh())

    learner = torch_learner(training.Parallelism(replicate=2, shard=2).build_mesh())
    with alone():
        single = torch_learner()
        expected = metrics(single.step([make_batch(n) for n in range(4)], stats=True))
    assert_close(metrics(learner.step(make_batch(rank), stats=True)), expected, rtol=0, atol=1e-10)
    with pytest.raises(ValueError, match=r"hold \[1, 1, 1, 2\] micro-batches"):
        learner.step([make_batch(0)] * (1 + rank // 3))
    head = learner.model.language_model.head.weight
    with pytest.raises(ValueError, match="as under FSDP2"):
        bucket_loss(torch.full((1, 8), float(rank)), head, None, labels=torch.tensor([1]))


def test_the_first_ranks_batch_reaches_all_and_other_combinations_are_refused():
    run_on_ranks(broadcast_and_refuse, 4)


def shard_the_vocabulary_and_the_weights(rank, folder):
    line = dist.init_device_mesh("cpu", (2,))
    whole = torch.randn(2, 4, 5, dtype=torch.float64)
    tokens = torch.randint(0, 3, (2, 4))
    whole[0, :, 3:] = -math.inf
    sharded = distribute_tensor(whole, line, [Shard(2)]).requires_grad_()
    found, expected = (
        training.token_loss(x, tokens, z_weight=0.3) for x in (sharded, whole.requires_grad_())
    )
    assert_close(found, expected)
    (found.loss + expected.loss).backward()
    assert_close(sharded.grad.full_tensor(), whole.grad)

    mesh = training.Parallelism(shard=2).build_mesh()
    plain = torch_model()
    model = training.parallelize(training.build(torch_model, device="meta"), mesh)
    drawn = []
    for one in model, training.build(torch_model, device="meta"):
        torch.manual_seed(1)
        drawn.append(training.materialize(one).state_dict())
    assert_close({name: x.full_tensor() for name, x in drawn[0].items()}, drawn[1])
    assert training.load_weights(model, plain.state_dict()) == ([], [])
    stats = []
    for one in model, plain:
        one.training_step(make_batch(0)).loss.backward()
        with StatsRecorder(one) as recorder:
            torch.optim.SGD(one.parameters(), 0.1).step()
        stats.append(recorder.last_stats.flatten())
    assert_close(*stats)

    learner = torch_learner(mesh)
    learner.save(folder)
    learner.step(make_batch(rank))
    with (
        full_disk(rank == 1),
        pytest.raises(OSError, match=r"File too large \(rank 1\).*step-00000000, is kept"),
    ):
        learner.save(folder)
    assert [path.name for path in Path(folder).iterdir()] == ["step-00000000"]


def test_a_sharded_vocabulary_a_model_from_the_meta_device_and_one_ranks_full_disk(tmp_path):
    run_on_ranks(shard_the_vocabulary_and_the_weights, 2, tmp_path)


def clip_in_the_hook(rank, degrees):
    def clipped_step(clip, mesh, batch):
        learner, norms = torch_learner(mesh, False), []
        model = learner.model
        model.on_after_backward = lambda: norms.append(clip(model.parameters(), 1e-3))
        return metrics(learner.step(batch, stats=True)), norms[0]

    mesh = training.Parallelism(**degrees).build_mesh()
    share, shares = training.data_rank(mesh)
    with alone():
        whole = [make_batch(n) for n in range(shares)]
        expected = clipped_step(torch.nn.utils.clip_grad_norm_, None, whole)
    assert expected[1] > 1e-3
    found = clipped_step(training.clip_grad_norm_, mesh, make_batch(share))
    assert_close(found, expected, rtol=0, atol=1e-10)

    learner = torch_learner(mesh, False)

    def spoil_one_and_drop_another():
        first, *_, last = learner.model.parameters()
        if rank == 1:
            first.grad = None
            last.grad.to_local().fill_(math.nan)

    learner.model.on_after_backward = spoil_one_and_drop_another
    with pytest.raises(ValueError, match=r"gradient of language_model\.head\.weight"):
        learner.step(make_batch(share))


def test_ranks_clip_by_the_whole_norm_and_agree_on_a_faulty_gradient():
    run_on_ranks(clip_in_the_hook, 4, {"shard": 2, "tensor": 2})


def survive_what_real_loops_do(rank, folder):
    mesh = training.Parallelism(shard=2).build_mesh()
    batches = [make_batch(10 * step + rank) for step in range(3)]

    def losses(validate_first=False, fail=False):
        model = training.parallelize(torch_model(PLAIN), mesh)
        if validate_first:
            model.validation_step(batches[0])
        learner = training.Learner(model, model.configure_optimizer(0.01), mesh=mesh)
        if fail:
            layer = next(
                x for x in model.language_model.slabs.modules() if isinstance(x, nn.Linear)
            )
            hook = layer.register_forward_hook(
                lambda _, __, y: y.register_hook(lambda _: 1 / 0) and None
            )
            with pytest.raises(ZeroDivisionError):
                learner.step(batches[0])
            hook.remove()
        return [learner.step(batch).metrics["loss"] for batch in batches]

    assert losses(validate_first=True) == losses()
    if hasattr(FSDPModule, "reset_iter_state"):
        assert losses(fail=True) == losses()

    def nested_with_buffers():
        text = nn.Module()
        text.layers = nn.ModuleList([nn.ModuleList([nn.Sequential(nn.Linear(2, 2))])])
        for name in "abcd":
            text.register_buffer(name, torch.zeros(2))
        model = training.VisionLanguageModel(
            nn.Flatten(), nn.Identity(), text, frame_shape=(1, 1, 1)
        )
        return training.Learner(
            training.parallelize(model, mesh), model.configure_optimizer(), mesh=mesh
        )

    first, resumed = nested_with_buffers(), nested_with_buffers()
    for buffer in first.model.buffers():
        buffer.fill_(1 + rank)
    first.save(folder)
    resumed.resume(folder)
    assert torch.cat(list(resumed.model.buffers())).tolist() == 8 * [1 + rank]


def test_fsdp_takes_an_early_validation_a_caught_error_nested_lists_and_each_ranks_buffers(
    tmp_path,
):
    run_on_ranks(survive_what_real_loops_do, 2, tmp_path)


def step_with_partial_gradients(rank):
    """The ranks' shards differ in size, so they cut the statistics' bundles at different places."""
    mesh = init_device_mesh("cpu", (2,))

    def weights_after(step):
        params = {"head": distribute_tensor(torch.ones(3, 8), mesh, [Shard(0)])}
        params |= {
            f"norm{n}": distribute_tensor(torch.ones(8), mesh, [Replicate()]) for n in range(4)
        }
        for n, (name, param) in enumerate(params.items()):
            own = torch.full((8,), (-1.0) ** n * (1 + rank))
            partial = DTensor.from_local(own, mesh, [Partial()])
            param.requires_grad_().grad = torch.ones_like(param) if name == "head" else partial
        step(SlabAdamW(params, 0.1))
        return [param.to_local().tolist() for param in params.values()]

    expected = weights_after(SlabAdamW.step)
    assert weights_after(SlabAdamW.step_with_stats) == expected
    with accelerator_paths():
        assert weights_after(SlabAdamW.step_with_stats) == expected


def test_statistics_do_not_mix_up_gradients_that_are_partial_sums():
    run_on_ranks(step_with_partial_gradients)
