"""A converter is believed, and every gradient is compared through it."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import parity
from tests.helpers.ports import normal

X = normal(6, 5)
ORDER = np.array([3, 0, 5, 1, 4, 2])


def compare(*arguments, **options):
    return parity.compare_modules(*arguments, explore=False, **options)


def original():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))


def skewed(x, error):
    """The same value, whose gradient is too large by this share."""
    return x + error * (x - jax.lax.stop_gradient(x))


def port(wrong=None):
    """It shuffles the hidden units, folds the norm, and holds the last bias as a logarithm."""

    def apply(p, x):
        p = {name: skewed(w, 1e-6 * (name == wrong)) for name, w in p.items()}
        hidden = jnp.tanh((x @ p["both"][:-1] + p["both"][-1]) * p["slope"] + p["shift"])
        return hidden @ p["out"] + jnp.log(p["exp"])

    shapes = {"both": (6, 6), "slope": 6, "shift": 6, "out": (6, 3), "exp": 3}
    return apply, {name: np.ones(shape, "f4") for name, shape in shapes.items()}


def convert(state):
    slope = state["1.weight"] / np.sqrt(state["1.running_var"] + 1e-5)
    return {
        "both": np.concatenate([state["0.weight"].T, state["0.bias"][None]])[:, ORDER],
        "slope": slope[ORDER],
        "shift": (state["1.bias"] - state["1.running_mean"] * slope)[ORDER],
        "out": state["3.weight"].T[ORDER],
        "exp": np.exp(state["3.bias"]),
    }


def test_each_array_names_its_sources_whatever_the_permutation():
    report = compare(original(), port(), X, weights=convert)
    assert (report.verdict, report.judged_at) == ("agree", "float64")
    assert {name: set(source.sources) for name, source in report.weight_map.items()} == {
        "both": {"0.weight", "0.bias"},
        "slope": {"1.weight", "1.running_var"},
        "shift": {"1.weight", "1.bias", "1.running_mean", "1.running_var"},
        "out": {"3.weight"},
        "exp": {"3.bias"},
    }
    assert {"0.weight", "0.bias", "3.weight"} <= {m.where for m in report.measurements}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrong", "where"),
    [("both", "0.weight"), ("slope", "1.weight"), ("shift", "1.bias"), ("exp", "3.bias")],
)
def test_a_gradient_that_is_off_by_a_millionth_differs(wrong, where):
    report = compare(original(), port(wrong), X, weights=convert)
    assert (report.verdict, report.findings[0].where) == ("differ", where)


def minus_one(p, x, error=0.0):
    return jnp.tanh(x * (1 + skewed(p["g"], error))) @ p["w"]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.out = nn.Parameter(torch.rand(5) + 0.5), nn.Linear(5, 5, bias=False)

    def forward(self, x):
        return self.out((x * self.gain).tanh())


def blank():
    return {"g": normal(5) / 4, "w": normal(5, 5)}


@pytest.mark.parametrize(("error", "verdict"), [(0, "agree"), (1e-6, "differ")])
def test_that_holds_for_a_converter_that_rounds_to_float32(error, verdict):
    def rounding(state):
        return {"g": np.float32(state["gain"] - 1), "w": np.float32(state["out.weight"].T)}

    torch.manual_seed(0)
    ported = lambda p, x: minus_one(p, x, error), blank()
    assert compare(Scaled(), ported, X, weights=rounding).verdict == verdict


@pytest.mark.parametrize(("error", "verdict"), [(0, "agree"), (1e-6, "differ")])
@pytest.mark.parametrize("is_partial", [False, True])
def test_and_for_a_port_in_torch(error, verdict, is_partial):
    def to_torch(state):
        return {"gain": state["g"] + 1} | ({} if is_partial else {"out.weight": state["w"].T})

    source = lambda p, x: minus_one(p, x, error), blank()
    options = {"partial_weights" if is_partial else "weights": to_torch}
    assert compare(source, Scaled(), X, **options).verdict == verdict


def test_partial_weights_leaves_the_rest_to_the_search():
    def some(state):
        return {"g": state["gain"] - 1}

    model = Scaled()
    report = compare(model, (minus_one, blank()), X, partial_weights=some)
    assert report.ok
    assert [report.weight_map[name].paired_by for name in "gw"] == ["converter", "execution"]
    _, params = parity.copy_weights(model, (minus_one, blank()), X, partial_weights=some)
    np.testing.assert_allclose(minus_one(params, X), model(torch.tensor(X)).detach(), atol=1e-6)
    left_out = compare(model, (minus_one, blank()), X, weights=some)
    assert (left_out.findings[0].where, left_out.findings[0].cause) == ("w", "unfilled_weight")
    with pytest.raises(ValueError, match="pass only one"):
        compare(model, (minus_one, blank()), X, weights="loaded", partial_weights=some)


def test_partial_weights_needs_no_inputs_if_the_rest_have_their_names():
    model, params = Scaled(), {"g": np.zeros(5, "f4"), "out": {"kernel": np.zeros((5, 5), "f4")}}
    _, copied = parity.copy_weights(
        model, (minus_one, params), partial_weights=lambda state: {"g": state["gain"] - 1}
    )
    np.testing.assert_array_equal(copied["g"], model.gain.detach() - 1)
    np.testing.assert_array_equal(copied["out"]["kernel"], model.out.weight.detach().T)


def test_a_converter_that_rounds_to_16_bits_still_names_each_source():
    def to_bfloat16(state):
        return [state["weight"].T.astype(ml_dtypes.bfloat16)]

    ported = lambda p, x: x @ p[0], [np.zeros((5, 300), ml_dtypes.bfloat16)]
    report = compare(nn.Linear(5, 300, bias=False), ported, X, weights=to_bfloat16)
    assert (report.verdict, report.weight_map["0"].code) == ("precision", "state['weight'].T")
