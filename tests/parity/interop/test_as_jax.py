import contextlib
import gc
import signal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import parity
from tests.helpers.ranks import run_on_ranks

either_way = pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
LARGE = 1 << 15


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), dtype)


def assert_same(found, expected, tolerance=1e-5):
    jax.tree.map(
        partial(assert_allclose, rtol=tolerance, atol=tolerance, strict=True), found, expected
    )


@either_way
def test_pytrees_integers_plain_values_and_results_without_a_gradient(transform):
    def compute(batch, *, scale):
        loss = functional.cross_entropy(scale * batch["x"], batch["labels"])
        return loss, {"best": batch["x"].argmax(1), "large": batch["x"].T > 0, "raw": loss.detach()}

    def mirror(batch, *, scale):
        loss = -jax.nn.log_softmax(scale * batch["x"])[jnp.arange(2), batch["labels"]].mean()
        return loss, {"best": batch["x"].argmax(1), "large": batch["x"].T > 0, "raw": loss}

    def differentiate(fn):
        def loss(x, labels):
            return fn({"x": x, "labels": labels}, scale=2.0)

        return transform(jax.value_and_grad(loss, has_aux=True))(normal(2, 3), jnp.array([2, 0]))

    assert_same(differentiate(parity.as_jax(compute)), differentiate(mirror))


@either_way
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.complex64], ids=lambda dtype: dtype.__name__)
@pytest.mark.parametrize("size", [0, 5])
def test_dtypes_and_gradients_are_jaxs_own(transform, dtype, size):
    x = normal(size, dtype=dtype) * (1 + 2j if dtype == jnp.complex64 else 1)

    def square(x):
        return x * x

    def pull(fn):
        return transform(lambda x: (fn(x), jax.vjp(fn, x)[1](x + 1)[0]))(x)

    for found, expected in zip(pull(parity.as_jax(square)), pull(square), strict=True):
        assert found.dtype == dtype
        assert_allclose(np.complex64(found), np.complex64(expected), rtol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, LARGE])
def test_it_composes_with_jaxs_transformations(size):
    bridged, rows = parity.as_jax(lambda x, w: (x * w).sin() * x), normal(6, size)

    def scanned(fn, w):
        return jax.lax.scan(lambda w, x: (fn(x, w), None), w, rows)[0].sum()

    def unrolled(fn, w):
        for row in rows:
            w = fn(row, w)
        return w.sum()

    for use in [
        lambda fn: jax.vmap(jax.grad(lambda x: fn(x, rows[0]).sum()))(rows),
        lambda fn: jax.grad(lambda w: jax.vmap(jax.jit(fn), (0, None))(rows, w).sum())(rows[0]),
        lambda fn: jax.jacrev(lambda w: fn(rows[0], w)[:3])(rows[1]),
        lambda fn: jax.jit(jax.grad(partial(scanned, fn)))(rows[0]),
        lambda fn: jax.jit(jax.grad(partial(unrolled, jax.checkpoint(fn))))(rows[0]),
        lambda fn: jax.jit(jax.grad(partial(unrolled, fn)))(rows[0]),
    ]:
        assert_same(use(bridged), use(lambda x, w: jnp.sin(x * w) * x), 1e-3)


@either_way
def test_a_gradient_costs_one_forward_pass_and_an_unused_result_lets_no_nan_through(transform):
    calls = []
    fn = parity.as_jax(lambda x: (calls.append(1), x.sum(), x.sqrt()))
    step = transform(jax.value_and_grad(lambda x: fn(x)[1]))
    step(jnp.zeros(LARGE))[1].block_until_ready()
    calls.clear()
    assert (step(jnp.zeros(LARGE))[1] == 1).all()
    assert len(calls) == 1


def test_a_result_that_torch_still_holds_may_be_written_to():
    weights = torch.ones(2, 64)
    held = parity.as_jax(lambda: (weights, weights[1], weights.detach()))()
    weights.zero_()
    assert all((array == 1).all() for array in held)


class MutatingBackward(torch.autograd.Function):
    """Twice its input, with a backward pass that writes to all it is given."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        ctx.saved_tensors[0].zero_()
        return grad.mul_(2)


@either_way
@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize(
    "fn", [lambda x: x.mul_(2), MutatingBackward.apply], ids=["forward", "backward"]
)
def test_a_write_in_place_does_not_reach_jax(transform, size, fn):
    x, seed, bridged = jnp.ones(size), jnp.ones(size), parity.as_jax(fn)
    step = transform(lambda x, seed: (bridged(x), jax.vjp(bridged, x)[1](seed)[0]))
    for _ in range(2):
        assert [float(array.mean()) for array in (*step(x, seed), x, seed)] == [2, 2, 1, 1]


def test_the_gradient_has_the_forward_passs_dropout():
    fn, x = parity.as_jax(partial(functional.dropout, p=0.5)), jnp.ones((8, 32))

    def both(x):
        y, pull = jax.vjp(fn, x)
        return y, pull(x)[0], pull(x)[0]

    for y, *gradients in jax.jit(jax.vmap(both))(x), jax.jit(both)(x), both(x):
        assert_same(gradients, [y, y])
        assert len(np.unique(y, axis=0)) == len(y)
    assert jax.jit(lambda x: (fn(x) != fn(x)).any())(x)
    with pytest.raises(NotImplementedError, match="Effects"):  # it would draw another mask
        jax.grad(lambda x: jax.checkpoint(fn)(x).sum())(x)


def test_graphs_that_are_never_used_do_not_pile_up():
    fn = parity.as_jax(lambda x: x.exp().sin())
    for _ in range(20):
        jax.vjp(fn, jnp.ones((5, 13)))
    alive = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == (5, 13)]
    assert len(alive) <= 12


def test_shapes_come_from_zeros_the_meta_device_an_earlier_call_or_the_caller():
    table, x = torch.tensor([1.0, 2.0]), jnp.array([[2.0, 0.0], [0.0, 4.0]])
    assert_same(jax.jit(parity.as_jax(lambda x: x.inverse() * table))(x), np.float32(np.eye(2) / 2))

    def positive(x):
        return x[x > 0] / max(x[x > 0].tolist())

    with pytest.raises(ValueError, match=r"(?s)empty.*pass result_shapes"):
        jax.jit(parity.as_jax(positive))(x)
    (known := parity.as_jax(positive))(x)
    for fn in known, parity.as_jax(positive, result_shapes=jax.ShapeDtypeStruct((2,), "float32")):
        assert jax.jit(fn)(x).tolist() == [0.5, 1]


@pytest.mark.parametrize("fn", [lambda x: x[x > 0], lambda x: x.sum().item()])
def test_a_shape_or_number_from_the_placeholders_is_checked(fn):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="was expected"):
        jax.block_until_ready(jax.jit(parity.as_jax(fn))(jnp.ones(3)))


@either_way
def test_an_exception_keeps_its_message_and_the_next_call_works(transform):
    def fail(grad):
        if grad.sum() > 10:
            raise KeyError("in the backward pass")

    def fn(x):
        if x.sum() < 0:
            raise ValueError("in the forward pass")
        if (y := x * 2).requires_grad:
            y.register_hook(fail)
        return y

    bridged = parity.as_jax(fn)
    step = transform(jax.grad(lambda x, scale: scale * bridged(x).sum()))
    for x, scale, message in (-1, 1, "in the forward pass"), (1, 100, "in the backward pass"):
        with pytest.raises(Exception, match=message):
            step(jnp.full(3, x, float), scale).block_until_ready()
    assert step(jnp.ones(3), 1).tolist() == [2, 2, 2]


def test_what_cannot_be_right_is_refused():
    fn = parity.as_jax(lambda x: x**3)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        jax.grad(jax.grad(fn))(2.0)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(fn, (2.0,), (1.0,))
    for wide in (
        (fn, np.ones(2)),
        (fn, np.array([2**31])),
        (parity.as_jax(torch.Tensor.double), normal(2)),
    ):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            wide[0](wide[1])
    with pytest.raises(TypeError, match=r"output\[1\] is a object"):
        parity.as_jax(lambda x: (x, object()))(normal(2))


@pytest.mark.parametrize(("slope", "verdict"), [(1, "agree"), (1 + 1e-6, "differ")])
def test_the_harness_sees_through_the_bridge_in_float64(slope, verdict):
    fn = parity.as_jax(lambda x: slope * x.sin() + (1 - slope) * x.sin().detach())
    x = np.linspace(-2, 2, 7, dtype=np.float32)
    checked, compared = (
        parity.check_gradients(fn, x, framework="jax"),
        parity.compare(torch.sin, fn, x),
    )
    assert (checked.verdict, compared.verdict, compared.judged_at) == (verdict, verdict, "float64")


@either_way
def test_a_round_trip_does_not_hang(transform):
    x = normal(256, 256) / 16
    fn = parity.as_jax(parity.as_torch(lambda x: jnp.tanh(x @ x).sum(), jit=True))
    expected = jax.grad(lambda x: jnp.tanh((x @ x) @ (x @ x)).sum())(x)
    assert_same(transform(jax.grad(lambda x: fn(x @ x)))(x), expected, 1e-4)


@either_way
def test_a_module_with_tied_and_frozen_weights(transform):
    module = nn.Sequential(nn.Embedding(5, 3), nn.LayerNorm(3), nn.ReLU(True), nn.Linear(3, 5))
    module[3].weight = module[0].weight
    module[1].bias.requires_grad_(False)
    apply, params = parity.as_jax(module)
    module(torch.tensor([1, 4])).square().sum().backward()
    expected = {n: p.grad.numpy() for n, p in module.named_parameters() if p.requires_grad}
    for param in module.parameters():
        param.detach().zero_()

    def loss(params, tokens):
        return (apply(params, tokens) ** 2).sum()

    assert_same(transform(jax.grad(loss))(params, jnp.array([1, 4])), expected)
    with pytest.raises(ValueError, match=r"params lacks '0\.weight'"):
        apply({}, jnp.array([1]))


def test_a_module_that_would_update_its_buffers_is_refused():
    apply, params = parity.as_jax(nn.BatchNorm1d(3))
    with pytest.raises(ValueError, match="updates its buffer"):
        apply(params, normal(8, 3))


@either_way
def test_a_captured_module_updates_its_buffers_once_for_each_call(transform):
    captured, alone, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), normal(8, 3)
    fn = parity.as_jax(lambda x: captured(x))

    def with_a_recomputation(x):
        y, pull = jax.vjp(fn, x)
        return pull(y), pull(x)

    jax.block_until_ready(transform(with_a_recomputation)(x))
    alone(torch.tensor(x.tolist()))
    torch.testing.assert_close(captured.state_dict(), alone.state_dict())


def test_each_step_of_a_differentiated_scan_has_its_own_mask():
    drop = parity.as_jax(partial(functional.dropout, p=0.5))

    def total(x):
        samples = jax.lax.scan(lambda carry, _: (carry, drop(x)), 0, length=6)[1]
        return samples.sum(), samples

    for transform in jax.jit, lambda fn: fn:
        slope, samples = transform(jax.grad(total, has_aux=True))(jnp.ones(64))
        assert len(np.unique(samples, axis=0)) == 6
        assert_same(slope, samples.sum(0))


def test_a_change_of_mode_is_followed_or_refused():
    dropout, x = nn.Dropout(0.5).eval(), jnp.ones(64)
    fn = parity.as_jax(lambda x: dropout(x))
    compiled = jax.jit(lambda x: (fn(x) != fn(x)).any())
    assert (fn(x) == 1).all()
    assert not compiled(x)
    dropout.train()
    assert jax.jit(lambda x: (fn(x) != fn(x)).any())(x)
    with pytest.raises(Exception, match="jit it again"):
        compiled(x).block_until_ready()


def test_a_cotangent_may_be_a_python_number():
    assert jax.vjp(parity.as_jax(lambda x: (x * x).sum()), jnp.ones(2))[1](1.0)[0].tolist() == [
        2,
        2,
    ]


def test_ctrl_c_under_jit_is_no_error_that_a_loop_would_skip():
    def interrupted(x):
        if x[0]:
            raise KeyboardInterrupt
        return x

    def loop():
        for _ in range(100):
            with contextlib.suppress(Exception):
                step(jnp.ones(3)).block_until_ready()

    step, before = (
        jax.jit(parity.as_jax(interrupted)),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    with pytest.raises(KeyboardInterrupt):
        loop()
    signal.signal(signal.SIGINT, before)


def test_a_checkpointed_module_does_not_use_its_old_weights():
    class Checkpointed(nn.Linear):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    apply, params = parity.as_jax(Checkpointed(2, 2))
    with pytest.raises(RuntimeError, match="meta"):
        jax.grad(lambda x: apply(params, x).sum())(jnp.ones((1, 2)))


def on_two_devices(_):
    jax.config.update("jax_num_cpu_devices", 2)
    mesh, rows = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,)), jax.P("data")

    def gradients(fn):
        def mean(w, x):
            return jax.lax.pmean(fn(w, x), "data")

        split = jax.shard_map(mean, mesh=mesh, in_specs=(jax.P(), rows), out_specs=jax.P())
        return jax.jit(jax.grad(split, (0, 1)))(jnp.ones(4), jnp.arange(8.0))

    bridged = parity.as_jax(lambda w, x: (w * x).sum())
    assert_same(gradients(bridged), gradients(lambda w, x: (w * x).sum()))
    sharded = jax.device_put(jnp.arange(8.0), jax.NamedSharding(mesh, rows))
    assert bridged(sharded, sharded) == 140
    drop, ones = parity.as_jax(functional.dropout), jax.device_put(jnp.ones(128), sharded.sharding)
    fn = jax.shard_map(drop, mesh=mesh, in_specs=rows, out_specs=rows)
    slope, y = jax.jit(jax.grad(lambda x: ((y := fn(x)).sum(), y), has_aux=True))(ones)
    assert_same(slope, y)


@pytest.mark.slow
def test_devices_with_batches_of_their_own_add_up_their_gradients():
    run_on_ranks(on_two_devices, 1, join=False)


def test_a_random_draw_on_concrete_values_does_not_become_a_constant():
    fn, x = parity.as_jax(partial(functional.dropout, p=0.5)), jnp.ones(64)
    step = jax.jit(lambda w: w * fn(x))
    assert (step(1) != step(1)).any()


def test_a_function_that_is_nondeterministic_gets_no_gradient():
    scale = torch.ones(())
    pull = jax.vjp(jax.vmap(parity.as_jax(lambda x: x * float(scale))), jnp.ones((6, 2)))[1]
    scale += 0.01
    with pytest.raises(Exception, match="got other results"):
        jax.block_until_ready(pull(jnp.ones((6, 2))))


def test_dropout_in_place_on_a_large_argument_has_one_mask_and_leaves_it_unchanged():
    fn, x = parity.as_jax(partial(functional.dropout, inplace=True)), jnp.ones((6, LARGE))
    for use in jax.vmap(fn), fn:
        y, pull = jax.vjp(use, x)
        assert_same([pull(x)[0], pull(x)[0]], [y, y])
    assert (x == 1).all()


def test_a_mapped_branch_that_is_not_taken_does_no_harm():
    def slopes(fn):
        choose = jax.grad(lambda x: jax.lax.cond(x > 0, fn, jnp.cos, x))
        return jax.vmap(choose)(jnp.array([1.0, -1.0]))

    assert_same(slopes(parity.as_jax(torch.sin)), slopes(jnp.sin))


def test_numpys_int64_tokens_may_be_closed_over_under_jit():
    apply, params = parity.as_jax(nn.Embedding(9, 2))
    grads = jax.jit(jax.grad(lambda params: apply(params, np.array([3, 3])).sum()))(params)
    assert grads["weight"][3].tolist() == [2, 2]
