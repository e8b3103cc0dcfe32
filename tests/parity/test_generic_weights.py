"""Faults that a new model's weights hide, each beside the right code that is most like it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import parity
from tests.helpers.ports import normal

X = normal(5, 4)


class Custom(nn.Module):
    """A module of the given arrays, which computes `body(self, x)`."""

    def __init__(self, body, buffers=(), **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            if name in buffers:
                self.register_buffer(name, member)
            else:
                is_tensor = type(member) is torch.Tensor
                setattr(self, name, nn.Parameter(member) if is_tensor else member)

    def forward(self, x):
        return self.body(self, x)


def by_name(state):
    return {name: torch.as_tensor(array) for name, array in state.items()}


def verdict(original, port, x=X, **options):
    if options.get("weights") == "loaded":
        port.load_state_dict(original.state_dict())
    return parity.compare_modules(original, port, x, **options).verdict


each_way = pytest.mark.parametrize("weights", ["auto", "loaded", by_name])
right_or_wrong = pytest.mark.parametrize(("is_right", "expected"), [(1, "agree"), (0, "differ")])


class Gain(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, is_right):
        ctx.save_for_backward(x, weight if is_right else torch.ones_like(weight))
        return x * weight

    @staticmethod
    def backward(ctx, upstream):
        x, weight = ctx.saved_tensors
        return upstream * weight, (upstream * x).sum(0), None


@each_way
@right_or_wrong
def test_a_backward_pass_that_omits_a_weight_of_ones(weights, is_right, expected):
    original = Custom(lambda m, x: x * m.w, w=torch.ones(4))
    port = Custom(lambda m, x: Gain.apply(x, m.w, is_right), w=torch.ones(4))
    assert verdict(original, port, weights=weights) == expected
    assert (original.w == 1).all()


@right_or_wrong
def test_check_gradients_tries_random_weights_too(is_right, expected):
    module = Custom(lambda m, x: Gain.apply(x, m.w, is_right), w=torch.ones(4))
    report = parity.check_gradients(module, X)
    assert (report.verdict, "random values" in str(report)) == (expected, not is_right)


@each_way
@right_or_wrong
def test_a_lora_branch_whose_input_is_detached(weights, is_right, expected):
    def lora(cut):
        body = lambda m, x: x + cut(x) @ m.a @ m.b  # noqa: E731
        return Custom(body, a=torch.randn(4, 2), b=torch.zeros(2, 4))

    port = lora(torch.clone if is_right else torch.detach)
    assert verdict(lora(torch.clone), port, weights=weights) == expected


@right_or_wrong
def test_a_router_that_adds_its_zero_bias_in_the_wrong_place(is_right, expected):
    def route(m, x):
        scores = (x @ m.w).sigmoid()
        return scores.gather(-1, (scores + m.balance).topk(2).indices)

    def apply(p, x):
        scores = jax.nn.sigmoid(x @ p["w"])
        biased, chosen = jax.lax.top_k(scores + p["balance"], 2)
        return jnp.take_along_axis(scores, chosen, -1) if is_right else biased

    original = Custom(route, ["balance"], w=torch.randn(4, 6), balance=torch.zeros(6))
    assert verdict(original, (apply, {"w": jnp.zeros((4, 6)), "balance": jnp.zeros(6)})) == expected


@pytest.mark.slow
@each_way
@right_or_wrong
def test_new_running_statistics(weights, is_right, expected):
    class Port(nn.BatchNorm1d):
        def forward(self, x):
            centred = x - (1 if is_right else -1) * self.running_mean
            return centred / (self.running_var + self.eps).sqrt() * self.weight + self.bias

    assert verdict(nn.BatchNorm1d(4), Port(4), weights=weights) == expected


def test_a_converter_that_forgets_a_weight_of_any_constant():
    def model():
        return Custom(lambda m, x: m.gain * m.f(x), gain=torch.full((4,), 0.1), f=nn.Linear(4, 4))

    def forgetful(state):
        return {name: array for name, array in state.items() if name != "gain"}

    first = parity.compare_modules(model(), model(), X, weights=forgetful).findings[0]
    assert (first.where, first.cause) == ("gain", "unfilled_weight")


def test_a_wrong_gelu_behind_a_layer_scale_is_placed_at_the_gelu():
    def apply(p, x):
        hidden = jax.nn.gelu(x @ p["up"])
        return x + p["gain"] * (hidden @ p["down"])

    weights = {"up": 0.02 * torch.randn(4, 6), "down": 0.02 * torch.randn(6, 4)}
    weights["gain"] = torch.full((4,), 1e-6)
    body = lambda m, x: x + m.gain * (m.act(x @ m.up) @ m.down)  # noqa: E731
    params = {name: jnp.zeros(array.shape) for name, array in weights.items()}
    report = parity.compare_modules(Custom(body, act=nn.GELU(), **weights), (apply, params), X)
    assert (report.origin.direction, report.origin.right.operation) == ("forward", "gelu")
    assert (report.first_divergence, report.findings[0].cause) == ("act", "gelu")


def test_names_that_pair_a_zero_matrix_untransposed_are_corrected():
    original = Custom(lambda m, x: x + x @ m.b.T, b=torch.zeros(4, 4))
    report = parity.compare_modules(original, (lambda p, x: x + x @ p["b"], {"b": jnp.eye(4)}), X)
    assert (report.verdict, report.weight_map["b"].transposed) == ("agree", True)


@pytest.mark.parametrize("is_layer", [True, False])
def test_a_padding_row_stays_zero(is_layer):
    def apply(p, ids):
        return jnp.where(ids[:, None] == 0, 0, p["weight"][ids])

    port = apply, {"weight": jnp.zeros((6, 4))}
    layer = nn.Embedding(6, 4, padding_idx=0)
    plain = Custom(lambda m, ids: nn.functional.embedding(ids, m.weight, 0), weight=layer.weight)
    assert verdict(layer if is_layer else plain, port, np.arange(6)) == "agree"


@pytest.mark.parametrize("sign", [1, -1])
def test_an_array_of_one_sign_keeps_it(sign):
    original = Custom(lambda m, x: x * m.w, w=sign * torch.ones(4))
    assert verdict(original, Custom(lambda m, x: x * sign * m.w.abs(), w=torch.ones(4))) == "agree"


def test_a_table_keeps_its_values():
    rates = 0.5 ** torch.arange(4.0)
    original = Custom(lambda m, x: x * m.rates**2, ["rates"], rates=rates)
    port = Custom(lambda m, x: x * m.rates * rates, ["rates"], rates=rates)
    assert verdict(original, port) == "agree"


@pytest.mark.parametrize(
    ("body", "expected"),
    [(lambda m, x: x * m.keep, "agree"), (lambda m, x: x + 0 * m.keep, "differ")],
    ids=["multiplied", "ignored"],
)
def test_a_buffer_that_is_a_condition_gets_zeros_and_ones(body, expected):
    original = Custom(lambda m, x: x.masked_fill(m.keep == 0, 0), ["keep"], keep=torch.ones(5, 4))
    assert verdict(original, Custom(body, ["keep"], keep=torch.ones(5, 4))) == expected


@right_or_wrong
def test_a_model_that_needs_its_own_values_gets_them_perturbed(is_right, expected):
    original = Custom(
        lambda m, x: x * (m.w - 2).log() * m.g, w=torch.full((4,), 3.5), g=torch.ones(4)
    )
    body = lambda m, x: Gain.apply(x * (m.w - 2).log(), m.g, is_right)  # noqa: E731
    report = parity.compare_modules(original, Custom(body, w=torch.ones(4), g=torch.ones(4)), X)
    assert (report.verdict, "perturbed" in str(report)) == (expected, not is_right)


def test_a_model_that_takes_no_other_weights_says_so():
    def body(m, x):
        assert (m.w - 1).abs().max() < 1e-3
        return x * m.w

    report = parity.compare_modules(*(Custom(body, w=torch.ones(4)) for _ in range(2)), X)
    assert "does not run on random weights" in report.notes[0]


@pytest.mark.parametrize(
    ("weights", "expected"), [(lambda s: {"w": s["w"]}, "differ"), ("loaded", "inconclusive")]
)
def test_a_frozen_gain_that_the_port_lacks(weights, expected):
    gain = nn.Parameter(torch.ones(4), requires_grad=False)
    original = Custom(lambda m, x: x @ m.w * m.gain, w=torch.randn(4, 4), gain=gain)
    port = lambda p, x: x @ p["w"], {"w": original.w.detach().numpy()}
    assert parity.compare_modules(original, port, X, weights=weights).verdict == expected


def test_a_frozen_table_that_the_port_computes_is_allowed_its_rounding():
    table = np.sin(np.arange(1, 5) * 0.37)
    frozen = nn.Parameter(torch.tensor(table).float(), requires_grad=False)
    original = Custom(lambda m, x: x @ m.w * m.table, w=torch.randn(4, 4), table=frozen)
    port = lambda p, x: x @ p["w"] * table, {"w": jnp.zeros((4, 4))}
    assert verdict(original, port, weights=lambda state: {"w": state["w"]}) == "agree"


def test_a_converter_that_fills_the_callers_port_leaves_the_originals_weights_in_it():
    def convert(state):
        port.load_state_dict(by_name(state))
        return port

    original, port = nn.Linear(4, 4), nn.Linear(4, 4)
    assert verdict(original, port, weights=convert) == "agree"
    assert torch.equal(port.weight, original.weight)


def test_a_gain_may_exceed_1():
    original = Custom(lambda m, x: x * m.w.sum(), w=torch.ones(16))
    assert (
        verdict(original, Custom(lambda m, x: x * m.w.clamp(max=1).sum(), w=torch.ones(16)))
        == "differ"
    )


def test_a_counter_of_steps_is_advanced():
    assert verdict(*(nn.BatchNorm1d(4, momentum=m) for m in (None, 1.0)), train=True) == "differ"
    assert verdict(*(nn.BatchNorm1d(4, momentum=None) for _ in range(2)), train=True) == "agree"


def test_a_count_in_a_floating_buffer_is_kept():
    model = Custom(lambda m, x: x[:, : int(m.k)], ["k"], k=torch.tensor(2.0))
    assert verdict(model, Custom(lambda m, x: x[:, :2], ["k"], k=torch.tensor(2.0))) == "agree"


def tracker(decay, name="centre", persistent=True):
    def body(m, x):
        if m.training:
            getattr(m, name).lerp_(x.detach().mean(0), 1 - decay)
        return m.f(x)

    module = Custom(body, f=nn.Linear(4, 4))
    module.register_buffer(name, torch.zeros(4), persistent)
    return module


@pytest.mark.parametrize("options", [{}, {"name": "center"}, {"persistent": False}])
@pytest.mark.parametrize(("decay", "expected"), [(0.99, "agree"), (0.01, "differ"), (1, "differ")])
def test_in_training_any_buffers_update_is_compared(options, decay, expected):
    assert verdict(tracker(0.99), tracker(decay, **options), train=True) == expected
    assert verdict(tracker(0.99), tracker(decay, **options)) == "agree"


@pytest.mark.parametrize(("decay", "expected"), [(0.99, "agree"), (0.9, "differ")])
def test_so_is_that_of_an_nnx_variable(decay, expected):
    class Port(nnx.Module):
        def __init__(self):
            self.f, self.centre = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.Variable(jnp.zeros(4))

        def __call__(self, x):
            self.centre.set_value(decay * self.centre[...] + (1 - decay) * x.mean(0))
            return self.f(x)

    assert verdict(tracker(0.99), Port(), train=True) == expected


def scaled(kind):
    values = torch.tensor([0.3, 0.7, 1.1, 1.9])
    scale = values if kind == "buffer" else nn.Parameter(values, requires_grad=kind == "trained")
    return Custom(lambda m, x: x * m.scale, ["scale"] * (kind == "buffer"), scale=scale)


@pytest.mark.parametrize(
    ("ours", "theirs", "causes"),
    [
        ("trained", "buffer", ["trainability"]),
        ("buffer", "trained", ["trainability"]),
        ("trained", "frozen", []),
        ("frozen", "buffer", []),
    ],
)
def test_a_trained_parameter_must_not_be_a_buffer_on_the_other_side(ours, theirs, causes):
    report = parity.compare_modules(scaled(ours), scaled(theirs), X)
    assert [finding.cause for finding in report.findings] == causes


def test_a_port_that_cannot_tell_its_buffers_is_not_blamed():
    assert (
        verdict(scaled("buffer"), (lambda p, x: x * p["scale"], {"scale": jnp.ones(4)})) == "agree"
    )


@pytest.mark.parametrize(
    ("build", "used", "expected"),
    [
        (torch.tril, 5, "agree"),
        (torch.triu, 5, "inconclusive"),
        (torch.zeros_like, 5, "agree"),
        (torch.triu, 1, "agree"),
    ],
    ids=["right", "upside down", "a placeholder", "without effect"],
)
def test_a_persistent_mask_that_the_port_builds_wrongly(build, used, expected):
    def masked(build):
        body = lambda m, x: (x @ x.T).masked_fill(~m.visible, 0)[:used, :used]  # noqa: E731
        return Custom(body, ["visible"], visible=build(torch.ones(5, 5, dtype=torch.bool)))

    assert verdict(masked(torch.tril), masked(build)) == expected
    assert (
        verdict(masked(torch.tril), masked(build), accept=parity.Accept(ignore="visible"))
        == "agree"
    )


@right_or_wrong
def test_dropout_in_place_that_also_drops_the_residual(is_right, expected):
    def block(inplace):
        def body(m, x):
            hidden = m.f(x)
            return m.drop(hidden.clone() if is_right else hidden) + hidden

        return Custom(body, f=nn.Linear(4, 4), drop=nn.Dropout(0.5, inplace))

    assert verdict(block(False), block(True), train=True) == expected


def block(p, x, xp, fault):
    """A gated, low-rank residual block. On a new model's weights, no fault changes its output."""
    cut = torch.detach if xp is torch else jax.lax.stop_gradient
    gain = p["gain"] ** 2 if fault == "gain twice" else p["gain"]
    h = (x + p["bias"]) * gain if fault == "bias first" else x * gain + p["bias"]
    if fault == "gain not in the backward pass":
        h = cut(h) + (x - cut(x)) + (cut(x) * p["gain"] + p["bias"] - cut(h))
    low = (cut(h) if fault == "branch cut" else h) @ p["a"]
    low = xp.sin(low) if fault == "activation" else xp.tanh(low)
    return x + h + p["gate"] * (low @ p["b"])


FAULTS = ["gain twice", "bias first", "gain not in the backward pass", "branch cut", "activation"]
SHAPES = {"gain": (4,), "bias": (4,), "a": (4, 3), "b": (3, 4), "gate": (4,)}
FILLS = {
    "new": lambda name, shape: (
        torch.randn(shape) if name == "a" else torch.full(shape, 1.0 * (name == "gain"))
    ),
    "constant": lambda name, shape: torch.full(shape, 0.1),
    "random": lambda name, shape: torch.randn(shape),
}


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.sampled_from(FAULTS),
    st.sampled_from(list(FILLS)),
    st.sampled_from(["auto", "loaded", dict]),
    st.integers(0, 1),
    st.integers(0, 99),
)
def test_a_planted_fault_is_found_whatever_the_weights(fault, fill, weights, depth, seed):
    torch.manual_seed(seed)
    body = lambda m, x: block(dict(m.named_parameters()), x, torch, None)  # noqa: E731
    layers = [Custom(body, **{n: FILLS[fill](n, s) for n, s in SHAPES.items()}) for _ in range(2)]
    original = nn.Sequential(*layers)
    params = {name: array.numpy() for name, array in original.state_dict().items()}

    def check(fault):
        def apply(p, x):
            for index in range(2):
                own = {name: p[f"{index}.{name}"] for name in SHAPES}
                x = block(own, x, jnp, fault if index == depth else None)
            return x

        return parity.compare_modules(original, (apply, params), X, weights=weights, seed=seed)

    assert (check(None).verdict, check(fault).verdict) == ("agree", "differ")
