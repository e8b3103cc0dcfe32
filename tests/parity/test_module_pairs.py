"""Models in any two frameworks, with tied weights, frozen weights and dropout."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import parity

X = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)


def in_torch(eps=1e-5, rate=0.0):
    return nn.Sequential(nn.Linear(8, 8), nn.Dropout(rate), nn.LayerNorm(8, eps))


def in_nnx(eps=1e-5, rate=0.0):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(
        nnx.Linear(8, 8, rngs=rngs),
        nnx.Dropout(rate, rngs=rngs),
        nnx.LayerNorm(8, epsilon=eps, rngs=rngs),
    )


def in_linen(eps=1e-5, rate=0.0):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train=False):
            x = linen.Dropout(rate, name="layers_1")(linen.Dense(8, name="layers_0")(x), not train)
            return linen.LayerNorm(eps, name="layers_2")(x)

    return Net().bind(Net().init(jax.random.key(0), X))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (in_torch, in_torch),
        (in_nnx, in_torch),
        (in_linen, in_torch),
        (in_nnx, in_linen),
        (in_linen, in_nnx),
    ],
)
def test_any_two_models_are_compared(first, second):
    parity.compare_modules(first(), second(), X).raise_if_failed()
    report = parity.compare_modules(first(), second(1e-6), X)
    assert (report.verdict, report.first_divergence[-1]) == ("differ", "2")
    assert "epsilon" in report.hints[0]


def test_a_flax_original_gives_the_weights_and_the_layout():
    original, port = nnx.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0)), nn.Conv2d(3, 4, 3, padding=1)
    before, images = port.weight.clone(), np.ones((1, 5, 6, 3), np.float32)
    assert parity.compare_modules(original, port, images).ok
    assert torch.equal(port.weight, before)
    original.kernel[...] = jnp.full_like(original.kernel[...], jnp.nan)
    assert parity.compare_modules(original, port, images).verdict == "inconclusive"


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "verdict"), [(1, "agree"), (1.001, "differ")])
def test_a_module_is_compared_with_its_compiled_self(factor, verdict):
    def backend(graph, _):
        return lambda *args: [factor * output for output in graph(*args)]

    torch.compiler.reset()
    model = in_torch()
    assert (
        parity.compare_modules(model, torch.compile(model, backend=backend), X).verdict == verdict
    )


@pytest.mark.slow
def test_a_gradient_that_is_truly_0_is_no_loss_of_precision():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.key = nn.Linear(8, 8)

        def forward(self, x):
            return (x @ self.key(x).mT).softmax(-1) @ x

    class Port(nnx.Module):
        def __init__(self):
            self.key = nnx.Linear(8, 8, dtype=jnp.float32, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return jax.nn.softmax(x @ self.key(x).mT) @ x

    for seed in range(4):
        parity.compare_modules(Attention(), Port(), X, seed=seed).raise_if_failed()


@pytest.mark.parametrize("cut", [False, True])
def test_a_shared_submodule_and_a_tied_head_get_the_summed_gradient(cut):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared = self.tokens = nn.Embedding(9, 8)
            self.head = nn.Linear(8, 9, bias=False)
            self.head.weight = self.shared.weight

        def forward(self, ids):
            return self.head(self.tokens(ids).tanh())

    class Port(nnx.Module):
        def __init__(self):
            self.shared = nnx.Embed(9, 8, rngs=nnx.Rngs(0))

        def __call__(self, ids):
            hidden = jnp.tanh(self.shared(ids))
            return self.shared.attend(jax.lax.stop_gradient(hidden) if cut else hidden)

    report = parity.compare_modules(Tied(), Port(), np.arange(6))
    assert [finding.where for finding in report.findings] == (["shared.weight"] if cut else [])


@pytest.mark.parametrize(
    ("share", "verdict", "note"),
    [
        (0, "agree", "its gradient is 0 in jax"),
        (1, "agree", "neither side"),
        (0.5, "differ", "neither side"),
    ],
)
def test_a_frozen_parameters_gradient_may_be_the_true_one_or_0(share, verdict, note):
    class Port(nnx.Linear):
        def __call__(self, x):
            bias = self.bias[...]
            return x @ self.kernel[...] + share * bias + (1 - share) * jax.lax.stop_gradient(bias)

    original = nn.Linear(8, 8)
    original.bias.requires_grad_(False)
    report = parity.compare_modules(original, Port(8, 8, rngs=nnx.Rngs(0)), X)
    assert report.verdict == verdict
    assert note in report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("port", [in_torch, in_nnx, in_linen])
def test_dropout_rates_are_read_from_the_layers(port):
    def check(rate, train):
        return parity.compare_modules(in_torch(rate=0.1), port(rate=rate), X, train=train)

    assert (check(0.1, False).notes, check(0.1, True).verdict) == ([], "agree")
    assert check(0.5, False).ok
    assert "rate of 0.1" in check(0.5, False).notes[0]
    assert check(0.5, True).verdict == "differ"


def test_dropout_in_another_place_differs_in_training():
    port = nn.Sequential(nn.Linear(8, 8), nn.Identity(), nn.LayerNorm(8), nn.Dropout(0.1))
    assert parity.compare_modules(in_torch(rate=0.1), port, X).ok
    assert not parity.compare_modules(in_torch(rate=0.1), port, X, train=True).ok


@pytest.mark.slow
def test_a_bfloat16_model_is_judged_in_float64():
    assert parity.compare_modules(in_torch().bfloat16(), in_nnx(), X.astype(jnp.bfloat16)).ok
    assert not parity.compare_modules(
        in_torch().bfloat16(), in_nnx(1e-6), X.astype(jnp.bfloat16)
    ).ok


@pytest.mark.parametrize("persistent", [False, True])
def test_a_buffer_is_copied_only_if_a_checkpoint_would_hold_it(persistent):
    class Scaled(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.register_buffer("rates", base ** torch.arange(8.0), persistent)

        def forward(self, x):
            return x * self.rates

    assert parity.compare_modules(Scaled(0.3), Scaled(0.3), X).verdict == "agree"
    report = parity.compare_modules(Scaled(0.3), Scaled(0.4), X)
    assert report.verdict == ("agree" if persistent else "differ")
    assert ("own rates held other values" in str(report)) == persistent
