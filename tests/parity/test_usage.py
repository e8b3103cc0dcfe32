"""What a function does besides its values, and code that the harness cannot see into."""

import ctypes
import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import flex_attention

import parity
from experiments.kernel_study import _opaque

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
FIXED = parity.Constant(X)


def compare(*args, **options):
    return parity.compare(*args, frameworks=("torch", "torch"), **options)


def custom(forward, backward):
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Custom", (torch.autograd.Function,), methods).apply


def in_float32_alone(fn):
    def run(x):
        if x.element_size() != 4:
            raise TypeError("float32 only")
        return fn(x)

    return run


def test_writes_to_an_input_are_noted_and_compared():
    report = compare(torch.relu, torch.relu_, X)
    assert report.ok
    assert "torch (second) writes to its input args[0]." in report.notes

    def append_at(slot):
        return lambda cache: cache.index_fill_(0, torch.tensor(slot), 1.5)[0] * 2

    assert compare(append_at(2), append_at(2), FIXED).ok
    assert compare(append_at(2), append_at(3), FIXED).findings[0].where == "cache"


def test_a_write_to_the_upstream_gradient_is_noted():
    report = parity.check_gradients(custom(lambda _, x: 2 * x, lambda _, g: g.mul_(2)), X)
    assert report.ok
    assert "the upstream gradient of output" in report.notes[-1]


def test_a_gradient_that_is_lost_when_another_input_is_frozen():
    add = custom(
        lambda _, a, b: a + b, lambda c, g: (g, g) if c.needs_input_grad[0] else (None, None)
    )
    assert parity.check_gradients(add, X, X).findings[0].cause == "frozen_input"


def test_another_output_dtype():
    pair, x = (lambda x: x.float().exp().to(x.dtype), lambda x: x.float().exp()), X.bfloat16()
    assert compare(*pair, x).findings[0].cause == "output_dtype"
    assert compare(*pair, x, accept=parity.Accept(precision="bfloat16")).ok


@pytest.mark.parametrize(("fast", "slow"), [(1, 1), (2, 1), (1, 2)])
def test_both_a_fast_path_and_its_fallback_are_checked(fast, slow):
    def double(x):
        if x.dtype == torch.float32:
            return custom(lambda _, x: x + x, lambda _, g: 2 * fast * g)(x)
        return custom(lambda _, x: 2 * x, lambda _, g: 2 * slow * g)(x)

    assert parity.check_gradients(double, X).verdict == ("agree" if fast == slow else "differ")


def test_a_dtypes_limits_are_those_of_float64_unless_the_code_branches():
    assert compare(lambda x: x + torch.finfo(x.dtype).eps, lambda x: x + 0, X).ok


def test_8_bit_floats_are_compared_as_written():
    def through(dtype):
        return lambda x: x.to(dtype).to(x.dtype)

    e4m3, e5m2 = through(torch.float8_e4m3fn), through(torch.float8_e5m2)
    assert compare(e4m3, e5m2, FIXED).verdict == "differ"
    assert compare(torch.clone, e4m3, FIXED, accept=parity.Accept(precision="float8_e4m3fn")).ok
    assert parity.compare(torch.Tensor.float, lambda x: x.astype("f4"), X.to(torch.float8_e5m2)).ok


def test_a_few_values_may_cross_a_quantisers_threshold():
    x = torch.linspace(0.1, 9, 4000)
    x[:3] = (torch.tensor([2, 4, 6]) + 0.5) / 3.7
    quantise = lambda x: (x * 3.7).round().to(torch.int8)  # noqa: E731
    report = compare(quantise, in_float32_alone(quantise), parity.Constant(x))
    assert report.ok
    assert "threshold of rounding" in report.notes[-1]
    wrong = lambda x: quantise(x).index_fill(0, torch.tensor(9), 5)  # noqa: E731
    assert compare(quantise, in_float32_alone(wrong), parity.Constant(x)).verdict == "differ"


def test_a_sum_in_any_order_is_judged_within_its_rounding():
    def shuffled(x):
        order = torch.randperm(len(x))
        return x.new_zeros(4, 8).index_add(0, order % 4, x[order])

    x = parity.Constant(torch.randn(4096, 8))
    assert compare(lambda x: x.view(-1, 4, 8).sum(0), in_float32_alone(shuffled), x).ok


def test_unwritten_and_stale_memory_never_agree():
    calls = itertools.count()

    def partly(allocate):
        return lambda x: torch.cat([x[:-1].sin(), allocate(x[-1:])])

    stale = partly(lambda x: torch.randn_like(x) * (next(calls) > 3))
    assert compare(torch.sin, stale, parity.Constant(X.double())).verdict == "differ"
    assert parity.check_gradients(partly(torch.empty_like), X).findings[0].cause == "unwritten"


def test_a_raw_pointer_gets_the_dtype_that_its_reader_expects():
    def through_c(x):
        x = x.float().contiguous()
        y = torch.zeros_like(x)
        floats = ctypes.c_float * x.numel()
        floats.from_address(y.data_ptr())[:] = [v * v for v in floats.from_address(x.data_ptr())]
        return y

    report = compare(torch.square, through_c, FIXED)
    assert (report.verdict, report.judged_at) == ("agree", "float32")


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_inputs_and_gradients_stay_sparse():
    assert parity.check_gradients(lambda s: s.coalesce().values().sin(), X.relu().to_sparse()).ok
    by_layout = lambda s, x: (1 + s.is_sparse_csr) * (s @ x)  # noqa: E731
    assert not compare(torch.matmul, by_layout, parity.Constant(X.to_sparse_csr()), X.T).ok
    tables = torch.nn.Embedding(9, 4), torch.nn.Embedding(9, 4, sparse=True)
    assert parity.compare_modules(*tables, torch.tensor([1, 2])).ok


def test_flex_attention_has_a_line():
    qkv = map(parity.Constant, torch.randn(3, 1, 1, 8, 16))
    report = compare(
        functional.scaled_dot_product_attention, lambda *a: flex_attention(*a, scale=1.0), *qkv
    )
    assert "flex_attention" in report.origin.right.source[0]


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (functional.hardsigmoid, X),
        (torch.special.ndtr, torch.tensor(-8.477)),
        (lambda x: torch.native_layer_norm(x, (8,), None, None, 1e-5), X),
    ],
)
def test_torchs_own_operators_pass(fn, x):
    assert parity.check_gradients(fn, x).ok


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (lambda x: x.sum(-1), lambda x: x[:, : x.shape[1] // 16 * 16 or None].sum(-1)),
        (lambda x: 2 * x, lambda x: 2 * x.as_strided(x.shape, (x.shape[1], 1))),
    ],
)
def test_search_tries_partial_blocks_and_strides(right, wrong):
    report = parity.search(right, wrong, np.ones((2, 16)).cumsum(1), frameworks=("torch", "torch"))
    assert compare(right, wrong, *report.counterexample).verdict == "differ"


@pytest.mark.parametrize("factor", [1, 1.05, 0])
def test_opaque_16_bit_code_is_judged_by_whole_tensors(factor):
    expected = "agree" if factor == 1 else "differ"
    assert set(_opaque.verdicts(factor, 3)) == {(expected, expected)}
