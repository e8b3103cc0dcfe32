"""Weights that names do not pair, and the faults that a pairing must not hide."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import parity
from tests.helpers.ports import TOKENS, Gpt, blank_params, normal, port, randomised

X = normal(2, 5, 8)
KEY = jax.random.key(0)


def state_of(module):
    return {name: x.numpy().copy() for name, x in module.state_dict().items()}


def zeros(**shapes):
    return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}


def agrees(*models, **options):
    report = parity.compare_modules(*models, **options)
    report.raise_if_failed()
    assert report.origin is None
    return report


@pytest.mark.slow
def test_a_scanned_stack_with_split_qkv_is_paired_and_its_map_is_a_converter():
    original = Gpt()
    report = agrees(original, (port(), blank_params()), TOKENS)
    assert {m.where for m in report.measurements} == {"output", *state_of(original)}
    keys = report.weight_map["s.b"]
    assert keys.sources == ("blocks.0.qkv.weight", "blocks.1.qkv.weight")
    assert (keys.transposed, keys.split, keys.stacked, keys.summed) == (True, True, True, False)
    assert "transposed" in report.notes[0]
    _, params = parity.copy_weights(original, (port(), blank_params()), TOKENS)
    np.testing.assert_array_equal(
        params["s"]["b"][1], state_of(original)["blocks.1.qkv.weight"][8:16].T
    )
    for name, source in report.weight_map.items():
        held = params["s"][name[2:]] if name.startswith("s.") else params[name]
        np.testing.assert_array_equal(
            eval(source.code, {"np": np, "state": state_of(original)}), held
        )
    back = parity.copy_weights((port(), params), Gpt(), TOKENS)
    torch.testing.assert_close(back.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert agrees((port(), params), Gpt(), TOKENS).weight_map["blocks.0.qkv.weight"].stacked


class Attention(nn.Module):
    def __init__(self, names=("query", "key", "value")):
        super().__init__()
        self.names = names
        for name in sorted(names):
            self.add_module(name, nn.Linear(8, 8))

    def forward(self, x):
        q, k, v = (getattr(self, name)(x).unflatten(-1, (2, 4)) for name in self.names)
        return torch.einsum("bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(-1), v)


def attend(q, k, v):
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k)), v)


FUSED = {
    "side by side": lambda y: jnp.unstack(y.reshape(2, 5, 3, 2, 4), axis=2),
    "by head": lambda y: jnp.unstack(y.reshape(2, 5, 2, 3, 4), axis=3),
}


@pytest.mark.slow
@pytest.mark.parametrize("split", FUSED.values(), ids=FUSED)
def test_a_fused_port_is_paired_with_split_weights(split):
    ported = (lambda p, x: attend(*split(x @ p["w"] + p["b"]))), zeros(w=(8, 24), b=24)
    sources = agrees(Attention(), ported, X).weight_map["w"].sources
    assert sources == ("query.weight", "key.weight", "value.weight")


@pytest.mark.slow
def test_weights_by_head_are_paired():
    def apply(p, x):
        return attend(*(jnp.einsum("bti,hid->bthd", x, w) + b for w, b in p))

    agrees(Attention(), (apply, 3 * [(np.zeros((2, 8, 4), "f4"), np.zeros((2, 4), "f4"))]), X)


def test_a_torch_port_is_paired_by_execution():
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.all = nn.Linear(8, 24)

        def forward(self, x):
            q, k, v = self.all(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
            return nn.functional.scaled_dot_product_attention(q, k, v, scale=1.0).transpose(1, 2)

    agrees(Attention(), Fused(), X)
    agrees(Fused(), Attention(("a", "c", "b")), X)


@pytest.mark.parametrize("names", [("query", "key", "value"), ("wq", "wk", "wv")])
def test_q_and_k_swapped_against_their_names_are_reported(names):
    def apply(p, x):
        q, k, v = ((x @ p[n]["kernel"] + p[n]["bias"]).reshape(2, 5, 2, 4) for n in names)
        return attend(k, q, v)

    params = {name: zeros(kernel=(8, 8), bias=8) for name in names}
    report = parity.compare_modules(Attention(), (apply, params), X)
    assert (report.verdict, report.findings[0].kind) == ("differ", "structure")
    assert "swapped" in report.hints[0]


@pytest.mark.parametrize(
    ("names", "verdict"), [(("gate", "up"), "agree"), (("up", "gate"), "differ")]
)
def test_the_halves_of_a_fused_gate_and_up_keep_their_names(names, verdict):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate_up_proj = nn.Linear(8, 12, bias=False)

        def forward(self, x):
            gate, up = self.gate_up_proj(x).chunk(2, -1)
            return nn.functional.silu(gate) * up

    def apply(p, x):
        return jax.nn.silu(x @ p[names[0]]) * (x @ p[names[1]])

    report = parity.compare_modules(Gated(), (apply, zeros(gate=(8, 6), up=(8, 6))), X)
    assert report.verdict == verdict


def test_a_fused_port_that_takes_k_before_q_is_not_reordered():
    def apply(p, x):
        k, q, v = (
            (x @ w + b).reshape(2, 5, 2, 4)
            for w, b in zip(jnp.split(p[0], 3, 1), jnp.split(p[1], 3), strict=True)
        )
        return attend(q / 2, k, v).reshape(x.shape) @ p[2] + p[3]

    original = randomised(nn.MultiheadAttention(8, 2, batch_first=True))
    params = list(zeros(a=(8, 24), b=24, c=(8, 8), d=8).values())
    report = parity.compare_modules(
        original, (apply, params), X, torch_call=lambda m, x: m(x, x, x)[0]
    )
    assert report.verdict == "differ"


def test_a_builtin_layer_keeps_its_layout():
    class Transposed(nnx.Linear):
        def __call__(self, x):
            return x @ self.kernel[...].T + self.bias[...]

    original = nn.Sequential(nn.Tanh(), nn.Identity(), nn.Identity(), nn.Linear(8, 8))
    ported = nnx.Sequential(jnp.tanh, Transposed(8, 8, rngs=nnx.Rngs(0)))
    report = parity.compare_modules(original, ported, X)
    assert report.verdict == "differ"


def bound(module, *args):
    return module, module.init(KEY, *args)


H = normal(2, 4)
RECURRENT = {
    "linen LSTM": (
        lambda: nn.LSTM(8, 4, batch_first=True),
        lambda: bound(linen.RNN(linen.LSTMCell(4)), X),
    ),
    "linen fused LSTM": (
        lambda: nn.LSTM(8, 4, batch_first=True),
        lambda: bound(linen.RNN(linen.OptimizedLSTMCell(4)), X),
    ),
    "linen GRU": (
        lambda: nn.GRU(8, 4, batch_first=True),
        lambda: bound(linen.RNN(linen.GRUCell(4)), X),
    ),
    "nnx LSTM": (
        lambda: nn.LSTM(8, 4, batch_first=True),
        lambda: nnx.RNN(nnx.OptimizedLSTMCell(8, 4, rngs=nnx.Rngs(0))),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("original", "ported"), RECURRENT.values(), ids=RECURRENT)
def test_a_recurrent_layer_is_paired_with_its_biases_summed(original, ported):
    report = agrees(original(), ported(), X, torch_call=lambda m, x: m(x)[0])
    assert any(source.summed for source in report.weight_map.values())


@pytest.mark.slow
def test_gates_in_another_order_are_paired():
    def apply(p, x, h):
        i, g, f, o = jnp.split(x @ p[0] + h @ p[1] + p[2], 4, -1)
        return jax.nn.sigmoid(o) * jnp.tanh(jax.nn.sigmoid(f) * h + jax.nn.sigmoid(i) * jnp.tanh(g))

    params = list(zeros(a=(8, 16), b=(4, 16), c=16).values())
    agrees(
        nn.LSTMCell(8, 4), (apply, params), X[:, 0], H, torch_call=lambda m, x, h: m(x, (h, h))[0]
    )


@pytest.mark.slow
def test_the_bias_that_the_nnx_gru_lacks_is_a_finding():
    cell = nnx.GRUCell(8, 4, rngs=nnx.Rngs(0))
    report = parity.compare_modules(
        nn.GRUCell(8, 4), cell, X[:, 0], H, jax_call=lambda m, x, h: m(h, x)[0]
    )
    assert (report.verdict, report.findings[0].where) == ("differ", "bias_hh")


@pytest.mark.slow
def test_a_weight_normalised_layer_is_paired():
    class Port(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.WeightNorm(linen.Dense(8))(x)

    agrees(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), bound(Port(), X), X)


@pytest.mark.slow
def test_a_convolutional_net_with_automatic_names_is_paired_in_its_own_layout():
    class Port(linen.Module):
        @linen.compact
        def __call__(self, x):
            for _ in range(2):
                x = linen.relu(linen.BatchNorm(True)(linen.Conv(4, (3, 3))(x)))
            return x

    layers = [
        make()
        for _ in range(2)
        for make in (lambda: nn.Conv2d(4, 4, 3, padding=1), lambda: nn.BatchNorm2d(4), nn.ReLU)
    ]
    images = normal(2, 4, 4, 4)
    report = agrees(nn.Sequential(*layers), bound(Port(), images), images)
    assert report.weight_map["BatchNorm_1.var"].sources == ("4.running_var",)


@pytest.mark.slow
def test_equinox_and_haiku_are_taken_as_they_are():
    original = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    in_haiku = hk.without_apply_rng(hk.transform(lambda x: hk.nets.MLP([8, 3])(x)))
    agrees(original, (in_haiku.apply, in_haiku.init(KEY, X)), X)
    in_equinox = eqx.nn.MLP(8, 3, 8, 1, key=KEY)
    agrees(original, in_equinox, X[0, 0])
    copied = parity.copy_weights(original, in_equinox, X[0, 0])
    np.testing.assert_array_equal(copied.layers[1].weight, original[2].weight.detach())
    agrees(original, copied, X[0], jax_call=lambda m, x: jax.vmap(m)(x), weights="loaded")


def mlp(p, x):
    return jnp.tanh(x @ p["a"] + p["b"]) @ p["c"] + p["d"]


def two_layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


MLP = mlp, zeros(a=(8, 8), b=8, c=(8, 8), d=8)


def convert(state):
    return {
        "a": state["0.weight"].T,
        "b": state["0.bias"],
        "c": state["2.weight"].T,
        "d": state["2.bias"],
    }


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("spoil", "where", "message"),
    [
        (lambda p: p, None, None),
        (lambda p: p | {"c": p["c"].T}, "c", "2.weight untransposed"),
        (lambda p: p | {"d": MLP[1]["d"]}, "d", "no counterpart by value"),
        (lambda p: p | {"c": normal(8, 8)}, "c", "no counterpart by value"),
        (lambda p: p | {"b": p["d"], "d": p["b"]}, "b", "holds torch's 2.bias"),
    ],
)
def test_a_converters_faults_are_reported_as_such(is_loaded, spoil, where, message):
    original = two_layers()
    if is_loaded:
        ported = mlp, spoil(convert(state_of(original)))
        report = parity.compare_modules(original, ported, X, weights="loaded")
    else:
        report = parity.compare_modules(original, MLP, X, weights=lambda s: spoil(convert(s)))
    if where is None:
        assert (report.verdict, len(report.measurements)) == ("agree", 6)
    else:
        assert (report.verdict, report.findings[0].where) == ("differ", where)
        assert message in report.findings[0].message
        assert "p[" in "".join(report.origin.right.source)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ("copied", "weights is 'copied'"),
        (lambda state: None, "no arrays"),
        (lambda state: {"z": state["0.bias"]}, "z, which the port lacks"),
        (lambda state: {"a": state["0.bias"]}, r"shape \[8\], not \[8, 8\]"),
    ],
)
def test_a_bad_converter_is_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        parity.compare_modules(two_layers(), MLP, X, weights=weights)


def test_a_weight_that_the_input_never_reaches_is_untested():
    original = two_layers()
    original.spare = nn.Parameter(torch.ones(3, 3))
    report = agrees(original, (mlp, MLP[1] | zeros(unused=5)), X)
    assert "No input reached spare, unused" in report.untested[0]


@pytest.mark.slow
def test_what_cannot_be_paired_is_named_with_a_converter_to_start_from():
    ported = (lambda p, x: mlp(p, x) * p["e"].sum()), MLP[1] | zeros(e=5)
    with pytest.raises(
        ValueError,
        match=r"(?s)left over in JAX: e.*partial_weights=convert.*\{\s+'e': \.\.\.,  # \[5\]\s+\}",
    ):
        parity.compare_modules(two_layers(), ported, X)
    with pytest.raises(ValueError, match=r"running the models, since jax raised.*converter"):
        parity.compare_modules(
            two_layers(), ((lambda p, x: mlp(p, x) if x[0, 0, 0] else x), MLP[1]), X
        )
    with pytest.raises(ValueError, match="Pass example inputs"):
        parity.copy_weights(two_layers(), MLP)
    with pytest.raises(ValueError, match=r"nothing was copied.*nothing confirms"):
        parity.copy_weights(Gpt(), (port("gelu"), blank_params()), TOKENS)


def test_the_kv_cache_that_a_model_of_transformers_returns_is_left_out_with_a_note():
    from tests.helpers.tiny_models import base_model

    original, other = (base_model("gpt2", seed, num_hidden_layers=1) for seed in (0, 1))
    report = parity.compare_modules(original, other, TOKENS)
    assert report.ok
    assert [note for note in report.notes if "KV cache" in note] != []
    assert parity.compare_modules(original, other, TOKENS, weights="loaded").verdict == "differ"


def test_a_correct_layer_whose_wrapper_flattens_its_output_is_not_blamed():
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Conv2d(3, 8, 4, 4)

        def forward(self, x):
            return self.proj(x).flatten(2).mT

    class Original(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.fc = nn.ModuleDict({"patch": Patches()}), nn.Linear(8, 8)

        def forward(self, x):
            return nn.functional.gelu(self.fc(self.embed.patch(x)))

    class Port(nnx.Module):
        def __init__(self):
            self.embed = nnx.Dict(proj=nnx.Conv(3, 8, (4, 4), 4, rngs=nnx.Rngs(0)))
            self.fc = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return jax.nn.gelu(self.fc(self.embed.proj(x).reshape(len(x), -1, 8)))

    report = parity.compare_modules(Original(), Port(), normal(2, 3, 8, 8), rename={"patch": ""})
    assert (report.first_divergence, report.origin.right.operation) == ("", "gelu")


@pytest.mark.slow
def test_a_recurrent_layer_of_another_form_is_paired_and_differs():
    ported = hk.without_apply_rng(hk.transform(lambda x, h: hk.GRU(4)(x, h)[0]))
    x, h = normal(2, 6), normal(2, 4)
    report = parity.compare_modules(nn.GRUCell(6, 4), (ported.apply, ported.init(KEY, x, h)), x, h)
    assert report.verdict == "differ"
    assert report.weight_map["gru.w_h"].sources == ("weight_hh",)


def test_loaded_weights_are_not_blamed_for_a_guessed_pairing():
    """No search pairs a learned query whose projection is a part of a fused weight."""

    class Pooling(nn.Module):
        def __init__(self):
            super().__init__()
            self.probe = nn.Parameter(torch.zeros(1, 1, 8))
            self.attention = nn.MultiheadAttention(8, 1, batch_first=True)

        def forward(self, x):
            return self.attention(self.probe.repeat(len(x), 1, 1), x, x)[0]

    def apply(p, x):
        q, k, v = (
            y @ p[f"w{i}"] + p[f"b{i}"] for i, y in enumerate([jnp.tile(p["s"], (2, 1, 1)), x, x])
        )
        return jax.nn.softmax(q @ k.mT / 8**0.5) @ v @ p["w3"] + p["b3"]

    original = randomised(Pooling())
    probe, matrices, biases, matrix, bias = state_of(original).values()
    params = {"s": probe, **{f"w{i}": x.T for i, x in enumerate([*np.split(matrices, 3), matrix])}}
    params |= {f"b{i}": x for i, x in enumerate([*np.split(biases, 3), bias])}
    report = parity.compare_modules(original, (apply, params), X, weights="loaded")
    assert report.verdict == "inconclusive", report
