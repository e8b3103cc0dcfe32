"""The distributions of initial weights."""

import numpy as np
import pytest
import torch
from flax import nnx
from jax.nn import initializers

import parity
from parity._training.distributions import chance_of

X = np.random.default_rng(0).normal(size=(2, 32, 5, 5)).astype("f4")
RNGS = nnx.Rngs(0)


@pytest.mark.parametrize(
    ("original", "port", "x"),
    [
        (torch.nn.Linear(32, 64), nnx.Linear(32, 64, rngs=RNGS), X[..., 0, 0]),
        (torch.nn.Conv2d(32, 8, 3), nnx.Conv(32, 8, (3, 3), padding="VALID", rngs=RNGS), X),
        (torch.nn.Embedding(40, 16), nnx.Embed(40, 16, rngs=RNGS), np.arange(4)),
    ],
)
def test_flaxs_defaults_are_not_torchs(original, port, x):
    report = parity.compare_initialization(original, port, x)
    assert {finding.where for finding in report.findings} == set(original.state_dict())


def test_the_hint_gives_an_initializer_that_matches():
    original, x = torch.nn.Linear(32, 64, bias=False), X[..., 0, 0]
    hint = parity.compare_initialization(
        original, nnx.Linear(32, 64, use_bias=False, rngs=RNGS), x
    ).hints[0]
    kernel_init = eval(hint.split("`")[1], {"initializers": initializers})
    port = nnx.Linear(32, 64, use_bias=False, kernel_init=kernel_init, rngs=RNGS)
    assert parity.compare_initialization(original, port, x).ok


def test_small_weights_are_untested_and_others_can_be_ignored():
    models = [torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.LayerNorm(8)) for _ in range(2)]
    report = parity.compare_initialization(*models, X[..., 0, 0])
    assert report.ok
    assert report.untested[0].startswith("0.bias are")
    torch.nn.init.zeros_(models[1][1].weight)
    assert parity.compare_initialization(*models, X[..., 0, 0]).findings[0].where == "1.weight"
    accept = parity.Accept(ignore=["1.weight"])
    assert parity.compare_initialization(*models, X[..., 0, 0], accept=accept).ok


def test_the_chances_are_not_too_small_for_arrays_that_match():
    rng = np.random.default_rng(0)
    chances = [chance_of(*rng.normal(size=(2, 200)), rng) for _ in range(300)]
    assert chance_of(np.arange(9.0), np.append(np.arange(8.0), np.nan), rng) == 0
    assert np.mean(np.less(chances, 0.02)) < 3 * 0.02
