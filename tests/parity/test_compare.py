import json
import random
from collections import namedtuple

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch.nn import functional

import parity


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def torch_norm(x):
    return functional.layer_norm(x, x.shape[-1:])


def jax_norm(x, eps=1e-5):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + eps)


def kinds(report):
    return {finding.kind for finding in report.findings}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_right_port_agrees_and_a_wrong_epsilon_differs_at_any_dtype(dtype):
    x = normal(4, 16, dtype=dtype)
    report = parity.compare(torch_norm, jax_norm, x)
    assert (report.verdict, report.judged_at, report.findings) == ("agree", "float64", [])
    assert parity.compare(torch_norm, lambda x: jax_norm(x, 1e-6), x).verdict == "differ"


def test_ill_conditioning_is_no_mismatch():
    parity.compare(torch_norm, jax_norm, 1e4 + normal(4, 16)).raise_if_failed()


def test_an_unstable_variance_is_a_matter_of_precision():
    def fast_norm(x):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) - mean**2 + 1e-5)

    report = parity.compare(torch_norm, fast_norm, 1000 + normal(4, 16))
    assert report.verdict == "precision"
    assert "jax" in report.findings[0].message


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_cancellation_is_a_matter_of_precision(dtype):
    x = np.geomspace(1e-11, 1e-9, 20, dtype=dtype)
    assert parity.compare(torch.log1p, lambda x: jnp.log(1 + x), x).verdict == "precision"


def test_a_gradient_that_a_plain_sum_would_hide_is_caught():
    def frozen_softmax(x):
        return jax.lax.stop_gradient(jax.nn.softmax(x))

    report = parity.compare(lambda logits: logits.softmax(-1), frozen_softmax, normal(3, 5))
    assert [(finding.kind, finding.where) for finding in report.findings] == [
        ("gradient", "logits")
    ]


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_a_fault_of_1e_8_is_caught_at_any_scale(scale):
    x = normal(50, dtype=np.float64)
    assert parity.compare(lambda x: scale * x.sin(), lambda x: scale * jnp.sin(x), x).ok
    assert not parity.compare(
        lambda x: scale * x.sin(), lambda x: scale * (1 + 1e-8) * jnp.sin(x), x
    )


def test_one_wrong_element_among_100_000_is_located():
    report = parity.compare(
        torch.exp, lambda x: jnp.exp(x).at[77, 123].multiply(1 + 1e-8), normal(100, 1000)
    )
    assert [finding.index for finding in report.findings] == [(77, 123)] * 2


def test_mask_values_do_not_excuse_their_neighbours():
    x, keep = normal(40, dtype=np.float64), np.arange(40) < 10
    report = parity.compare(
        lambda x, keep: torch.where(keep, x, -1e30),
        lambda x, keep: jnp.where(keep, x + 1e-8, -1e30),
        x,
        keep,
    )
    assert kinds(report) == {"output"}


def test_pytrees_line_up_across_container_types_and_constants_are_not_differentiated():
    Pair = namedtuple("Pair", "total best")
    report = parity.compare(
        lambda p, power: {
            "b": Pair((p["w"] ** power * p["c"].detach()).sum(), p["w"].argmax()),
            "a": 1.5,
        },
        lambda p, power: {"a": 1.5, "b": [(p["w"] ** power * p["c"]).sum(), p["w"].argmax()]},
        {"w": torch.tensor(normal(5)), "c": parity.Constant(jnp.asarray(normal(5, seed=1)))},
        3,
    )
    report.raise_if_failed()
    assert [m.where for m in report.measurements] == [
        "output['b'].total",
        "output['b'].best",
        "output['a']",
        "p['w']",
    ]


@pytest.mark.parametrize(
    ("jax_fn", "kind"),
    [
        (lambda x: x[None], "structure"),
        (lambda x: (x,), "structure"),
        (lambda x: x + 0j, "structure"),
        (lambda x: x.at[0].add(jnp.nan), "output"),
        (lambda x: x.at[0].add(jnp.inf), "output"),
        (lambda x: x.no_such_method(), "exception"),
        (lambda x: "text", "exception"),
    ],
)
def test_each_kind_of_mismatch_is_a_finding(jax_fn, kind):
    report = parity.compare(lambda x: x, jax_fn, normal(3))
    assert (report.verdict, kinds(report)) == ("differ", {kind})
    assert json.loads(report.to_json())["findings"][0]["kind"] == kind
    with pytest.raises(AssertionError, match=kind):
        report.raise_if_failed()


def test_nan_on_both_sides_is_reported_and_nothing_else_is_inconclusive():
    some = parity.compare(torch.log, jnp.log, np.array([-1.0, 2.0]))
    assert (some.verdict, kinds(some)) == ("agree", {"nan"})
    assert parity.compare(torch.log, jnp.log, np.array([-1.0])).verdict == "inconclusive"


def test_complex_gradients_are_compared_under_one_convention():
    z = normal(6) + 1j * normal(6, seed=1)
    parity.compare(
        lambda z: (z * z.conj() * z, z.abs()), lambda z: (z * z.conj() * z, abs(z)), z
    ).raise_if_failed()
    assert not parity.compare(lambda z: z * z.detach(), lambda z: z * z, z).ok


@pytest.mark.parametrize(
    ("torch_fn", "jax_fn", "x"),
    [
        (torch.abs, jnp.abs, [0.0, 1.0]),
        (torch.linalg.norm, jnp.linalg.norm, [0.0, 0.0]),
        (lambda x: x.max(0).values, jnp.max, [1.5, 1.5, 0.3]),
        (lambda x: x.clamp(max=1), lambda x: jnp.minimum(x, 1), [1.0, 0.2]),
    ],
    ids=["abs", "norm", "tie", "clip"],
)
def test_a_mismatch_at_a_non_differentiable_point_differs_and_gets_a_hint(torch_fn, jax_fn, x):
    report = parity.compare(torch_fn, jax_fn, np.array(x))
    assert report.verdict == "differ"
    assert "kink" in report.findings[0].hint


def test_narrowing_inside_is_no_mismatch_but_a_fault_beside_it_is():
    def torch_rms(x):
        return (x.float() * x.float().square().mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    def jax_rms(x, eps=0.0):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)

    report = parity.compare(torch_rms, jax_rms, normal(4, 16))
    assert (report.verdict, report.judged_at) == ("agree", "float64")
    assert "torch narrows to float32" in str(report)
    assert parity.compare(torch_rms, lambda x: jax_rms(x, 1e-9), normal(4, 16)).verdict == "differ"
    mirrored = parity.compare(
        torch.sin, lambda x: jnp.sin(x.astype(jnp.float32)).astype(x.dtype), normal(9)
    )
    assert (mirrored.verdict, mirrored.judged_at) == ("agree", "float64")


def test_a_float32_mask_is_no_narrowing():
    report = parity.compare(
        lambda x: x * (x > 0).float(),
        lambda x: (1 + 1e-8) * x * (x > 0).astype(jnp.float32),
        normal(9),
    )
    assert (report.verdict, report.judged_at) == ("differ", "float64")


def test_a_side_that_cannot_run_in_float64_is_judged_at_float32():
    def kernel(x):
        assert x.dtype == torch.float32
        return x.sin()

    report = parity.compare(kernel, jnp.sin, normal(3, 8, dtype=np.float64))
    assert (report.verdict, report.judged_at) == ("agree", "float32")
    assert "torch cannot run in float64" in str(report)


@pytest.mark.parametrize("seed", [-1, None, 0.5])
@pytest.mark.parametrize(
    "check",
    [
        lambda seed: parity.compare(torch.sin, jnp.sin, normal(3), seed=seed),
        lambda seed: parity.search(torch.sin, jnp.sin, normal(3), seed=seed),
        lambda seed: parity.check_gradients(torch.sin, normal(3), seed=seed),
        lambda seed: parity.compare_modules(
            torch.nn.Identity(), nnx.Sequential(), normal(3), seed=seed
        ),
        lambda seed: parity.compare_optimizers(torch.optim.SGD, optax.sgd(1e-3), seed=seed),
    ],
    ids=["compare", "search", "gradients", "modules", "optimizers"],
)
def test_a_bad_seed_is_refused_and_not_blamed_on_the_sides(check, seed):
    with pytest.raises((TypeError, ValueError), match=f"seed is {seed}"):
        check(seed)


def test_dropout_is_named():
    report = parity.compare(lambda x: functional.dropout(x, 0.5), lambda x: x, normal(50))
    assert kinds(report) == {"nondeterministic"}
    assert "torch disagrees with itself" in str(report)


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_global_state_is_restored(error):
    def unruly(x):
        torch.rand(1), random.random(), np.random.rand()  # noqa: NPY002
        if error:
            raise error
        return x.mul_(2)

    def world():
        legacy = np.random.get_state()[1:3]  # noqa: NPY002
        settings = torch.get_default_dtype(), jax.config.jax_enable_x64, np.geterr()
        return x.tolist(), torch.get_rng_state().tolist(), random.getstate(), repr(legacy), settings

    x = normal(4, dtype=np.float64)
    before = world()
    try:
        with torch.no_grad():
            assert parity.compare(unruly, lambda x: 2 * x, x).ok == (error is None)
    except KeyboardInterrupt:
        assert error is KeyboardInterrupt
    assert world() == before
