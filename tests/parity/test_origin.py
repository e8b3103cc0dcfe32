"""The source lines at which two sides diverge."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import parity
from tests.helpers import ports
from tests.helpers.ports import TOKENS, Gpt, blank_params, normal, port

X = normal(3, 8)


def has(site, text):
    return len(site.lines) <= 4 and any(text in line for line in site.source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "direction", "module"),
    [
        ("eps", "forward", "blocks.0.norm"),
        ("scale", "forward", "blocks.0"),
        ("mask", "forward", "blocks.0"),
        ("heads", "forward", "blocks.0.out"),
        ("gelu", "forward", "blocks.0"),
        ("cut", "backward", "blocks.1.norm"),
        ("custom_vjp", "backward", "blocks.1"),
    ],
)
def test_a_fault_is_located_inside_jit_vmap_scan_and_remat(fault, direction, module):
    report = parity.compare_modules(Gpt(), (port(fault), blank_params()), TOKENS)
    origin = report.origin
    assert (report.verdict, origin.direction, report.first_divergence) == (
        "differ",
        direction,
        module,
    )
    assert has(origin.right, f"# {fault}")
    assert {file for site in (origin.left, origin.right) for file, _ in site.lines} == {
        ports.__file__
    }
    assert f"iteration {int(direction == 'backward')} of scan" in origin.right.stack
    if fault == "gelu":
        assert (origin.left.operation, origin.right.operation) == ("gelu", "gelu")
        assert "approximate=False" in report.hints[0]
        assert json.loads(report.to_json())["origin"]["right"]["operation"] == "gelu"


def test_a_harmless_difference_before_the_fault_is_skipped():
    def original(x, w):
        y = (0.3 * x) @ w
        y = y.tanh()
        return y.exp() / 3

    def ported(x, w):
        y = x @ w
        y = jnp.tanh(y * 0.3)
        y = jnp.exp(y)
        return y / 4

    origin = parity.compare(original, ported, X, normal(8, 5)).origin
    assert origin.right.source == ("y = jnp.exp(y)", "return y / 4")
    assert (
        parity.compare(original, lambda x, w: ported(x, w) * 4 / 3, X, normal(8, 5)).origin is None
    )


def test_a_fault_in_one_iteration_of_a_while_loop_and_one_branch_is_located():
    def original(x):
        for _ in range(4):
            x = x.sin() + 0.1
        return x

    def wrong(x):
        return jnp.sin(x) + 0.2

    def body(carry):
        count, x = carry
        return count + 1, jax.lax.cond(count == 2, wrong, lambda x: jnp.sin(x) + 0.1, x)

    def ported(x):
        return jax.lax.while_loop(lambda carry: carry[0] < 4, body, (0, x))[1]

    origin = parity.compare(original, ported, parity.Constant(X)).origin
    assert has(origin.right, "+ 0.2")
    assert "iteration 2 of while_loop" in origin.right.stack


def test_a_custom_backward_pass_in_torch_is_located():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            return 2.1 * upstream * ctx.saved_tensors[0]

    origin = parity.compare(
        lambda x: Square.apply(x.sin()).cos(), lambda x: jnp.cos(jnp.sin(x) ** 2), X
    ).origin
    assert origin.direction == "backward"
    assert has(origin.left, "2.1 * upstream")


def test_writes_in_place_and_through_views_are_followed():
    def original(x):
        y = 2 * x.exp()
        y[:, :4].mul_(0.7)
        y[:, 4:].sigmoid_()
        return y.sum(1)

    def ported(x):
        y = 2 * jnp.exp(x)
        first = y[:, :4] * 0.7
        return first.sum(1) + jnp.tanh(y[:, 4:]).sum(1)

    origin = parity.compare(original, ported, X).origin
    assert (origin.left.operation, origin.right.operation) == ("sigmoid_", "tanh")


def test_a_wrong_layout_of_the_output_is_located_at_its_last_line():
    def ported(x):
        y = jnp.sin(x)
        return y.reshape(8, 3)

    assert has(parity.compare(lambda x: x.sin().T, ported, X).origin.right, "reshape(8, 3)")


def test_a_float32_table_before_the_fault_is_not_taken_for_it():
    table = np.sin(np.arange(1, 9, dtype=np.float32))

    def ported(x):
        y = x * table
        y = jnp.cos(y)
        y = jnp.exp(y)
        return jnp.tanh(y)

    origin = parity.compare(
        lambda x: (x * torch.arange(1.0, 9).sin()).cos().exp().sigmoid(), ported, X
    ).origin
    assert origin.right.operation == "tanh"


def test_a_builtin_layer_under_remat_is_located_at_its_call():
    class Port(nnx.Sequential):
        def __call__(self, x):
            for layer in self.layers:
                x = nnx.remat(lambda layer, x: layer(x))(layer, x)
            return x

    ported = Port(nnx.Linear(8, 8, rngs=nnx.Rngs(0)), nnx.LayerNorm(8, rngs=nnx.Rngs(0)))
    report = parity.compare_modules(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), ported, X)
    assert (report.first_divergence, report.origin.right.operation) == ("1", "LayerNorm")
    assert has(report.origin.right, "nnx.remat")
    assert "epsilon=1e-05" in report.hints[0]


def through_numpy(x):
    y = torch.empty_like(x)
    y.numpy()[...] = np.sin(x.detach().numpy())
    return y.exp()


@pytest.mark.parametrize(
    ("original", "ported", "x", "reason"),
    [
        (torch.sin, lambda x: jnp.cos(x) if x[0, 0] > 0 else x, X, "jax cannot be traced"),
        (through_numpy, lambda x: jnp.exp(jnp.cos(x)), X, "other results"),
        (lambda x: 2 * x + 1, lambda x: 3 * x + 1, np.arange(4.0), "whole numbers"),
    ],
)
def test_no_line_is_guessed(original, ported, x, reason):
    report = parity.compare(original, ported, parity.Constant(x))
    assert (report.verdict, report.origin) == ("differ", None)
    assert any("No line of source" in note and reason in note for note in report.notes)
