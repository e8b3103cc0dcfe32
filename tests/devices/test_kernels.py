"""Triton kernels as a GPU compiles them. Everywhere else the tests interpret them."""

import warnings
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import parity
from parity.twins.distill import call
from parity.twins.distill.cases import CASES, SINGLE_OPTIONS, ordinary
from tests.helpers.bucket_sides import TRAINED, as_torch, assert_same, run_reference, run_torch
from torch_impl.distill import DIVERGENCES, bucket_loss

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_in_float64_the_bucket_loss_is_the_dense_one(divergence):
    for name, build in (CASES | SINGLE_OPTIONS).items():
        if name != "mixed dtypes":
            found = run_torch(build(), device="cuda", backend="triton", divergence=divergence)
            assert_same(found, run_reference(build(), divergence=divergence))


def assert_within_rounding(case, dtype, **options):
    case = case | {name: case[name].astype(dtype) for name in TRAINED if name in case}
    found, expected = run_torch(case, device="cuda", **options), run_reference(case)
    for name, value in expected.items():
        share = max(2 * float(ml_dtypes.finfo(dtype).eps), 1e-5) if name in TRAINED else 1e-5
        np.testing.assert_allclose(found[name], value, 0, share * abs(value).max(), err_msg=name)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_long_rows_are_within_rounding_of_the_dense_loss(backend, dtype):
    case = ordinary(batch=(12,), width=72, vocabulary=50257, k=20, rank=8)
    assert_within_rounding(case | {"ce_weight": 0.5}, dtype, backend=backend)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"batch": (2200,), "vocabulary": 700}, {"logit_scale": 0.5}),
        ({"batch": (140,)}, {"chunk_size": 131, "label_smoothing": 0.1, "reduction": "none"}),
        ({"k": 1000}, {}),
        ({"width": 13, "rank": 3}, {}),  # which no descriptor can read
        ({"vocabulary": 5}, {}),
        ({}, {"softcap": 3.0}),
        ({}, {"temperature": 2.0}),
        ({}, {"bias": np.cos(np.arange(3001))}),
    ],
)
def test_so_are_sizes_that_fill_no_block_and_each_option(sizes, options):
    case = ordinary(**{"width": 24, "rank": 8, "vocabulary": 3001} | sizes)
    assert_within_rounding(case | {"ce_weight": 0.5} | options, ml_dtypes.bfloat16)


def test_a_tail_far_below_the_teachers_ids_keeps_its_digits():
    case = ordinary(batch=(1,), width=8, vocabulary=3001, rank=8)
    case["head"][case["ids"][0]] += 60 * case["hidden"] / np.square(case["hidden"]).sum()
    del case["weights"]  # whose gradient is 0
    assert_within_rounding(case, ml_dtypes.bfloat16)


def test_a_call_takes_the_kernels_by_default_and_waits_for_the_device_twice():
    case = as_torch(ordinary(), "cuda")
    del case["weights"]
    with warnings.catch_warnings(record=True) as caught, triton_launches() as launches:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call(bucket_loss, case)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert launches.call_count == 1
    assert sum("called a synchronizing" in str(one.message) for one in caught) == 2


def triton_launches():
    run = triton.JITFunction.run
    return mock.patch.object(triton.JITFunction, "run", autospec=True, side_effect=run)


def test_a_compiled_loss_takes_them_too():
    hidden, head = (torch.randn(n, 16, device="cuda").bfloat16().requires_grad_() for n in (5, 300))
    labels = torch.arange(5, device="cuda")

    def results(loss):
        value = loss(hidden, head, None, labels=labels).loss
        return value, torch.autograd.grad(value, (hidden, head))

    with triton_launches() as launches:
        found = results(torch.compile(bucket_loss, fullgraph=True, backend="aot_eager"))
    assert launches.called
    torch.testing.assert_close(found, results(bucket_loss))


@triton.jit
def running_sum(x, out):
    """Right only if the programs run one after another, as an interpreter runs them."""
    at = tl.program_id(0)
    tl.store(out + at, tl.load(out + at - 1, at > 0, 0) + tl.load(x + at))


def test_a_race_that_only_the_compiled_kernel_has_is_found():
    def kernel(x):
        out = torch.zeros_like(x)
        running_sum[(len(x),)](x, out)
        return out

    x = torch.rand(64)
    pair, options = (lambda x: x.cumsum(0), kernel), {"frameworks": ("torch", "torch")}
    assert parity.compare(*pair, parity.Constant(x), **options).ok
    report = parity.compare(*pair, parity.Constant(x.cuda()), **options)
    assert report.verdict == "differ", report
    assert "compiled" in str(report)
