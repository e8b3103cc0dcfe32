"""Faults that new weights, a converter or a failed pairing could hide."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import parity
from tests.helpers.ports import normal

X = normal(4, 6).astype("float32")


def zeros(**shapes):
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def normed(p, x, gain=lambda g: g, order=lambda y, g, b: y * g + b):
    y = x @ p["w"]
    y = (y - y.mean(-1, keepdims=True)) / jnp.sqrt(y.var(-1, keepdims=True) + 1e-5)
    return order(y, gain(p["g"]), p["b"])


def convert(state):
    return {"w": state["0.weight"].T, "g": state["1.weight"], "b": state["1.bias"]}


def original(*, is_new=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.LayerNorm(6))
    for parameter in () if is_new else model[1].parameters():
        parameter.data.normal_()
    return model


def check(apply, weights, **options):
    return parity.compare_modules(
        original(**options), (apply, zeros(w=(6, 6), g=6, b=6)), X, weights=weights
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.parametrize("cut", [False, True])
def test_the_gradient_of_a_weight_that_the_converter_transforms_is_compared(is_new, cut):
    def gain(g):
        return 1 + 3 * (jax.lax.stop_gradient(g) if cut else g)

    report = check(
        lambda p, x: normed(p, x, gain),
        lambda state: convert(state) | {"g": (state["1.weight"] - 1) / 3},
        is_new=is_new,
    )
    assert report.verdict == ("differ" if cut else "agree")
    assert "along one direction" in str(report)


def test_a_loaded_port_whose_gradients_cannot_be_compared_is_inconclusive():
    model = original(is_new=False)
    params = convert({name: x.numpy() for name, x in model.state_dict().items()})
    port = lambda p, x: normed(p, x, lambda g: 2 * g), params | {"g": params["g"] / 2}
    assert parity.compare_modules(model, port, X, weights="loaded").verdict == "inconclusive"


@pytest.mark.parametrize(
    ("apply", "converter"),
    [
        (lambda p, x: normed(p, x, order=lambda y, g, b: (y + b) * g), convert),
        (lambda p, x: normed(p, x, order=lambda y, g, b: y + b), convert),
        (normed, lambda state: {name: x for name, x in convert(state).items() if name != "b"}),
    ],
    ids=["shift before gain", "gain unused", "bias not converted"],
)
def test_a_fault_that_a_new_norm_hides_is_found(apply, converter):
    assert check(apply, converter).verdict == "differ"


@pytest.mark.parametrize("sign", [1, -1])
def test_new_running_statistics_hide_no_fault(sign):
    def apply(p, x):
        return (x - sign * p["mean"]) / jnp.sqrt(p["var"] + 1e-5)

    model = nn.BatchNorm1d(6, affine=False).eval()
    report = parity.compare_modules(model, (apply, zeros(mean=6, var=6)), X)
    assert report.verdict == ("agree" if sign == 1 else "differ")
    assert not model.running_mean.any()


def test_a_stack_that_is_run_backwards_gets_a_note():
    def apply(p, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, p["w"], reverse=True)[0]

    model = nn.Sequential(*(nn.Linear(6, 6, bias=False) for _ in range(3)))
    assert "in another order" in str(parity.compare_modules(model, (apply, zeros(w=(3, 6, 6))), X))


@pytest.mark.slow
def test_experts_that_torch_runs_on_their_own_rows_pair_with_a_dense_stack():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(6, 4, bias=False)
            self.experts = nn.ModuleList(
                nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 6, bias=False))
                for _ in range(4)
            )

        def forward(self, x):
            share, chosen = self.router(x).softmax(-1).max(-1)
            y = torch.zeros_like(x)
            for index, expert in enumerate(self.experts):
                (rows,) = torch.where(chosen == index)
                y = y.index_add(0, rows, expert(x[rows]) * share[rows, None])
            return y

    def apply(p, x):
        shares = jax.nn.softmax(x @ p["r"])
        shares = jnp.where(shares == shares.max(-1, keepdims=True), shares, 0)
        hidden = jnp.tanh(jnp.einsum("td,edh->teh", x, p["up"]) + p["b"])
        return jnp.einsum("te,ted->td", shares, jnp.einsum("teh,ehd->ted", hidden, p["down"]))

    torch.manual_seed(0)
    port = apply, zeros(r=(6, 4), up=(4, 6, 9), b=(4, 9), down=(4, 9, 6))
    parity.compare_modules(Mixture(), port, normal(24, 6)).raise_if_failed()
