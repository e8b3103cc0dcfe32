import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import parity


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


X = normal(2, 5, 8)


class TorchBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 8)
        self.act = nn.GELU()
        self.down = nn.Linear(8, 8)
        self.drop = nn.Dropout(0.5)
        self.gain = nn.Parameter(torch.rand(8))

    def forward(self, x):
        return x + self.gain * self.drop(self.down(self.act(self.up(self.norm(x)))))


class TorchNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(TorchBlock() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def block_body(block, x):
    normed = block.norm(jax.lax.stop_gradient(x) if block.fault == "cut" else x)
    hidden = jax.nn.gelu(block.up(normed), approximate=block.fault == "gelu")
    gain = jax.lax.stop_gradient(block.gain[...]) if block.fault == "frozen" else block.gain[...]
    return (0.9 if block.fault == "residual" else 1) * x + gain * block.down(hidden)


def norm_settings(fault):
    return {"epsilon": 1e-6 if fault == "epsilon" else 1e-5}


class NnxBlock(nnx.Module):
    def __init__(self, fault, rngs):
        self.norm = nnx.LayerNorm(8, rngs=rngs, **norm_settings(fault))
        self.up = nnx.Linear(8, 8, rngs=rngs)
        self.down = nnx.Linear(8, 8, rngs=rngs)
        self.gain, self.fault = nnx.Param(jnp.ones(8)), fault

    __call__ = block_body


class NnxNet(nnx.Module):
    def __init__(self, fault=None):
        self.blocks = nnx.List(NnxBlock(fault if i == 1 else None, nnx.Rngs(i)) for i in range(3))

    __call__ = TorchNet.forward


class LinenBlock(linen.Module):
    fault: str | None

    def setup(self):
        self.norm = linen.LayerNorm(**norm_settings(self.fault))
        self.up = linen.Dense(8)
        self.down = linen.Dense(8)
        self.gain = self.param("gain", linen.initializers.ones, (8,))

    def __call__(self, x):
        return block_body(self, x)


class LinenNet(linen.Module):
    fault: str | None = None

    def setup(self):
        self.blocks = [LinenBlock(self.fault if i == 1 else None) for i in range(3)]

    def __call__(self, x):
        return TorchNet.forward(self, x)


def bound(module, *args):
    return module.bind(module.init(jax.random.key(0), *args))


both_apis = pytest.mark.parametrize(
    "port", [NnxNet, lambda fault: bound(LinenNet(fault), X)], ids=["nnx", "linen"]
)


@both_apis
def test_a_right_port_agrees_on_every_parameters_gradient(port):
    original = TorchNet()
    report = parity.compare_modules(original, port(None), X)
    assert (report.verdict, report.judged_at, report.first_divergence) == ("agree", "float64", None)
    assert {m.where for m in report.measurements} == {
        "output",
        "x",
        *dict(original.named_parameters()),
    }
    assert [m.where for m in report.layers][:4] == [
        "blocks.0.norm",
        "blocks.0.up",
        "blocks.0.down",
        "blocks.0",
    ]


@pytest.mark.slow
@both_apis
@pytest.mark.parametrize(
    ("fault", "submodule", "kind", "hint"),
    [
        ("epsilon", "blocks.1.norm", "output", "epsilon=1e-05"),
        ("gelu", "blocks.1.act", "output", "approximate=False"),
        ("residual", "blocks.1", "output", ""),
        ("cut", "blocks.1", "gradient", ""),
        ("frozen", "blocks.1", "gradient", "stop_gradient"),
    ],
)
def test_the_first_divergence_is_named(port, fault, submodule, kind, hint):
    report = parity.compare_modules(TorchNet(), port(fault), X)
    assert (report.verdict, report.first_divergence, report.findings[0].kind) == (
        "differ",
        submodule,
        kind,
    )
    assert hint in report.findings[0].hint


@pytest.mark.slow
def test_a_wrong_backward_is_traced_to_its_own_layer():
    class Leaky(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x + 1e-6 * (x - jax.lax.stop_gradient(x)))

    port = NnxNet()
    port.blocks[1].down = Leaky(8, 8, rngs=nnx.Rngs(0))
    assert parity.compare_modules(TorchNet(), port, X).first_divergence == "blocks.1.down"


@pytest.mark.slow
def test_a_loss_of_precision_is_traced_to_its_layer():
    original = nn.Sequential(nn.Identity(), nn.LayerNorm(8), nn.Linear(8, 8))
    rngs = nnx.Rngs(0)
    port = nnx.Sequential(
        lambda x: x, nnx.LayerNorm(8, epsilon=1e-5, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
    )
    report = parity.compare_modules(original, port, 1000 + X)
    assert (report.verdict, report.first_divergence) == ("precision", "1")


def test_a_loss_of_precision_does_not_hide_a_wrong_gradient():
    port = nnx.LayerNorm(8, epsilon=1e-5, rngs=nnx.Rngs(0))
    report = parity.compare_modules(
        nn.LayerNorm(8), port, 1000 + X, jax_call=lambda norm, x: norm(jax.lax.stop_gradient(x))
    )
    assert (report.verdict, report.findings[0].kind) == ("differ", "gradient")


def shuffled(module):
    for tensor in (*module.parameters(), *(b for b in module.buffers() if b.is_floating_point())):
        tensor.data.uniform_(0.5, 1.5)
    return module


LAYERS = {
    "linear": (lambda: nn.Linear(8, 8), lambda r: nnx.Linear(8, 8, rngs=r), X),
    "conv 1d": (
        lambda: nn.Conv1d(5, 5, 3),
        lambda r: nnx.Conv(5, 5, 3, padding="VALID", rngs=r),
        X,
    ),
    "grouped conv on a cube": (
        lambda: nn.Conv2d(4, 4, 3, padding=1, groups=2),
        lambda r: nnx.Conv(4, 4, (3, 3), feature_group_count=2, rngs=r),
        normal(2, 4, 4, 4),
    ),
    **{
        f"transposed conv, transpose_kernel={flag}": (
            lambda: nn.ConvTranspose2d(3, 3, 3, stride=2),
            lambda r, flag=flag: nnx.ConvTranspose(
                3, 3, (3, 3), 2, padding="VALID", transpose_kernel=flag, rngs=r
            ),
            normal(2, 3, 4, 5),
        )
        for flag in (False, True)
    },
    "embedding": (
        lambda: nn.Embedding(6, 6),
        lambda r: nnx.Embed(6, 6, rngs=r),
        np.array([[0, 5, 5]]),
    ),
    "rms norm": (lambda: nn.RMSNorm(8, 1e-6), lambda r: nnx.RMSNorm(8, rngs=r), X),
    "group norm": (
        lambda: nn.GroupNorm(2, 4),
        lambda r: nnx.GroupNorm(4, 2, epsilon=1e-5, rngs=r),
        normal(2, 4, 3, 3),
    ),
    "batch norm": (
        lambda: nn.BatchNorm2d(4),
        lambda r: nnx.BatchNorm(4, rngs=r),
        normal(2, 4, 3, 3),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("original", "port", "x"), LAYERS.values(), ids=LAYERS)
def test_each_kind_of_layer_agrees_and_copies_there_and_back(original, port, x):
    source, target = shuffled(original()), port(nnx.Rngs(0))
    report = parity.compare_modules(source, target, x)
    assert (report.verdict, report.judged_at) == ("agree", "float64")
    back = parity.copy_weights(parity.copy_weights(source, target), original())
    torch.testing.assert_close(back.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "port",
    [
        lambda: nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0)),
        lambda: bound(linen.MultiHeadDotProductAttention(2), X),
    ],
    ids=["nnx", "linen"],
)
def test_attention_agrees_and_copies_there_and_back(port):
    source = nn.MultiheadAttention(8, 2, batch_first=True)
    source.in_proj_bias.data.normal_()
    parity.compare_modules(
        source, port(), X, torch_call=lambda m, x: m(x, x, x)[0]
    ).raise_if_failed()
    back = parity.copy_weights(parity.copy_weights(source, port()), nn.MultiheadAttention(8, 2))
    torch.testing.assert_close(back.state_dict(), source.state_dict(), rtol=0, atol=0)


class CompactCnn(linen.Module):
    channels_first: bool

    @linen.compact
    def __call__(self, x, train):
        x = linen.relu(linen.BatchNorm(not train)(linen.Conv(4, (3, 3))(x)))
        x = jnp.moveaxis(x, -1, 1) if self.channels_first else x
        return linen.Dense(2)(x.reshape(len(x), -1))


@pytest.mark.slow
@pytest.mark.parametrize("channels_first", [True, False])
def test_a_compact_cnn_is_matched_by_renaming_and_its_flatten_order_is_checked(channels_first):
    layers = (
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(100, 2),
    )
    port, images = CompactCnn(channels_first), normal(2, 3, 5, 5)
    variables = port.init(jax.random.key(0), np.moveaxis(images, 1, -1), False)
    rename = {"0": "Conv_0", "1": "BatchNorm_0", "4": "Dense_0"}
    report = parity.compare_modules(
        nn.Sequential(*layers), port, images, rename=rename, variables=variables
    )
    assert report.ok == channels_first
    assert ("another order" in str(report)) != channels_first


def test_a_layer_of_another_output_shape_is_named():
    original = nn.Sequential(nn.Conv1d(5, 5, 1), nn.Conv1d(5, 5, 3))
    port = nnx.Sequential(*(nnx.Conv(5, 5, width, rngs=nnx.Rngs(0)) for width in (1, 3)))
    report = parity.compare_modules(original, port, X)
    assert (report.findings[0].kind, report.first_divergence) == ("structure", "1")


def test_a_port_that_jits_its_blocks_is_traced_into_them():
    class Jitted(NnxBlock):
        __call__ = nnx.jit(block_body)

    port = NnxNet()
    port.blocks[1] = Jitted("epsilon", nnx.Rngs(0))
    assert parity.compare_modules(TorchNet(), port, X).first_divergence == "blocks.1.norm"


def test_a_table_computed_in_float32_is_a_narrowing():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", 0.3 ** torch.arange(8.0), persistent=False)

        def forward(self, x):
            return (x * self.rates).sin()

    class Port(nnx.Module):
        def __call__(self, x):
            return jnp.sin(x * 0.3 ** jnp.arange(8.0))

    report = parity.compare_modules(Rotary(), Port(), X)
    assert (report.verdict, report.judged_at) == ("agree", "float32")
    assert "rates" in report.notes[0]


def test_a_tie_that_the_port_lacks_is_a_finding():
    original = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
    original[1].weight = original[0].weight
    rngs = nnx.Rngs(0)
    port = nnx.Sequential(nnx.Embed(6, 4, rngs=rngs), nnx.Linear(4, 6, use_bias=False, rngs=rngs))
    (finding,) = parity.compare_modules(original, port, np.arange(3)).findings
    assert (finding.kind, finding.where) == ("structure", "0.weight")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("original", "port", "side"),
    [
        (TorchNet, NnxNet, "torch"),
        (nn.Identity, lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), "jax"),
        (nn.Identity, lambda: (linen.Dropout(0.5), {}), "jax"),
    ],
)
def test_dropout_left_on_is_named(original, port, side):
    assert parity.compare_modules(original(), port(), X).ok
    (finding,) = parity.compare_modules(original(), port(), X, train=True).findings
    assert finding.kind == "nondeterministic"
    assert finding.message.startswith(side)


@pytest.mark.parametrize("jax_call", [None, lambda module, x: 1 / 0], ids=["agreeing", "raising"])
def test_the_callers_modules_are_left_as_they_were(jax_call):
    original = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5))
    port = nnx.Sequential(nnx.Linear(8, 5, rngs=nnx.Rngs(0)), nnx.BatchNorm(5, rngs=nnx.Rngs(0)))
    original.eval(), port.eval()
    torch_state = copy.deepcopy(original.state_dict())
    flax_state = copy.deepcopy(nnx.state(port))
    random_state = torch.get_rng_state()
    assert not parity.compare_modules(original, port, X[0], jax_call=jax_call, train=True).ok
    torch.testing.assert_close(original.state_dict(), torch_state, rtol=0, atol=0)
    for after, before in zip(*map(jax.tree.leaves, (nnx.state(port), flax_state)), strict=True):
        np.testing.assert_array_equal(after, before, strict=True)
    assert not original.training
    assert port.layers[1].use_running_average
    assert [type(layer) for layer in port.layers] == [nnx.Linear, nnx.BatchNorm]
    assert all(parameter.grad is None for parameter in original.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.backends.mha.get_fastpath_enabled()
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("port", "options", "message"),
    [
        (
            lambda: nnx.Linear(8, 4, use_bias=False, rngs=nnx.Rngs(0)),
            {},
            "left over in torch: bias",
        ),
        (
            lambda: nnx.Linear(4, 8, rngs=nnx.Rngs(0)),
            {},
            r"do not fit: weight \[4, 8\] and kernel \[4, 8\]",
        ),
        (
            lambda: bound(linen.Sequential([linen.Dense(4), linen.Dense(4)]), X),
            {},
            "in Flax: layers_1",
        ),
        (
            lambda: nnx.Linear(8, 4, rngs=nnx.Rngs(0)),
            {"rename": {"kernel": "weight"}},
            "key 'kernel'",
        ),
        (lambda: nnx.Linear(8, 4, rngs=nnx.Rngs(0)), {"layout": "nhwc"}, "layout is 'nhwc'"),
        (lambda: linen.Dense(4), {}, "linen module with its variables"),
    ],
)
def test_a_wrong_call_is_refused(port, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        parity.compare_modules(nn.Linear(8, 4), port(), X, **options)


def test_a_model_that_needs_other_arguments_gets_a_hint_to_pass_a_call():
    port = nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0))
    report = parity.compare_modules(nn.MultiheadAttention(8, 2), port, X)
    assert report.verdict == "differ"
    assert "`torch_call` or `jax_call`" in report.hints[0]


def test_a_kernel_that_was_not_flipped_is_not_called_transposed():
    original = nn.ConvTranspose1d(5, 3, 3, stride=2, bias=False)
    port = nnx.ConvTranspose(5, 3, (3,), (2,), padding="VALID", use_bias=False, rngs=nnx.Rngs(0))
    port.kernel[...] = jnp.array(original.weight.detach().numpy().transpose(2, 0, 1))
    assert "Likely a flip" in parity.compare_modules(original, port, X, weights="loaded").hints[0]
