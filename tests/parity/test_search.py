import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import parity

X = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)


@pytest.mark.slow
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


@pytest.mark.slow
def test_shared_axes_shrink_together():
    report = parity.search(lambda x, w: (x @ w).abs(), lambda x, w: abs(x @ w), X, X.T[:, :3])
    assert [array.shape for array in report.counterexample] == [(1, 1), (1, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("labels", [[1, 2, 3, 0], [5, 4, 4, 5]])
def test_labels_stay_valid_while_their_axis_shrinks(labels):
    def original(logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    port = optax.softmax_cross_entropy_with_integer_labels
    parity.search(original, port, X, np.array(labels), trials=30).raise_if_failed()
    report = parity.search(
        lambda x, y: original(x.abs(), y), lambda x, y: port(abs(x), y), X, np.array(labels)
    )
    logits, labels = report.counterexample
    assert logits.size <= 2
    assert labels.max() < logits.shape[1]


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e3, 1e8])
def test_rounding_noise_around_0_is_not_called_unstable(scale):
    """The softmax is saturated, so q and k have a gradient of 0. A fused kernel gives noise there."""

    def original(*qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*heads_first, is_causal=True).transpose(1, 2)

    qkv = (scale * np.random.default_rng(0).normal(size=(3, 2, 4, 2, 8))).astype(np.float32)
    port = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    parity.compare(original, port, *qkv).raise_if_failed()


def test_a_search_takes_any_two_frameworks():
    report = parity.search(
        torch.round, lambda x: np.floor(x + 0.5), X, frameworks=("torch", "numpy")
    )
    assert report.counterexample[0].item() % 1 == 0.5


def test_a_length_that_the_code_has_built_in_is_not_cut():
    pair = lambda x: x @ torch.ones(6), lambda x: x.sum(-1)
    parity.search(*pair, X, trials=6).raise_if_failed()
