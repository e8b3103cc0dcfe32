"""Each array goes where the callee computes, and the results come back. JAX may have a GPU or not."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch.testing import assert_close

import parity

pytestmark = pytest.mark.gpu
each_device = pytest.mark.parametrize("device", ["cpu", "cuda"])
each_transform = pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])


@each_device
@pytest.mark.parametrize("jit", [False, True])
def test_results_and_gradients_return_to_the_tensors_devices(device, jit):
    x = torch.randn(9, device=device, requires_grad=True)
    scalar = torch.tensor(2.0, requires_grad=True)  # torch allows one on the CPU
    found = parity.as_torch(lambda x, a: jnp.tanh(a * x), jit=jit)(x[1:], scalar)  # not aligned
    expected = (scalar * x[1:]).tanh()
    assert_close(found, expected)
    upstream = torch.randn(9, device=device)[1:]
    assert_close(*(torch.autograd.grad(y, (x, scalar), upstream) for y in (found, expected)))


@each_device
def test_second_derivatives_do_too(device):
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(parity.as_torch(lambda x: (x**3).sum())(x), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], 6 * x.detach())


@pytest.mark.gpu(count=2)
def test_results_return_to_a_second_gpu():
    x = torch.ones(2, device="cuda:1", requires_grad=True)
    y = parity.as_torch(jnp.multiply)(x, torch.tensor(2.0))
    assert_close((y, *torch.autograd.grad(y.sum(), x)), (2 * x, 2 * x))


@each_device
@pytest.mark.parametrize("jit", [False, True])
def test_a_jax_module_with_dropout_moves_like_any_module(device, jit):
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(4, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    layer = parity.as_torch(module, jit=jit)
    assert all(param.is_cpu for param in layer.parameters())
    y = layer.to(device)(torch.ones(1, 4, device=device))
    y.sum().backward()
    assert 0 < y.count_nonzero() < 64
    assert_close(layer.get_parameter("layers.0.bias").grad, 2.0 * (y[0] != 0))


def test_the_backward_pass_keeps_jaxs_settings_in_cudas_thread():
    seen = []
    identity = jax.custom_vjp(lambda x: x)

    def backward(_, upstream):
        seen.append(jax.default_matmul_precision.value)
        return (upstream,)

    identity.defvjp(lambda x: (x, None), backward)
    with jax.default_matmul_precision("bfloat16"):
        parity.as_torch(identity)(torch.ones(2, device="cuda", requires_grad=True)).sum().backward()
    assert seen == ["bfloat16"]


@each_device
@each_transform
@pytest.mark.parametrize("rows", [3, 8192])
def test_a_torch_module_computes_on_its_own_device(device, transform, rows):
    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).eval()
    x = torch.randn(rows, 4)
    apply, params = parity.as_jax(copy.deepcopy(module).to(device))
    given = jnp.asarray(x.numpy())
    grads = transform(jax.grad(lambda params, x: jnp.mean(apply(params, x) ** 2)))(params, given)
    module(x).square().mean().backward()
    for name, param in module.named_parameters():
        np.testing.assert_allclose(grads[name], param.grad, atol=1e-5)
        assert grads[name].devices() == given.devices()


@each_device
@each_transform
def test_a_function_computes_where_its_weights_are(device, transform):
    layer = torch.nn.Linear(4, 1).to(device)
    slope = transform(jax.grad(parity.as_jax(lambda x: layer(x).sum())))(jnp.ones(4))
    np.testing.assert_allclose(slope, layer.weight.numpy(force=True)[0], atol=1e-6)


def test_an_eager_residual_serves_under_jit():
    y, pull = jax.vjp(parity.as_jax(torch.tanh), jnp.ones(3))
    np.testing.assert_allclose(jax.jit(lambda pull, y: pull(y))(pull, y)[0], y * (1 - y**2), 1e-5)


@each_device
def test_a_recomputed_dropout_has_the_same_mask(device):
    apply, params = parity.as_jax(
        torch.nn.Sequential(torch.nn.PReLU(), torch.nn.Dropout()).to(device)
    )

    @jax.jit
    def both(x):
        y, pull = jax.vjp(jax.vmap(lambda row: apply(params, row)), x)
        return y, pull(jnp.ones_like(y))[0]

    y, slope = both(jnp.ones((8, 16)))
    assert 0 < np.count_nonzero(y) < y.size
    np.testing.assert_array_equal(slope, y)


def test_neither_framework_reads_a_result_before_the_others_stream_has_written_it():
    x = torch.randn(2048, 2048, device="cuda") / 45

    def cube(x):
        return x @ x @ x

    in_torch, in_jax = (
        parity.as_torch(cube, jit=True),
        jax.jit(lambda x: parity.as_jax(cube)(x + 0) + 0),
    )
    for scale in 1, 2, 3:
        expected = cube(scale * x)
        assert_close(in_torch(cube(scale * x)), cube(expected), atol=1e-3 * scale**9, rtol=0)
        found = in_jax(jnp.asarray(x.numpy(force=True)) * scale)
        np.testing.assert_allclose(found, expected.cpu(), atol=1e-3)
