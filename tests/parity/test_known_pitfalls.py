"""Each known pitfall is caught with its own hint, and the pair agrees once it is corrected."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

import parity

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 16)).astype(np.float32)
IMAGES = RNG.normal(size=(2, 3, 8, 8)).astype(np.float32)
LOGITS = RNG.normal(size=(4, 200)).astype(np.float32)
LABELS = np.array([3, -100, 150, 7])


def rngs():
    return nnx.Rngs(0)


def gelu(fixed):
    return parity.compare(
        lambda x: functional.gelu(2 * x).sum(0), lambda x: jax.nn.gelu(2 * x, not fixed).sum(0), X
    )


def layer_norm_epsilon(fixed):
    port = nnx.LayerNorm(16, rngs=rngs(), **({"epsilon": 1e-5} if fixed else {}))
    return parity.compare_modules(nn.LayerNorm(16), port, X)


def layer_norm_epsilon_in_a_function(fixed):
    return parity.compare(
        lambda x: functional.layer_norm(x, (16,)).sin(),
        lambda x: jnp.sin(jax.nn.standardize(x, epsilon=1e-5 if fixed else 1e-6)),
        X,
    )


def layer_norm_near_1000(fixed):
    port = nnx.LayerNorm(16, epsilon=1e-5, use_fast_variance=not fixed, rngs=rngs())
    return parity.compare_modules(nn.LayerNorm(16), port, 1000 + X)


def variance(fixed):
    return parity.compare(lambda x: x / x.std(0), lambda x: x / x.std(0, ddof=int(fixed)), X)


class UnbiasedBatchNorm(nnx.BatchNorm):
    def __call__(self, x):
        y, count = super().__call__(x), x.size // x.shape[-1]
        self.var[...] += (1 - self.momentum) * x.reshape(count, -1).var(0) / (count - 1)
        return y


def batch_norm_momentum(fixed):
    port = UnbiasedBatchNorm(3, momentum=0.9 if fixed else 0.99, rngs=rngs())
    return parity.compare_modules(nn.BatchNorm2d(3), port, IMAGES, train=True)


def batch_norm_running_variance(fixed):
    port = (UnbiasedBatchNorm if fixed else nnx.BatchNorm)(3, momentum=0.9, rngs=rngs())
    return parity.compare_modules(nn.BatchNorm2d(3), port, IMAGES, train=True)


def strided_convolution(fixed):
    port = nnx.Conv(3, 4, (3, 3), 2, padding=[(1, 1), (1, 1)] if fixed else "SAME", rngs=rngs())
    return parity.compare_modules(nn.Conv2d(3, 4, 3, 2, padding=1), port, IMAGES)


def ignored_label(fixed, classes=200):
    def port(logits, labels):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(where=labels != -100) if fixed else losses.mean()

    return parity.compare(
        functional.cross_entropy, port, LOGITS[:, :classes], np.minimum(LABELS, classes - 1)
    )


def abs_at_zero(fixed):
    return parity.compare(
        torch.abs, (lambda x: x * jnp.sign(x)) if fixed else jnp.abs, np.array([0.0, -2.0])
    )


def norm_at_zero(fixed):
    port = (lambda x: optax.safe_norm(x, 0.0)) if fixed else jnp.linalg.norm
    return parity.compare(torch.linalg.norm, port, np.zeros(3))


def adamw_decay(fixed):
    port = optax.adamw(1e-3, **({"weight_decay": 1e-2} if fixed else {}))
    return parity.compare_optimizers(lambda params: torch.optim.AdamW(params, 1e-3), port)


def missing_gradient(fixed):
    def fill_in_zeros(params):
        for param in params:
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad

    return parity.compare_optimizers(
        lambda params: (torch.optim.AdamW(params, 1e-3), None, fill_in_zeros if fixed else None),
        optax.adamw(1e-3, weight_decay=1e-2),
        missing_grads=True,
    )


def rmsprop_epsilon(fixed):
    port = optax.rmsprop(1e-2, decay=0.99, eps_in_sqrt=not fixed)
    return parity.compare_optimizers(lambda params: torch.optim.RMSprop(params, 1e-2), port)


def clipping(fixed):
    def like_torch(grads, _):
        return optax.tree.scale(jnp.minimum(1, 1 / (optax.tree.norm(grads) + 1e-6)), grads)

    return parity.compare_optimizers(
        lambda params: (
            torch.optim.SGD(params, 0.1),
            None,
            lambda: nn.utils.clip_grad_norm_(params, 1.0),
        ),
        optax.chain(
            optax.stateless(like_torch) if fixed else optax.clip_by_global_norm(1.0), optax.sgd(0.1)
        ),
    )


FIXES = {
    gelu: "approximate=False",
    layer_norm_epsilon: "epsilon=1e-05",
    layer_norm_epsilon_in_a_function: "epsilon=1e-05",
    layer_norm_near_1000: "use_fast_variance=False",
    variance: "ddof=1",
    batch_norm_momentum: "momentum=0.9",
    batch_norm_running_variance: "(n - 1)",
    strided_convolution: "padding=[(1, 1), (1, 1)]",
    ignored_label: "labels == -100",
    abs_at_zero: "jnp.sign",
    norm_at_zero: "safe_norm",
    adamw_decay: "weight_decay=0.01",
    missing_gradient: "without a gradient",
    rmsprop_epsilon: "eps_in_sqrt=False",
    clipping: "clip_grad_norm_",
}


@pytest.mark.slow
@pytest.mark.parametrize("pitfall", FIXES, ids=lambda pitfall: pitfall.__name__)
def test_a_pitfall_gets_its_own_hint_alone_and_agrees_once_corrected(pitfall):
    report = pitfall(fixed=False)
    assert report.verdict == ("precision" if pitfall is layer_norm_near_1000 else "differ")
    (hint,) = report.hints
    assert FIXES[pitfall] in hint
    assert hint.lower().count("likely") == 1
    pitfall(fixed=True).raise_if_failed()


@pytest.mark.slow
def test_the_ignored_label_is_named_where_optax_gives_nan():
    assert "labels == -100" in ignored_label(False, classes=10).hints[0]


@pytest.mark.slow
def test_two_pitfalls_at_once_are_both_named():
    both_of_batch_norm = parity.compare_modules(
        nn.BatchNorm2d(3), nnx.BatchNorm(3, rngs=rngs()), IMAGES, train=True
    )
    assert "momentum=0.9" in both_of_batch_norm.hints[0]
    assert "(n - 1)" in both_of_batch_norm.hints[0]
    (hint,) = parity.compare(
        lambda x: functional.gelu(functional.layer_norm(x, (16,))),
        lambda x: jax.nn.gelu(jax.nn.standardize(x, epsilon=1e-6)),
        X,
    ).hints
    assert "approximate=False" in hint
    assert "epsilon=1e-05" in hint


@pytest.mark.slow
def test_a_pitfall_that_is_present_but_harmless_is_not_blamed():
    report = parity.compare(
        lambda x: functional.gelu(functional.layer_norm(x, (16,))),
        lambda x: jax.nn.gelu(jax.nn.standardize(x), approximate=False) + 0.01 * x,
        X,
    )
    assert (report.verdict, report.hints) == ("differ", [])


@pytest.mark.parametrize(
    ("port", "words"),
    [
        (lambda x: -x, "a sign"),
        (lambda x: x / 6, "0.16666667 times"),
        (lambda x: x[::-1], "another order"),
        (lambda x: x + 2, "constant term"),
        (jax.lax.stop_gradient, "stop_gradient"),
    ],
)
def test_the_pattern_of_an_error_gives_a_hint(port, words):
    assert words in parity.compare(lambda x: x, port, X).hints[0]


def test_same_padding_is_named_in_pooling():
    report = parity.compare(
        lambda x: functional.max_pool2d(x, 3, 2, 1),
        lambda x: nnx.max_pool(x.transpose(0, 2, 3, 1), (3, 3), (2, 2), "SAME").transpose(
            0, 3, 1, 2
        ),
        IMAGES,
    )
    assert "padding=[(1, 1), (1, 1)]" in report.hints[0]


def test_common_exceptions_get_a_hint():
    assert 'framework="jax"' in parity.check_gradients(jnp.tanh, X).hints[0]
    assert (
        "int64"
        in parity.compare(
            functional.cross_entropy, lambda x, _: x, LOGITS, LABELS.astype("int32")
        ).hints[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("original", "port", "right", "wrong"),
    [
        (
            lambda p: torch.optim.Adam(p, weight_decay=0.01),
            optax.adamw(1e-3, weight_decay=0.01),
            "add_decayed_weights",
            "Pass",
        ),
        (
            torch.optim.AdamW,
            optax.adamw(1e-3, weight_decay=0.01, mask={"weight": True, "bias": False}),
            "`mask`",
            "Pass",
        ),
        (torch.optim.RMSprop, optax.rmsprop(1e-2, eps_in_sqrt=False), "decay=0.99", "eps_in_sqrt"),
        (
            lambda p: (torch.optim.Adam(p), None, lambda p: nn.utils.clip_grad_norm_(p, 1)),
            optax.chain(optax.clip_by_global_norm(1), optax.adam(1e-3)),
            "clip_grad_norm_",
            "1e-12",
        ),
    ],
    ids=["coupled decay", "a decay mask", "RMSprop's decay", "clipping before Adam"],
)
def test_an_optimizers_hint_never_asks_for_what_is_already_set(original, port, right, wrong):
    (hint,) = parity.compare_optimizers(original, port).hints
    assert right in hint
    assert wrong not in hint


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_cube_of_wrong_outputs_is_still_read_as_channels_last(seed):
    torch.manual_seed(seed)
    assert "padding" in strided_convolution(fixed=False).hints[0]


@pytest.mark.slow
def test_the_advice_for_rms_norms_default_epsilon_works():
    advice = "`eps=1.19209e-07` to the torch layer and `epsilon=1.19209e-07` to the Flax layer"
    for epsilon in 1e-6, 1.19209e-07:
        port = nnx.RMSNorm(16, epsilon=epsilon, rngs=rngs())
        assert str(parity.compare_modules(nn.RMSNorm(16), port, X)).count(advice) == 1
    assert advice.replace("Flax layer", "port") in str(
        parity.compare(lambda x: functional.rms_norm(x, [16]), lambda x: port(x), X)
    )
    assert parity.compare_modules(nn.RMSNorm(16, eps=1.19209e-07), port, X).ok
