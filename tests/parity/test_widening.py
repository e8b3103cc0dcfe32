"""A cast, a rounded table or an opaque kernel neither raises a false alarm nor hides a fault."""

import functools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import parity
from parity._frameworks import jax_internals

X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
W = np.random.default_rng(1).normal(size=(8, 8)).astype(np.float32)
TABLE = np.sin(np.arange(1, 9) * 0.37)
BFLOAT16 = parity.Accept(precision="bfloat16")
NARROW = ["float32", "float16", "bfloat16"]


def torch_block(x, w, casts=(None,) * 3):
    steps = [
        lambda x: functional.layer_norm(x, (8,)),
        lambda x: 0.3 * x @ w.to(x.dtype),
        functional.gelu,
    ]
    for step, cast in zip(steps, casts, strict=True):
        x = step(x.to(getattr(torch, cast)) if cast else x)
    return x.to(w.dtype)


def jax_block(x, w, casts=(None,) * 3, fault=None):
    steps = [
        lambda x: jax.nn.standardize(x, epsilon=1e-6 if fault == "epsilon" else 1e-5),
        lambda x: (0.3 + (1e-9 if fault == "scale" else 0)) * x @ w.astype(x.dtype),
        lambda x: jax.nn.gelu(x, approximate=fault == "gelu"),
    ]
    for step, cast in zip(steps, casts, strict=True):
        x = step(x.astype(cast) if cast else x)
    return (jax.lax.stop_gradient(x) if fault == "cut" else x).astype(w.dtype)


some_casts = st.tuples(*3 * [st.sampled_from([None, *NARROW])])


@pytest.mark.slow
@settings(max_examples=15)
@given(
    some_casts,
    some_casts,
    st.sampled_from(["epsilon", "scale", "gelu", "cut"]),
    st.sampled_from([np.float64, np.float32, ml_dtypes.bfloat16]),
    st.sampled_from([None, BFLOAT16]),
)
def test_no_cast_makes_a_wrong_port_agree(ours, theirs, fault, dtype, accept):
    report = parity.compare(
        functools.partial(torch_block, casts=ours),
        functools.partial(jax_block, casts=theirs, fault=fault),
        X.astype(dtype),
        W.astype(dtype),
        accept=accept,
    )
    assert (report.verdict, report.judged_at) == ("differ", "float64")


@pytest.mark.slow
@settings(max_examples=8)
@given(some_casts, some_casts)
def test_no_cast_makes_a_right_port_differ(ours, theirs):
    report = parity.compare(
        functools.partial(torch_block, casts=ours), functools.partial(jax_block, casts=theirs), X, W
    )
    assert report.verdict in ("agree", "precision")
    assert report.worst.error < 1e-13


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("side", ["torch", "jax"])
def test_a_stray_cast_is_named_and_can_be_accepted(side, dtype):
    ours = (lambda x: x.bfloat16().sin().to(x.dtype)) if side == "torch" else torch.sin
    theirs = (lambda x: jnp.sin(x.astype("bfloat16")).astype(x.dtype)) if side == "jax" else jnp.sin
    report = parity.compare(ours, theirs, X.astype(dtype))
    assert (report.verdict, report.judged_at) == ("precision", "float64")
    assert f"{side} narrows to bfloat16 (a cast at test_widening.py:" in report.hints[0]
    assert parity.compare(ours, theirs, X.astype(dtype), accept=BFLOAT16).ok


@pytest.mark.slow
def test_casts_are_widened_inside_jit_scan_and_a_custom_backward_pass():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.half() * torch.tensor(0.1, dtype=torch.bfloat16)

        @staticmethod
        def backward(ctx, upstream):
            return upstream.half() * torch.tensor(0.1, dtype=torch.bfloat16)

    def port(x, factor):
        def step(_, row):
            return None, row.astype(jnp.float16) * jnp.bfloat16(factor)

        return jax.jit(lambda x: jax.lax.scan(step, None, x)[1])(x)

    right = parity.compare(Scale.apply, lambda x: port(x, 0.1), X, accept=BFLOAT16)
    assert (right.verdict, right.judged_at) == ("agree", "float64")
    assert parity.compare(Scale.apply, lambda x: port(x, 0.1 + 1e-9), X).verdict == "differ"


def test_integers_and_captured_weights_are_widened_too():
    weight, in_jax = torch.tensor(W), jnp.asarray(W)

    def port(x, fault=0.0):
        return x @ jnp.tanh(in_jax * 0.3) + (1 + fault) * jnp.sqrt(jnp.arange(8, dtype=jnp.int32))

    def original(x):
        return x @ (weight * 0.3).tanh() + torch.arange(8, dtype=torch.int32).sqrt()

    report = parity.compare(original, port, X)
    assert (report.verdict, report.judged_at) == ("agree", "float64")
    assert parity.compare(original, lambda x: port(x, 1e-9), X).verdict == "differ"


def test_a_write_in_place_to_a_narrow_buffer_keeps_its_digits_and_its_aliases():
    buffer = torch.zeros(2, 4, 8, dtype=torch.bfloat16)
    row = buffer[1]

    def original(x):
        buffer[1].copy_(x.detach())
        torch.mul(row, 3, out=buffer[0])
        return buffer.sum(0) * x

    def port(x, factor):
        return factor * jax.lax.stop_gradient(x) * x

    report = parity.compare(original, lambda x: port(x, 4), X, accept=BFLOAT16)
    assert (report.verdict, report.judged_at) == ("agree", "float64")
    assert parity.compare(original, lambda x: port(x, 4 + 1e-8), X).verdict == "differ"
    assert buffer.dtype == torch.bfloat16


@torch.library.custom_op("gradtwin_tests::norm", mutates_args=())
def custom_norm(x: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x.float(), (8,)).to(x.dtype) * x


@pytest.mark.parametrize(("eps", "verdict"), [(1e-5, "agree"), (1.0001e-5, "differ")])
def test_a_custom_operator_written_in_torch_is_widened_inside(eps, verdict):
    report = parity.compare(
        custom_norm, lambda x: jax.nn.standardize(x, epsilon=eps) * x, parity.Constant(X)
    )
    assert (report.verdict, report.judged_at) == (verdict, "float64")


@pytest.mark.slow
@pytest.mark.parametrize("holder", ["torch", "jax", "jit"])
def test_a_float32_table_is_allowed_for_downstream_of_it_alone(holder):
    short = TABLE.astype(np.float32)

    def original(x):
        return (x * torch.tensor(short if holder == "torch" else TABLE)).sin(), x.exp()

    def port(x, before=0.0, beside=0.0):
        table = TABLE if holder == "torch" else short
        return jnp.sin((1 + before) * x * table), (1 + beside) * jnp.exp(x)

    def verdict(**faults):
        fn = functools.partial(port, **faults)
        return parity.compare(original, jax.jit(fn) if holder == "jit" else fn, X.astype(float))

    assert verdict().ok
    assert "rounded to float32 beforehand (a table of shape [8]" in str(verdict())
    assert verdict(before=1e-5).verdict == "differ"
    assert [finding.where for finding in verdict(beside=1e-10).findings] == ["output[1]"]


def test_a_table_that_both_sides_hold_excuses_nothing():
    short = TABLE.astype(np.float32)
    report = parity.compare(lambda x: x * torch.tensor(short), lambda x: x * short * (1 + 1e-9), X)
    assert report.verdict == "differ"


def test_a_bfloat16_table_is_never_agree():
    short = jnp.asarray(TABLE, jnp.bfloat16)
    report = parity.compare(lambda x: x * torch.tensor(TABLE), lambda x: x * short, X.astype(float))
    assert (report.verdict, report.judged_at) == ("precision", "bfloat16")


def half_only(x):
    assert x.dtype == torch.bfloat16, "this kernel takes bfloat16 alone"
    return functional.gelu(x)


def rounded_gelu(x):
    exact = functional.gelu(torch.tensor(np.asarray(x, float))).numpy()
    return exact.astype(ml_dtypes.bfloat16).astype(x.dtype)


OPAQUE = {
    "refuses other dtypes": ("torch", lambda x: half_only(x.bfloat16()).to(x.dtype)),
    "through NumPy": ("torch", lambda x: torch.from_numpy(rounded_gelu(x.numpy()))),
    "a callback": ("jax", lambda x: jax.pure_callback(rounded_gelu, jax.typeof(x), x)),
    "reduce_precision": ("jax", lambda x: jax.lax.reduce_precision(jax.nn.gelu(x, False), 8, 7)),
    "NumPy itself": ("numpy", rounded_gelu),
}


@pytest.mark.parametrize(("framework", "kernel"), OPAQUE.values(), ids=OPAQUE)
def test_a_half_precision_kernel_that_cannot_be_widened_is_inconclusive(framework, kernel):
    def check(other, **options):
        return parity.compare(
            kernel, other, parity.Constant(X), frameworks=(framework, "torch"), **options
        )

    report = check(lambda x: functional.gelu(x, approximate="tanh"))
    assert (report.verdict, report.judged_at) == ("inconclusive", "bfloat16")
    assert "could not be widened" in str(report)
    assert check(functional.gelu, accept=BFLOAT16).ok
    assert check(functional.silu).verdict == "differ"


def test_the_same_opaque_kernel_on_both_sides_proves_nothing():
    kernel = OPAQUE["refuses other dtypes"][1]
    report = parity.compare(kernel, lambda x: kernel(x * (1 + 1e-9)), X, frameworks=("torch",) * 2)
    assert report.verdict == "inconclusive"


def test_a_kernel_that_takes_float32_is_widened_to_that():
    def kernel(x):
        assert x.element_size() != 8  # as a compiled extension would check
        return functional.gelu(x.bfloat16()).to(x.dtype)

    assert parity.compare(kernel, jax.nn.gelu, X).verdict == "differ"
    report = parity.compare(kernel, lambda x: jax.nn.gelu(x, False), X)
    assert (report.verdict, report.judged_at) == ("precision", "float32")


def test_code_that_reads_a_floats_bits_is_run_as_written():
    report = parity.compare(
        lambda x: x.float().view(torch.int32) >> 23,
        lambda x: jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32) >> 23,
        X,
    )
    assert (report.verdict, report.judged_at) == ("agree", "float32")


@pytest.mark.slow
@pytest.mark.parametrize("lack", [("_MODULE", "jax._src.no_such_module"), ("_HOOKS", ("renamed",))])
def test_without_jaxs_hook_the_report_says_so_and_passes_nothing_wrong(monkeypatch, lack):
    monkeypatch.setattr(jax_internals, *lack)
    monkeypatch.setattr(jax_internals, "_TARGET", jax.make_user_context(None))  # no earlier traces
    assert parity.compare(torch_block, jax_block, X, W).ok
    for cast, fault in [("bfloat16", "gelu"), ("float32", "scale")]:
        port = functools.partial(jax_block, casts=(cast, None, None), fault=fault)
        report = parity.compare(torch_block, port, X, W)
        assert report.verdict == "inconclusive"
        assert f"jax rounds to {cast} in a cast at test_widening.py" in str(report)
        assert "lacks the hook" in str(report)


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_after_a_check_the_functions_give_their_usual_dtypes(error):
    hooks = {name: getattr(jax._src.dtypes, name) for name in jax_internals._HOOKS}
    table = functools.cache(lambda: jnp.arange(8, dtype=jnp.float32))
    mask = functools.cache(lambda: torch.arange(8, dtype=torch.float32))
    inner = jax.jit(lambda x: (x * table()).astype(jnp.bfloat16))

    def port(x):
        table()
        if error and inner(x).dtype == jnp.float64:
            raise error
        return inner(x)

    try:
        parity.compare(lambda x: (x * mask()).bfloat16(), port, X)
    except KeyboardInterrupt:
        assert error is KeyboardInterrupt
    assert (inner(X).dtype, table().dtype, mask().dtype) == (
        jnp.bfloat16,
        jnp.float32,
        torch.float32,
    )
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        assert inner(jnp.asarray(X, float)).dtype == jnp.bfloat16
    assert torch.ones(1).bfloat16().dtype == torch.bfloat16
    assert hooks == {name: getattr(jax._src.dtypes, name) for name in hooks}


@pytest.mark.parametrize("cast", [False, True])
def test_compiled_code_is_really_run_and_stays_compiled(cast):
    def fn(x):
        return (x.float() if cast else x).sin()

    def miscompiling(graph, _):
        return lambda *args: [1.001 * output for output in graph(*args)]

    torch.compiler.reset()
    compiled = torch.compile(fn, backend=miscompiling)
    report = parity.compare(fn, compiled, X, frameworks=("torch", "torch"))
    assert report.verdict == "differ"
    assert not torch.equal(compiled(torch.ones(3)), fn(torch.ones(3)))
    right = torch.compile(fn, backend="aot_eager", fullgraph=True)
    parity.compare(fn, right, X, frameworks=("torch", "torch")).raise_if_failed()


def test_a_float32_module_given_as_a_function_is_widened():
    module = torch.nn.BatchNorm1d(8).eval()
    module.running_var.fill_(3)
    report = parity.compare(module, lambda x: x / (3 + 1e-5) ** 0.5, X)
    assert (report.verdict, report.judged_at) == ("agree", "float64")


def test_compiled_code_with_a_bfloat16_cast_is_inconclusive():
    def fn(x):
        return x.bfloat16().sin()

    pair = fn, torch.compile(fn, backend="aot_eager")
    assert parity.compare(*pair, X, frameworks=("torch", "torch")).verdict == "inconclusive"
    assert parity.compare(*pair, X, frameworks=("torch", "torch"), accept=BFLOAT16).ok


def test_widening_does_not_repair_code_that_never_runs():
    def broken(x, w):
        return x.bfloat16() @ w.half()

    for report in parity.compare(broken, jnp.matmul, X, W), parity.check_gradients(broken, X, W):
        assert [finding.kind for finding in report.findings] == ["exception"]


@pytest.mark.parametrize(("sign", "verdict"), [(1, "agree"), (-1, "differ")])
def test_an_output_that_is_all_rounding_error_is_compared_as_written(sign, verdict):
    report = parity.compare(
        lambda x: x - x.bfloat16().to(x.dtype),
        lambda x: sign * (x - x.astype(jnp.bfloat16).astype(x.dtype)),
        X,
    )
    assert report.verdict == verdict


@pytest.mark.parametrize("length", [16, 512])
@pytest.mark.parametrize("holder", ["torch", "jax"])
def test_a_table_of_sines_has_the_error_of_its_float32_angles(length, holder):
    def table(dtype, base=1e4):
        angles = np.arange(length, dtype=dtype)[:, None] * base ** -np.linspace(
            0, 1, 16, dtype=dtype
        )
        return np.hstack([np.sin(angles), np.cos(angles)])

    def check(base):
        short, exact = table(np.float32), table(float, base)
        ours, theirs = (short, exact) if holder == "torch" else (exact, short)
        return parity.compare(lambda x: x * torch.tensor(ours), lambda x: x * theirs, x)

    x = np.random.default_rng(0).normal(size=(length, 32))
    check(1e4).raise_if_failed()
    assert check(1.001e4).verdict == "differ"
