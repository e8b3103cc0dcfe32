"""Pairing goes on behind a fault, and one run shows the fault of every block."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import parity
from tests.helpers import layouts
from tests.helpers.ports import TOKENS, Gpt, blank_params, normal, port

X = normal(2, 5, 8)


def compare(*arguments, **options):
    return parity.compare_modules(*arguments, explore=False, **options)


def shown(report):
    return ["".join(origin.right.source) for origin in report.origins]


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [1, 4, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 20))]
)
def test_a_port_in_any_layout_agrees_or_has_each_of_its_faults_shown(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    original = layouts.Decoder(3, is_fused=rng.random() < 0.5, has_experts=rng.random() < 0.4)
    layout, faults = layouts.Layout.drawn(rng, original), layouts.drawn_faults(rng, 3, seed % 4)
    report = compare(original, layouts.port_of(original, layout, faults, seed), layouts.TOKENS)
    assert report.verdict == ("differ" if faults else "agree")
    assert len(report.origins) == len(faults)
    for _, name in faults:
        assert any(f"# {name}" in lines for lines in shown(report))


def test_the_origins_are_in_order_in_every_form_of_the_report(tmp_path):
    original, faults = layouts.Decoder(2), [(0, "activation"), (1, "scale")]
    layout = layouts.Layout(False, "fused", False, True, False, False)
    report = compare(original, layouts.port_of(original, layout, faults), layouts.TOKENS)
    assert report.origins[0] is report.origin
    assert [origin["right"]["operation"] for origin in report.to_dict()["origins"]] == [
        "gelu",
        "div",
    ]
    report.save_html(tmp_path / "page.html")
    for text in str(report), (tmp_path / "page.html").read_text(encoding="utf-8"):
        assert text.index("jax.nn.gelu") < text.index("bqhd,bkhd")


@pytest.mark.slow
def test_the_same_fault_in_thirty_layers_is_one_origin():
    original = Gpt(30)
    for tensor in original.blocks.parameters():
        tensor.data /= 4
    report = compare(original, (port("gelu"), blank_params(30)), TOKENS)
    assert ["# gelu" in lines for lines in shown(report)] == [True]
    assert report.weight_map["s.b"].paired_by == "execution"


def test_a_later_fault_that_the_models_own_weights_hide_is_shown_too():
    original, faults = layouts.Decoder(2), [(0, "activation"), (1, "no bias")]
    original.layers[1].outward.bias.data.zero_()
    layout = layouts.Layout(True, "split", False, False, True, False)
    report = compare(original, layouts.port_of(original, layout, faults), layouts.TOKENS)
    assert "# no bias" in shown(report)[1]


def test_a_net_without_a_residual_stream_is_restarted_too():
    class Port(nnx.Module):
        def __init__(self, rngs):
            self.a, self.b, self.c = (nnx.Conv(4, 4, (3, 3), rngs=rngs) for _ in range(3))

        def __call__(self, x):
            x = jax.nn.gelu(self.a(x))  # first
            x = jax.nn.leaky_relu(self.b(x), 0.2)  # second
            return self.c(x)

    convolutions = [nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)]
    original = nn.Sequential(
        convolutions[0], nn.GELU(), convolutions[1], nn.ReLU(), convolutions[2]
    )
    report = compare(original, Port(nnx.Rngs(0)), normal(2, 4, 4, 4))
    assert [origin.right.operation for origin in report.origins] == ["gelu", "leaky_relu"]


def test_a_factor_on_the_other_side_of_a_product_is_no_second_fault():
    original = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Tanh())
    original.append(nn.Linear(8, 3, bias=False))

    def apply(p, x):
        return jnp.tanh(jax.nn.gelu(x @ p[0] + p[1]) @ p[2] + p[3]) / 3 @ p[4]

    params = [np.zeros(shape, "f4") for shape in ((8, 8), 8, (8, 8), 8, (8, 3))]
    assert len(compare(original, (apply, params), X, torch_call=lambda m, x: m(x) / 3).origins) == 1


def scaled_by_one_plus(p, x):
    return jnp.tanh(jax.nn.standardize(x, epsilon=1e-5) * (1 + p["g"]) @ p["w"])


def test_a_weight_that_may_be_in_another_form_is_not_blamed_on_the_port():
    original = nn.Sequential(nn.LayerNorm(8, bias=False), nn.Linear(8, 3, bias=False), nn.Tanh())
    ported = scaled_by_one_plus, {"g": np.zeros(8, "f4"), "w": np.zeros((8, 3), "f4")}
    report = compare(original, ported, X)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "'g': ...," in report.notes[0]
    assert "'w'" not in report.notes[0]
    with pytest.raises(ValueError, match="nothing was copied"):
        parity.copy_weights(original, ported, X)
    assert compare(original, ported, X, partial_weights=lambda s: {"g": s["0.weight"] - 1}).ok


def test_an_image_that_is_flattened_channels_last_is_not_blamed_on_the_port():
    def apply(p, x):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        return (
            jax.lax.conv_general_dilated(x, p[0], (1, 1), "VALID", **options).reshape(2, -1) @ p[1]
        )

    layers = nn.Conv2d(2, 3, 2, bias=False), nn.Flatten(), nn.Linear(12, 5, bias=False)
    params = [np.zeros((2, 2, 2, 3), "f4"), np.zeros((12, 5), "f4")]
    report = compare(nn.Sequential(*layers), (apply, params), normal(2, 2, 3, 3))
    assert report.verdict == "inconclusive"


def test_weights_behind_a_small_difference_are_copied_rightly():
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up = (nn.Linear(8, 8, bias=False) for _ in range(2))

        def forward(self, x):
            x = nn.functional.layer_norm(x, [8])
            return self.gate(x).tanh() * self.up(x)

    def apply(p, x):
        x = jax.nn.standardize(x, epsilon=1e-3)
        return x @ p[0] * jnp.tanh(x @ p[1])

    original = Gated()
    _, params = parity.copy_weights(original, (apply, [np.zeros((8, 8), "f4")] * 2), X)
    np.testing.assert_array_equal(params[1], original.gate.weight.detach().T)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(8, 8, bias=name != "k") for name in "qkvo")
        self.norm = nn.LayerNorm(8, eps=1e-6)

    def forward(self, x):
        heads = (f(x).unflatten(-1, (2, 4)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.norm(x + self.o(mixed.transpose(1, 2).flatten(2)))


class FlaxAttention(nnx.Module):
    def __init__(self, ahead):
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
        self.last, self.ahead = nnx.LayerNorm(8, rngs=nnx.Rngs(0)), ahead

    def __call__(self, x):
        steps = jnp.arange(x.shape[1])
        latest = steps[:, None] + self.ahead  # the fault
        is_seen = steps <= latest
        return self.last(x + self.attention(x, mask=is_seen & (steps >= 0)))


@pytest.mark.parametrize(("ahead", "verdict"), [(0, "agree"), (1, "differ")])
def test_a_key_bias_that_only_the_port_has_is_named_and_a_masks_line_is_shown(ahead, verdict):
    report = compare(Attention(), FlaxAttention(ahead), X)
    assert report.verdict == verdict
    assert "attention.key.bias" in " ".join(report.notes)
    assert report.weight_map["last.bias"].sources == ("norm.bias",)
    assert ["# the fault" in lines for lines in shown(report)] == [True] * ahead


def test_a_scale_that_python_computes_is_among_the_lines():
    def ported(x):
        scale = 1 / x.shape[-1]  # the fault
        scores = x @ x.mT
        return jax.nn.softmax(scores * scale)

    report = parity.compare(lambda x: (x @ x.mT / 8**0.5).softmax(-1), ported, X)
    assert "# the fault" in shown(report)[0]


def test_an_array_librarys_lines_are_not_the_models():
    import einx

    def ported(x):
        return einx.softmax("b [t] d", x)  # the fault

    report = parity.compare(lambda x: x.softmax(-1), ported, X)
    assert not any("-packages" in file for file, _ in report.origin.right.lines)
    assert "# the fault" in shown(report)[0]
