"""Right code whose gradients are rounding noise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import parity


def attend(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def test_a_saturated_softmax_agrees_and_still_shows_a_wrong_gradient():
    q, k, v = 12 * np.random.default_rng(5).normal(size=(3, 4, 4)).astype("float32")
    assert parity.compare(attend, lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v, q, k, v).ok

    def stopped(q, k, v):
        return jax.nn.softmax(jax.lax.stop_gradient(q) @ k.mT) @ v

    assert parity.compare(attend, stopped, q, k, v).verdict == "differ"


def test_a_saturated_tanh_is_no_loss_of_precision():
    x = (np.random.default_rng(0).normal(size=(8, 16)) + 12).astype("float32")
    assert parity.compare(torch.tanh, jnp.tanh, x).ok


@pytest.mark.slow
def test_outliers_do_not_fail_right_attention():
    def fused(x):
        return torch.nn.functional.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3).transpose(
            1, 2
        )

    x = np.random.default_rng(0).normal(size=(1, 8, 1, 4))
    assert parity.search(fused, lambda x: jax.nn.dot_product_attention(x, x, x), x, trials=20).ok
