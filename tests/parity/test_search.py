import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import parity

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


@pytest.mark.parametrize(
    ("original", "port", "most_elements"),
    [
        (torch.abs, jnp.abs, 1),
        (lambda x: x.max(-1).values, lambda x: x.max(-1), 2),
        (lambda x: x.softmax(-1), lambda x: jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True), 1),
        (lambda x: x.sum(1), lambda x: x.sum(1, keepdims=True).squeeze(), 1),
    ],
    ids=["zeros", "ties", "extremes", "an axis of size 1"],
)
def test_a_hidden_mismatch_is_found_shrunk_saved_and_replayed(
    original, port, most_elements, tmp_path
):
    assert parity.compare(original, port, X).ok
    report = parity.search(original, port, X)
    assert not report.ok
    assert report.counterexample[0].size <= most_elements
    parity.save_inputs(tmp_path / "case.npz", *report.counterexample)
    replayed = parity.compare(original, port, *parity.load_inputs(tmp_path / "case.npz"))
    assert replayed.findings == report.findings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("original", "port", "args"),
    [
        (lambda x, w: (x @ w).tanh(), lambda x, w: jnp.tanh(x @ w), (X, X.T)),
        (lambda x: x.log_softmax(-1), jax.nn.log_softmax, (X,)),
        (torch.sigmoid, jax.nn.sigmoid, (X,)),
    ],
    ids=["layer", "log softmax", "sigmoid"],
)
def test_a_right_port_survives(original, port, args):
    report = parity.search(original, port, *args)
    report.raise_if_failed()
    assert report.counterexample is None


def test_shared_axes_shrink_together():
    report = parity.search(lambda x, w: (x @ w).abs(), lambda x, w: abs(x @ w), X, X.T[:, :3])
    assert [array.shape for array in report.counterexample] == [(1, 1), (1, 1)]
