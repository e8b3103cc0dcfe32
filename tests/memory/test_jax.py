from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jax_impl.memory import NeuralMemory, Port, PortMemory, init_state, memory_scan


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@nnx.jit
def loss_and_gradients(layer, x):
    return nnx.value_and_grad(lambda layer: (layer(x)[0].astype(jnp.float32) ** 2).mean())(layer)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_layer_stays_finite_over_16384_tokens(dtype):
    layer = NeuralMemory(32, heads=2, param_dtype=dtype, rngs=nnx.Rngs(0))
    x = noise(2, 16384, 32)
    x[1] = x[1, 0]  # one token, repeated
    found = loss_and_gradients(layer, jnp.asarray(x, dtype))
    assert all(jnp.isfinite(value).all() for value in jax.tree.leaves(found))


@pytest.mark.slow
def test_the_program_does_not_grow_with_the_length():
    layer = NeuralMemory(8, chunk_size=4, rngs=nnx.Rngs(0))
    short, long = (loss_and_gradients.lower(layer, noise(1, n, 8)).as_text() for n in (40, 400))
    assert short.count("\n") == long.count("\n")


def test_a_donated_state_can_be_carried_through_steps():
    layer = NeuralMemory(8, chunk_size=4, rngs=nnx.Rngs(0))
    x = noise(2, 6, 8)
    step = jax.jit(lambda x, state: layer(x, state), donate_argnums=1)
    state = layer.init_state(2)
    for piece in np.split(x, 2, axis=1):
        y, state = step(piece, state)
    np.testing.assert_allclose(y, jax.jit(lambda x: layer(x)[0])(x)[:, 3:], atol=1e-5)


def test_another_chunk_size_gives_nan_under_jit():
    x = noise(1, 3, 2)
    scan = jax.jit(
        partial(memory_scan, x, x, x, lr=0.1, momentum=0, decay=0), static_argnames="chunk_size"
    )
    _, state = scan(init_state([noise(1, 2, 2)]), chunk_size=2)
    assert np.isnan(scan(state, chunk_size=4)[0]).all()


@pytest.mark.slow
def test_outer_training_widens_the_gap_that_the_write_makes():
    memory = PortMemory({"a": Port(16)}, 16, rngs=nnx.Rngs(0))
    observed = {"a": np.ones((16, 9))}
    optimizer = nnx.Optimizer(memory, optax.adam(0.02), wrt=nnx.Param)

    @nnx.jit
    def step(memory, optimizer, x):
        out = memory({"a": x}, observed)
        optimizer.update(memory, nnx.grad(lambda memory: memory({"a": x}, observed).loss)(memory))
        return out.before - out.after

    gaps = [step(memory, optimizer, noise(16, 9, 16, seed=seed)) for seed in range(100)]
    assert gaps[-1] > 3 * gaps[0] > 0
