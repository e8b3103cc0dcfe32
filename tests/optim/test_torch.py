import copy
import io
import math

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.optim import lr_scheduler

from experiments.benchmarks._measure import torch_peak_bytes
from torch_impl.optim import SlabAdamW, StatsRecorder, build_groups


def make_model(width=4):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(2)]
    return nn.Sequential(*blocks)


def backward(model, seed=0):
    model.zero_grad()
    first = next(model.parameters())
    inputs = torch.randn(3, len(first), generator=torch.Generator().manual_seed(seed))
    model(inputs.to(first.dtype)).pow(3).sum().backward()


def assert_same_weights(left, right, tolerance=0):
    torch.testing.assert_close(left.state_dict(), right.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt, scale: lr_scheduler.OneCycleLR(opt, 0.1 * scale, total_steps=12),
        lambda opt, scale: lr_scheduler.CosineAnnealingLR(opt, 12, eta_min=0.005 * scale),
    ],
    ids=["one cycle", "cosine with a floor"],
)
def test_a_scale_survives_schedulers_that_set_an_absolute_learning_rate(schedule):
    ours, plain = make_model().double(), make_model().double()
    optimizers = (
        SlabAdamW(ours, 0.02, 0, lr_scales={"slab0": 0.5, "slab1": 0.5}),
        torch.optim.AdamW(plain.parameters(), 0.01, weight_decay=0),
    )
    for model, optimizer, scale in zip((ours, plain), optimizers, (1, 0.5), strict=True):
        scheduler = schedule(optimizer, scale)
        for step in range(10):
            backward(model, step)
            optimizer.step()
            scheduler.step()
    assert_same_weights(ours, plain, 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [2, 5])
def test_a_resumed_run_equals_an_uninterrupted_one_bit_for_bit(dtype, stop):
    def build():
        model = make_model().to(dtype)
        model[0][0].requires_grad_(False)
        optimizer = SlabAdamW(model, 0.01, warmup={"norm": 7}, freeze={"^0.0": 4})
        return model, optimizer, lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)

    def train(parts, steps):
        for step in steps:
            backward(parts[0], step)
            parts[1].step()
            parts[2].step()
        return parts

    torch.save([part.state_dict() for part in train(build(), range(stop))], file := io.BytesIO())
    resumed = build()
    for part, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    whole = train(build(), range(10))[0]
    assert_same_weights(train(resumed, range(stop, 10))[0], whole)
    assert not torch.equal(whole[0][0].weight, build()[0][0][0].weight)


def test_statistics_change_no_weight_and_come_only_when_asked_for():
    measured, plain = make_model(), make_model()
    optimizer = SlabAdamW(measured, stats_every=3)
    plain_optimizer = SlabAdamW(plain)
    fresh = []
    for step in range(5):
        previous = optimizer.last_stats
        for model, one in ((measured, optimizer), (plain, plain_optimizer)):
            backward(model, step)
            one.step()
        fresh.append(optimizer.last_stats is not previous)
    assert fresh == [True, False, False, True, False]
    assert plain_optimizer.last_stats is None
    assert_same_weights(measured, plain)
    assert {type(value) for value in optimizer.last_stats.flatten("optim/").values()} == {float}
    assert (
        optimizer.last_stats.flatten("optim/")["optim/grad_norm/slab1"]
        == optimizer.last_stats.slabs["slab1"].grad_norm
    )


def test_under_grad_scaler_statistics_are_unscaled_and_wait_out_an_overflow():
    weight = nn.Parameter(torch.ones(4))
    optimizer = SlabAdamW({"w": weight})
    scaler = torch.amp.GradScaler("cpu")
    optimizer.request_stats()
    for slope in (math.inf, 3.0):
        assert optimizer.last_stats is None
        assert weight.tolist() == [1] * 4
        optimizer.zero_grad()
        scaler.scale((slope * weight).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.last_stats.slabs["shared"].grad_norm == 6


@pytest.mark.parametrize(
    ("value", "grad", "dtype", "expected"),
    [
        (1.0, 1.0, torch.bfloat16, (2, 2, 0, 0)),
        (0.0, 0.0, torch.float32, (0, 0, 0, 0)),
        (0.0, 1.0, torch.float32, (2, 2e-4, 1, math.inf)),
        (1.0, math.nan, torch.float32, (math.nan,) * 4),
    ],
    ids=["lost to rounding", "0/0", "x/0", "NaN"],
)
def test_statistics_at_the_edges(value, grad, dtype, expected):
    weight = nn.Parameter(torch.full((4,), value, dtype=dtype))
    weight.grad = torch.full_like(weight, grad)
    stats = SlabAdamW({"w": weight}, 1e-4).step_with_stats().groups["shared/other"]
    assert stats == pytest.approx((*expected, 1, 4), nan_ok=True)


def test_statistics_need_memory_for_one_tensor():
    backward(model := make_model(256))
    (optimizer := SlabAdamW(model)).step()
    assert torch_peak_bytes(optimizer.step_with_stats) < 1.1 * 256 * 256 * 4


def test_the_recorder_gives_the_same_metrics_also_from_gradients_kept_elsewhere():
    ours, other = make_model().double(), make_model().double()
    backward(ours), backward(other)
    expected = SlabAdamW(ours, 0.01, lr_scales={"norm": 2}).step_with_stats()
    kept = {param: param.grad for param in other.parameters()}
    other.zero_grad()
    with StatsRecorder(other, grad_of=kept.get) as recorder:
        for param, grad in kept.items():
            param.grad = grad
        torch.optim.AdamW(build_groups(other, 0.01, lr_scales={"norm": 2})).step()
    assert recorder.last_stats.flatten() == pytest.approx(expected.flatten(), rel=1e-10)


def test_a_gradient_in_another_memory_layout_gives_the_same_step():
    grad = torch.randn(2, 3, 4, 5)
    weights = [
        nn.Parameter(torch.ones_like(grad, memory_format=f))
        for f in (torch.channels_last, torch.contiguous_format)
    ]
    metrics = []
    for weight in weights:
        weight.grad = grad
        metrics.append(SlabAdamW({"w": weight}, 0.1).step_with_stats().flatten())
    torch.testing.assert_close(*weights)
    assert metrics[0] == pytest.approx(metrics[1])


def test_step_hooks_and_closures_run_once_and_the_optimizer_can_be_copied():
    model, calls = make_model(), []
    optimizer = SlabAdamW(model)
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    stats = optimizer.step_with_stats(lambda: calls.append(backward(model)))
    assert calls == [None, "hook"]
    assert stats.slabs["slab0"].grad_norm > 0
    assert copy.deepcopy(optimizer).describe() == optimizer.describe()
    assert optimizer.describe().splitlines()[1].split() == [
        "slab0/norm",
        "1",
        "4",
        "1",
        "0",
        "-",
        "-",
    ]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: SlabAdamW(make_model()[:1]), "lacks the group slab1/norm"),
        (lambda: SlabAdamW(make_model(), lr_scales={"0.0": 2}), "extra group slab0/bias@0.0"),
        (lambda: SlabAdamW(make_model(6)), r"0.1.weight has shape \[6\], not \[4\]"),
        (lambda: torch.optim.AdamW(make_model().parameters()), "not saved by SlabAdamW"),
    ],
)
def test_a_state_from_other_groups_is_refused_by_name(saved, message):
    other = saved()
    for group in other.param_groups:
        for param in group["params"]:
            param.grad = torch.ones_like(param)
    other.step()
    with pytest.raises(ValueError, match=message):
        SlabAdamW(make_model()).load_state_dict(other.state_dict())


def test_parameters_without_names_are_refused():
    with pytest.raises(TypeError, match="named_parameters"):
        SlabAdamW(make_model().parameters())


def test_the_model_may_change_dtype_after_the_optimizer_is_built():
    early, late = make_model(), make_model().double()
    for model, optimizer in ((early, SlabAdamW(early)), (late, SlabAdamW(late))):
        backward(model.double())
        optimizer.step()
    assert_same_weights(early, late)


def test_distributed_checkpointing_neither_advances_it_nor_misses_frozen_parameters():
    optimizer = SlabAdamW(model := make_model(), freeze={"^0": 2})
    set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    assert {group["step"] for group in optimizer.param_groups} == {0}


def test_a_layer_that_is_frozen_for_good_collects_no_gradient():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    SlabAdamW(model, freeze={"0": None})
    model(torch.ones(2)).sum().backward()
    assert [param.grad is None for param in model.parameters()] == [True, True, False, False]
