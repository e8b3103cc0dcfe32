"""Triton and Pallas kernels on a CPU: their mathematics, memory, accuracy and lines."""

import linecache

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas
from packaging.version import Version

import parity

triton = pytest.importorskip("triton")
tl = triton.language
libdevice = pytest.importorskip("triton.language.extra.libdevice")

X = torch.randn(5, 24, generator=torch.Generator().manual_seed(0))


@triton.jit
def normalize(source, target, width, FAULT: tl.constexpr):
    columns = tl.arange(0, 32)
    inside = columns < width + (FAULT == "mask")
    at = tl.program_id(0) * width + columns
    x = tl.load(source + at, mask=inside, other=0.0).to(tl.float32)
    if FAULT == "cast":
        x = (x + 64).to(tl.bfloat16).to(tl.float32) - 64
    scale = libdevice.rsqrt((x * x).sum(0) / width)
    if FAULT == "scale":
        scale = scale * 1.0001
    if FAULT == "assembly":
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    tl.store(target + at, x * scale, mask=inside)


def kernel(fault=""):
    def run(x):
        assert x.dtype != torch.float64
        x = x.contiguous()
        y = torch.empty_like(x)
        normalize[(len(x) - (fault == "grid"),)](x, y, x.shape[1], fault)
        return y

    return run


def reference(x):
    return (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)


def compare(first, second, *args, **options):
    constants = map(parity.Constant, args)
    return parity.compare(first, second, *constants, frameworks=("torch", "torch"), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_right_kernel_agrees_at_float64_and_triton_is_left_as_it_was(dtype):
    before = triton.JITFunction.run, tl.load, tl.tensor.__add__, tl.reduce
    report = compare(reference, kernel(), X.to(dtype))
    assert (report.verdict, report.judged_at) == ("agree", "float64")
    assert before == (triton.JITFunction.run, tl.load, tl.tensor.__add__, tl.reduce)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause", "text"),
    [
        ("scale", "scale", "1.0001"),
        ("mask", "out_of_bounds", "inside ="),
        ("grid", "unwritten", "len(x)"),
    ],
)
def test_a_fault_gets_its_cause_and_its_line(fault, cause, text):
    report = compare(reference, kernel(fault), X.bfloat16())
    assert (report.verdict, report.findings[0].cause) == ("differ", cause)
    assert text in "".join(report.origin.right.source)


@pytest.mark.slow
def test_a_mask_that_the_example_leaves_idle_is_tried():
    x = torch.randn(3, 32)
    assert compare(reference, kernel(), x).untested == []
    assert compare(reference, kernel("mask"), x).counterexample[0].value.shape == (3, 24)


@triton.jit
def centre(source, target, row_stride, step, width, divisor):
    columns = tl.arange(0, 32)
    x = tl.load(source + tl.program_id(0) * row_stride + columns * step, columns < width, 0.0)
    tl.store(target + tl.program_id(0) * width + columns, x - x.sum(0) / divisor, columns < width)


def centring(fault):
    def launch(x, fault):
        (rows, width), y = x.shape, x.new_empty(x.shape)
        row_stride = width if fault == "row stride" else x.stride(0)
        step = 1 if fault == "step" else x.stride(1)
        with torch.cuda.device(x.device.index):
            rows = {"grid": rows // 4 * 4, "pairs": rows // 2 * 2}.get(fault, rows)
            centre[(rows,)](x, y, row_stride, step, width, 32 if fault == "divisor" else width)
        return y

    class Centre(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: launch(x, fault))
        backward = staticmethod(lambda ctx, g: launch(g, "divisor" * (fault == "backward")))

    return Centre.apply


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "variation"),
    [
        ("backward", "axes of 24 in place of 32"),
        ("grid", "axes of 6 in place of 4"),
        ("pairs", "axes of 3 in place of 4"),
        ("row stride", "gaps between rows"),
        ("step", "a strided last axis"),
    ],
)
def test_a_fault_that_a_round_and_contiguous_example_hides(fault, variation):
    x, sides = torch.randn(4, 32), {"frameworks": ("torch", "torch")}
    pair = lambda x: x - x.mean(1, keepdim=True), centring(fault)
    report = parity.compare(*pair, x, **sides)
    assert report.verdict == "differ"
    assert variation in report.notes[0]
    assert parity.compare(*pair, x, explore=False, **sides).ok
    assert not parity.compare(*pair, *report.counterexample, explore=False, **sides).ok


def test_a_variation_that_breaks_what_the_inputs_mean_is_no_fault():
    shares = torch.arange(96.0).reshape(3, 32) % 32 * 2 / 1024 + 1 / 1024
    report = compare(lambda x: x - 1 / x.shape[1], centring(""), shares)
    assert report.ok
    assert "axes of 24 in place of 32" in report.untested[0]


@triton.jit
def total(source, target, width):
    sums = tl.zeros([8], tl.float32)
    for start in range(0, width, 8):
        sums += tl.load(source + start + tl.arange(0, 8), start + tl.arange(0, 8) < width, 0.0)
    tl.store(target, sums.sum(0))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "count"), [(7, 1), (9, 0)])
def test_a_loop_that_never_repeats_is_untested(width, count):
    def run(x):
        total[(1,)](x, result := x.new_empty(()), len(x))
        return result

    report = compare(torch.sum, run, X[0, :width])
    assert report.ok
    assert sum("test_kernels.py:" in x and "never repeats" in x for x in report.untested) == count


@pytest.mark.parametrize(("reads_strides", "verdict"), [(True, "agree"), (False, "differ")])
def test_code_that_is_not_widened_gets_a_strided_upstream_gradient(reads_strides, verdict):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert x.data_ptr() % 4 == 0
            return (2 * x).float()

        @staticmethod
        def backward(ctx, upstream):
            return 2 * (upstream if reads_strides else upstream.as_strided(upstream.shape, (1,)))

    report = parity.compare(lambda x: 2 * x, Double.apply, X[0], frameworks=("torch", "torch"))
    assert report.verdict == verdict


@pytest.mark.slow
def test_a_wrapper_may_count_the_processors_but_ask_no_more():
    def asking(name):
        return lambda x: getattr(torch.cuda.get_device_properties(x.device), name) and kernel()(x)

    assert compare(reference, asking("multi_processor_count"), X).ok
    report = compare(reference, asking("major"), X)
    assert report.verdict == "inconclusive"
    assert "`major` at test_kernels.py" in report.notes[0]


@pytest.mark.slow
def test_a_finding_says_which_rows_fail():
    assert "24 of 120 elements fail: rows 4 only" in str(compare(reference, kernel("grid"), X))


def test_the_cast_that_costs_the_digits_is_named():
    report = compare(reference, kernel("cast"), X.half())
    line = int(report.hints[0].partition("test_kernels.py:")[2].split(")")[0].split(".")[0])
    assert report.verdict == "precision"
    assert "x + 64" in linecache.getline(__file__, line)


def test_what_needs_a_gpu_is_never_agreed():
    def asserting(x):
        assert x.is_cuda

    for fn, words in (kernel("assembly"), "inline assembly"), (asserting, "AssertionError"):
        report = compare(reference, fn, X)
        assert report.verdict == "inconclusive"
        assert words in report.notes[0]
        assert "test_kernels.py:" in report.notes[0]


@triton.jit
def combine(gate, value, later_gate, later_value):
    return gate * later_gate, value * later_gate + later_value


@triton.autotune([triton.Config({"SIZE": 8}), triton.Config({"SIZE": 8}, num_warps=2)], [])
@triton.jit
def assorted(source, scanned, places, top, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    x = tl.load(source + at)
    _, states = tl.associative_scan((tl.exp2(-x * x * 1.44269504), x), 0, combine)
    tl.store(scanned + at, tl.where(at > 1 and at < 6, states, 0.0))
    tl.store(places, tl.argmax(x, 0))
    tl.atomic_max(top + at % 2, x)


def test_scans_atomics_and_autotuning():
    def run(x):
        results = torch.empty_like(x), torch.empty((), dtype=torch.int32), x.new_full((2,), -9)
        assorted[(1,)](x, *results)
        return results

    def plain(x):
        states = [x[0]]
        for value in x[1:]:
            states.append((-value * value).exp() * states[-1] + value)
        kept = (torch.arange(8) > 1) & (torch.arange(8) < 6)
        return torch.stack(states) * kept, x.argmax(), x.view(4, 2).amax(0)

    report = compare(plain, run, X[0, :8])
    assert (report.verdict, report.judged_at, assorted.cache) == ("agree", "float64", {})


@triton.jit
def by_block_pointer(source, target, rows):
    x = tl.load(
        tl.make_block_ptr(source, (rows, 8), (8, 1), (0, 0), (4, 8), (1, 0)), boundary_check=(0,)
    )
    tl.store(
        tl.make_block_ptr(target, (rows, 8), (8, 1), (0, 0), (4, 8), (1, 0)),
        tl.exp(x),
        boundary_check=(0,),
    )


@triton.jit
def by_descriptor(source, target, rows):
    x = tl.make_tensor_descriptor(source, [rows, 8], [8, 1], [4, 8]).load([0, 0])
    tl.make_tensor_descriptor(target, [rows, 8], [8, 1], [4, 8]).store([0, 0], tl.exp(x))


HAS_BLOCK_POINTERS = Version(triton.__version__) < Version("3.9")


@pytest.mark.slow
@pytest.mark.parametrize("blocked", [by_descriptor] + [by_block_pointer] * HAS_BLOCK_POINTERS)
@pytest.mark.parametrize(("rows", "verdict"), [(3, "agree"), (2, "differ")])
def test_a_block_that_overhangs_its_tensor(blocked, rows, verdict):
    def run(x):
        blocked[(1,)](x, result := torch.empty_like(x), rows)
        return result

    report = compare(torch.exp, run, torch.randn(3, 8), explore=False)
    assert (report.verdict, report.judged_at) == (verdict, "float64"), report


def test_a_kernel_with_a_backward_pass():
    from experiments.kernel_study._flash import FlashAttention

    q, k, v = torch.randn(3, 1, 1, 35, 16).bfloat16()
    report = parity.check_gradients(FlashAttention.apply, q, k, v)
    assert (report.verdict, report.judged_at) == ("agree", "float64")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "agree"), (1.0001, "differ")])
def test_pallas_with_a_partial_last_block(factor, verdict):
    def body(source, target):
        x = source[...].astype(jnp.float32)
        target[...] = factor * jnp.sin(x) + jax.lax.div(pallas.program_id(0), 100)

    def port(x):
        block, out = (
            pallas.BlockSpec((2, 24), lambda i: (i, 0)),
            jax.ShapeDtypeStruct(x.shape, "f4"),
        )
        call = pallas.pallas_call(body, out, grid=(3,), in_specs=[block], out_specs=block)
        return call(x).astype(x.dtype)

    report = parity.compare(torch.sin, port, parity.Constant(X.bfloat16()))
    assert (report.verdict, report.judged_at) == (verdict, "float64")
    assert report.ok or "factor * jnp.sin" in "".join(report.origin.right.source)
