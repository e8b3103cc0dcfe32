import contextlib
import dataclasses
import weakref
from functools import partial

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import parity

either_way = pytest.mark.parametrize("jit", [False, True], ids=["eager", "jit"])


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@either_way
def test_pytrees_integers_strides_and_results_without_a_gradient(jit):
    def compute(xp, stop, batch, *, w):
        scores = batch["x"][batch["rows"]] @ w
        return {"y": (scores, None), "best": scores.argmax(), "size": stop(scores.sum())}

    x, w = leaf(3, 10), leaf(1)
    batch = {"x": x.T[::2], "rows": torch.tensor([4, 0])}
    found = parity.as_torch(partial(compute, jnp, jax.lax.stop_gradient), jit=jit)(
        batch, w=w.expand(3, 2)
    )
    expected = compute(torch, torch.detach, batch, w=w.expand(3, 2))
    assert_close(found, expected, check_dtype=False)
    assert not found["size"].requires_grad
    assert_close(
        *(torch.autograd.grad(out["y"][0].square().sum(), (x, w)) for out in (found, expected))
    )


def test_plain_values_pass_both_ways_and_may_be_static():
    power = jax.jit(lambda x, n, name: x ** (n + len(name)), static_argnums=(1, 2))
    x = leaf(3)
    assert_close(torch.autograd.grad(parity.as_torch(power)(x, 1, "a").sum(), x)[0], 2 * x)
    assert parity.as_torch(lambda x: (x, "name", 2))(x)[1:] == ("name", 2)


@either_way
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64], ids=str)
@pytest.mark.parametrize("size", [0, 5])
def test_dtypes_and_gradients_are_torchs_own(jit, dtype, size):
    x, seed = leaf(size, dtype=dtype), torch.randn(size, dtype=dtype)
    found, expected = parity.as_torch(lambda x: x * x, jit=jit)(x.conj()), x.conj() * x.conj()
    assert_close(*((y, torch.autograd.grad(y, x, seed)) for y in (found, expected)))


@either_way
def test_an_unused_result_lets_no_nan_through(jit):
    x = torch.zeros(2, requires_grad=True)
    parity.as_torch(lambda x: (x.sum(), jnp.sqrt(x)), jit=jit)(x)[0].backward()
    assert x.grad.tolist() == [1, 1]


@either_way
def test_a_write_to_an_argument_before_the_backward_pass_is_noticed(jit):
    y = parity.as_torch(jnp.sin, jit=jit)(x := leaf(4) * 1)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@either_way
def test_a_result_that_the_backward_pass_does_not_need_may_be_written_to(jit):
    x = leaf(4)
    one, other = parity.as_torch(lambda x: (jnp.sin(x),) * 2, jit=jit)(x)
    (one.mul_(2) + other).sum().backward()
    assert_close(x.grad, 3 * x.cos())


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_array_that_the_function_holds_is_not_handed_out(requires_grad):
    weights = jnp.ones(4)
    parity.as_torch(lambda x: (x * weights, weights))(torch.ones(4, requires_grad=requires_grad))[
        1
    ].zero_()
    assert weights.tolist() == [1] * 4


def test_a_donated_argument_keeps_its_values():
    x = torch.ones(1 << 12)
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
        parity.as_torch(jax.jit(lambda x, n: x + n, donate_argnums=0))(x, 1)
    assert x.eq(1).all()


@either_way
def test_the_residuals_are_freed_with_the_graph(jit):
    x, fn = leaf(7, 11), parity.as_torch(lambda x: jnp.sin(2 * x).sum(), jit=jit)

    def count():
        (jnp.ones(1) + 1).block_until_ready()  # JAX frees buffers at its next call
        return sum(array.shape == (7, 11) for array in jax.live_arrays())

    loss = fn(x)
    loss.backward(retain_graph=True)
    assert count() > 0
    loss.backward()
    x.grad = None
    assert count() == 0
    unused = weakref.ref(fn(x))
    assert (unused(), count()) == (None, 0)


@pytest.mark.slow
def test_higher_derivatives_forward_mode_and_torch_func(x64):
    def compute(xp, x, w):
        return xp.tanh(x @ w) ** 2, w.sum() ** 2

    x, w = leaf(3, dtype=torch.float64), leaf(3, 2, dtype=torch.float64)
    bridged, native = parity.as_torch(partial(compute, jnp)), partial(compute, torch)

    def penalty(fn):
        (slope,) = torch.autograd.grad(fn(x, w)[0].sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, w))

    def mixed(fn):
        def inner(w):
            return torch.func.grad_and_value(lambda x: sum(y.sum() for y in fn(x, w * x[0] ** 0)))(
                x
            )

        return torch.func.grad(lambda w: sum(y.sum() for y in inner(w)))(w)

    rows, func = torch.randn(4, 3, dtype=torch.float64), torch.func
    for use in [
        penalty,
        mixed,
        lambda fn: func.hessian(lambda x: fn(x, w)[0].sum())(x),
        lambda fn: func.vmap(func.grad(lambda w, x: fn(x, w)[0].sum()), (None, 0))(w, rows),
        lambda fn: torch.autograd.grad(func.vmap(fn, (0, None))(rows, w)[0].sum(), w),
        lambda fn: torch.autograd.grad(checkpoint(fn, x, w, use_reentrant=False)[0].sum(), w),
    ]:
        assert_close(use(bridged), use(native), rtol=1e-12, atol=1e-12)


@pytest.mark.slow
def test_it_works_in_inference_mode_and_under_torch_compile():
    fn, x = parity.as_torch(jnp.sin), leaf(3)
    with torch.inference_mode():
        assert_close(fn(x * 1), x.sin())
    torch.compile(lambda x: fn(x * 2).sum(), backend="aot_eager")(x).backward()
    assert_close(x.grad, 2 * (2 * x).cos())


def test_nothing_is_truncated_to_32_bits():
    fn = parity.as_torch(lambda x: x + 1)
    for wide in torch.ones(2).double(), np.ones(2), torch.tensor([2**31]):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            fn(wide)
    with jax.enable_x64(True):
        y = fn(x := leaf(2, dtype=torch.float64))
    y.sum().backward()
    assert x.grad.dtype == torch.float64


def test_errors_keep_their_messages():
    @jax.custom_vjp
    def fn(x):
        return x * 2

    def backward(*_):
        raise KeyError("in the backward rule")

    fn.defvjp(lambda x: (x * 2, None), backward)
    with pytest.raises(KeyError, match="in the backward rule"):
        parity.as_torch(fn)(leaf(2)).sum().backward()
    with pytest.raises(TypeError, match="returned a Box"):
        parity.as_torch(dataclasses.make_dataclass("Box", ["x"]))(leaf(2))
    with pytest.raises(TypeError, match="pass a JAX function"):
        parity.as_torch(torch.nn.Linear(2, 2))


@pytest.mark.slow
@pytest.mark.parametrize(("slope", "verdict"), [(1, "agree"), (1 + 1e-6, "differ")])
def test_the_harness_sees_through_the_bridge_in_float64(slope, verdict):
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvps(lambda tangent, _, x: slope * tangent * jnp.cos(x))
    fn, x = parity.as_torch(sine), np.linspace(-2, 2, 7, dtype=np.float32)
    checked = parity.check_gradients(fn, x, modes=("reverse", "forward"))
    compared = parity.compare(torch.sin, fn, x, frameworks=("torch", "torch"))
    assert (checked.verdict, compared.verdict, compared.judged_at) == (verdict, verdict, "float64")


MODELS = {
    "nnx": lambda: nnx.Linear(3, 2, rngs=nnx.Rngs(0)),
    "linen": lambda: (linen.Dense(2), linen.Dense(2).init(jax.random.key(0), jnp.ones(3))),
    "equinox": lambda: equinox.nn.Linear(3, 2, key=jax.random.key(0)),
    "function": lambda: (
        lambda p, x: x @ p["w"] + p["b"],
        {"w": jnp.ones((3, 2)), "b": jnp.ones(2)},
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_module_becomes_one_that_torch_trains(kind):
    original, x = torch.nn.Linear(3, 2), torch.randn(3)
    port = parity.copy_weights(original, MODELS[kind](), x)
    module = parity.as_torch(port, jit=kind == "nnx")
    for model in original, module:
        model(x).square().sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(module(x), original(x))
    assert not torch.allclose(parity.as_torch(port)(x), original(x))


@either_way
def test_an_nnx_module_follows_the_mode_keeps_its_statistics_and_repeats_its_dropout(jit):
    rngs, x = nnx.Rngs(0), leaf(16, 3)
    norm = parity.as_torch(nnx.BatchNorm(3, momentum=0.5, rngs=rngs), jit=jit)
    (norm(x) + norm(x)).square().sum().backward()
    assert_close(norm.state_dict()["mean"], 0.75 * x.mean(0))
    assert_close(norm.eval()(norm.mean[None]), torch.zeros(1, 3))

    dropout = parity.as_torch(nnx.Dropout(0.5, rngs=rngs), jit=jit)
    y = checkpoint(dropout, x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), x)[0], 2.0 * (y != 0))
    assert not torch.equal(dropout(x), y)
    assert torch.equal(dropout.eval()(x), x)


def test_a_function_that_is_nondeterministic_gets_no_second_run():
    scales = iter(range(1, 99))
    fn, x = parity.as_torch(lambda x: (x * next(scales)).sum()), leaf(2)
    with pytest.raises(RuntimeError, match="got other results"):
        torch.autograd.grad(fn(x), x, create_graph=True)
    with pytest.raises(RuntimeError, match="got other results"):
        torch.func.grad(fn)(x)
    assert torch.vmap(torch.func.grad(fn))(torch.ones(2, 2)).isnan().all()


def test_a_numpy_argument_may_be_written_to_afterwards():
    x, w = leaf(4), torch.ones(4).numpy()
    y = parity.as_torch(lambda x, w: x * w)(x, w)
    w *= 10
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()


def test_under_jit_flags_are_static():
    fn = parity.as_torch(lambda x, *, twice: x + x if twice else x, jit=True)
    assert [fn(torch.ones(()), twice=twice) for twice in (True, False)] == [2, 1]
