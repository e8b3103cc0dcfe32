"""The code that a GPU runs, on a CPU."""

import contextlib
import copy
import math

import jax
import numpy as np
import pytest
import torch
from torch.testing import assert_close

from experiments.benchmarks import launches
from parity.twins.distill.cases import ordinary
from tests.helpers.bucket_sides import SIDES, run_reference
from tests.helpers.vlm_problem import PLAIN, make_batch, metrics, torch_learner
from torch_impl.balance import _geometry
from torch_impl.devices import accelerator_paths
from torch_impl.distill import _backends
from torch_impl.memory import NeuralMemory, _sweep
from torch_impl.optim import SlabAdamW, StatsRecorder


def on_both_paths(run):
    with accelerator_paths():
        found = run()
    return found, run()


@pytest.mark.slow
@pytest.mark.parametrize("side", SIDES)
def test_float16_gradients_keep_their_digits_whatever_the_weights(side, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    case = ordinary(batch=(6,), width=8, vocabulary=128256)
    case = {name: case[name] for name in ("hidden", "head", "ids", "logp", "tail_mass", "labels")}
    case |= {name: case[name].astype(np.float16) for name in ("hidden", "head")}
    for weights in *(np.full(6, 10.0**n) for n in (-6, 6)), np.geomspace(1e-6, 1e6, 6):
        # As a loss scale would, it brings the head's gradient into float16's range.
        given = case | {"weights": weights.astype(np.float32), "ce_weight": 0.5, "chunk_size": 2}
        given["normalizer"] = np.array(weights.max() / 256, np.float32)
        with accelerator_paths():
            found = SIDES[side](given)
        expected = run_reference(given)
        rounding = np.finfo(np.float16)
        for name in "hidden", "head":
            error, size = (abs(x).max(1) for x in (found[name] - expected[name], expected[name]))
            assert np.median(error / (size + rounding.tiny)) < rounding.eps
            assert error.max() < rounding.eps * size.max()


def test_a_16_bit_adapter_is_multiplied_in_16_bits_as_the_head_is(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    case, seen = ordinary(), set()
    case = {name: x.astype("float32") if x.dtype == float else x for name, x in case.items()}
    case |= {name: case[name].astype("bfloat16") for name in ("hidden", "head", "embed", "proj")}

    def watch(owner, name):
        def multiply(first, left, right, *rest, **options):
            seen.update(str(x.dtype) for x in (left, right))
            return original(first, left, right, *rest, **options)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, multiply)

    watch(_backends, "addmm_")
    watch(jax.numpy, "einsum")
    with accelerator_paths():
        found = [run(case) for run in SIDES.values()]
    assert seen == {"torch.bfloat16", "bfloat16"}
    for name, value in run_reference(case).items():
        for side in found:
            np.testing.assert_allclose(side[name], value, 0, 2**-7 * abs(value).max(), err_msg=name)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_memory_gives_the_same_numbers(depth, recompute, monkeypatch):
    monkeypatch.setattr(_sweep, "_BATCHED_CHUNKS", 4)
    layer = NeuralMemory(4, depth=depth, hidden=6, chunk_size=3, recompute=recompute).double()
    x = torch.randn(3, 31, 4, dtype=torch.float64, requires_grad=True)
    mask, segments = torch.rand(3, 31) < 0.8, (torch.rand(3, 31) < 0.15).cumsum(1)

    def run():
        first, state = layer(x[:, :5], mask=mask[:, :5])
        y, state = layer(x, state, mask, segments)
        results = first, y, *state.weights, *state.momentum, *state.chunk_start
        loss = sum(result.sin().sum() for result in results)
        with torch.no_grad():
            plain = layer(x)[0]
        jacobian = torch.autograd.functional.jacobian(
            lambda x: layer(x)[0], x[:1, :7], vectorize=True
        )
        return results, plain, jacobian, torch.autograd.grad(loss, (x, *layer.parameters()))

    assert_close(*on_both_paths(run), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_the_optimizer_gives_the_same_weights_and_statistics(dtype):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    start = torch.nn.TransformerEncoder(layer, 3).to(dtype)
    start.layers[0].norm1.float()

    def run():
        torch.manual_seed(0)
        model = copy.deepcopy(start)
        for param in list(model.parameters())[1:]:
            param.grad = torch.randn_like(param)
        stats = SlabAdamW(model, 0.01, lr_scales={"attn": 0.5}).step_with_stats()
        with StatsRecorder(model) as recorder:
            torch.optim.SGD(model.parameters(), 0.1).step()
        return model.state_dict(), stats.table, recorder.last_stats.table

    assert_close(*on_both_paths(run), rtol=1e-5, atol=0)


def test_a_whole_step_is_the_same_and_a_bad_gradient_is_named():
    def run():
        return metrics(torch_learner().step(make_batch(0), stats=True))

    assert_close(*on_both_paths(run), rtol=0, atol=1e-10)
    learner = torch_learner(balanced=False, options=PLAIN)
    learner.model.projector.up.bias.register_hook(lambda grad: grad * math.inf)
    for path in accelerator_paths, contextlib.nullcontext:
        with path(), pytest.raises(ValueError, match=r"gradient of projector\.up\.bias"):
            learner.step(make_batch(0))


def test_rows_too_long_for_blas_are_summed_without_it(monkeypatch):
    monkeypatch.setattr(_geometry, "_BLAS_ELEMENTS", 10)
    monkeypatch.delattr(torch, "mv")
    rows = torch.randn(3, 8)
    mixed = _geometry.weighted_sum_(torch.empty(2), rows[:, :2], [1.0, 0.5, -2.0])
    assert_close(mixed, torch.tensor([1, 0.5, -2]) @ rows[:, :2])


def test_launches_do_not_grow_with_the_tensors_and_the_memory_takes_half_of_the_releases():
    with accelerator_paths():
        for dtype in torch.float32, torch.bfloat16:
            assert max(launches.statistics(blocks, dtype) for blocks in (24, 72)) <= 300
        assert launches.finite_check(2) == launches.finite_check(8) < 30
        assert launches.memory_layer(4096) <= 11391 // 2
