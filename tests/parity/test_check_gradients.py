import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import parity


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def skewed(x, factor):
    """The identity, with its gradient multiplied by `factor`."""
    return x.detach() + (x - x.detach()) * factor


def counted(fn):
    def wrapper(*args):
        wrapper.calls += 1
        return fn(*args)

    wrapper.calls = 0
    return wrapper


SMOOTH = {
    "tanh": (torch.tanh, normal(40)),
    "scalar loss": (lambda x: x.log_softmax(-1)[:, 0].mean(), normal(8, 5)),
    "fast wave": (lambda x: (1e4 * x).sin(), normal(40)),
    "tiny inputs": (lambda x: x / x.norm(), 1e-20 * normal(40)),
    "huge inputs": (torch.log, 1e20 * np.exp(normal(40))),
    "wide range": (torch.log, np.geomspace(1e-12, 1e3, 40)),
    "offset": (lambda x: torch.nn.functional.layer_norm(x, (40,)), 1e4 + normal(40)),
    "at zero": (torch.exp, np.zeros(5)),
    "relu": (torch.relu, normal(10_000)),
    "complex": (lambda z: z * z.abs(), normal(9) + 1j * normal(9, seed=1)),
}


@pytest.mark.parametrize(("fn", "x"), SMOOTH.values(), ids=SMOOTH)
def test_a_right_derivative_passes_and_a_fault_of_1e_6_does_not(fn, x):
    for seed in range(3):
        parity.check_gradients(fn, x, seed=seed).raise_if_failed()
        assert (
            parity.check_gradients(lambda x: fn(skewed(x, 1 + 1e-6)), x, seed=seed).verdict
            == "differ"
        )


@pytest.mark.parametrize(
    "fn", [torch.tanh, lambda x: x.sin().sum(), torch.relu], ids=["map", "sum", "relu"]
)
@pytest.mark.slow
def test_a_million_inputs_pass_in_fewer_than_50_evaluations(fn):
    fn = counted(fn)
    assert parity.check_gradients(fn, normal(1_000_000)).ok
    assert fn.calls < 50


def test_one_wrong_element_is_found_in_logarithmically_many_evaluations():
    calls = []
    for size in (10, 1000, 100_000):
        factor = torch.ones(size, dtype=torch.float64)
        factor[size // 3] = 1.001
        fn = counted(lambda x, factor=factor: skewed(x, factor).exp().sum())
        (finding,) = parity.check_gradients(fn, x := normal(size)).findings
        assert finding.index == (size // 3,)
        assert finding.error == pytest.approx(1e-3 * np.exp(x[size // 3]), rel=1e-2)
        calls.append(fn.calls)
    assert calls[2] - calls[1] <= 1.5 * (calls[1] - calls[0])


def test_each_wrong_input_is_named():
    def fn(a, b, c):
        return skewed(a, 2) * b + c.detach()

    report = parity.check_gradients(fn, normal(4), normal(4, seed=1), 1e-20 * normal(4))
    assert {finding.where for finding in report.findings} == {"a", "c"}


def test_a_wrong_custom_vjp_is_caught():
    def square(slope):
        fn = jax.custom_vjp(lambda x: x * x)
        fn.defvjp(lambda x: (x * x, x), lambda x, g: (slope * x * g,))
        return fn

    assert parity.check_gradients(square(2), normal(5), framework="jax").ok
    assert not parity.check_gradients(square(2.00001), normal(5), framework="jax").ok


def test_a_backward_that_ignores_its_cotangent_is_caught():
    fn = jax.custom_vjp(jnp.sum)
    fn.defvjp(lambda x: (x.sum(), x), lambda x, _: (jnp.ones_like(x),))
    assert not parity.check_gradients(fn, normal(5), framework="jax").ok


def test_at_a_non_differentiable_point_the_derivative_is_checked_nearby():
    x = np.array([0.0, 0.0, 1.0, -1.0])
    report = parity.check_gradients(torch.relu, x)
    assert report.ok
    assert "kink" in report.notes[0]
    assert not parity.check_gradients(lambda x: skewed(x, 1.001).relu(), x).ok


@pytest.mark.parametrize("seed", range(5))
def test_a_value_that_is_all_cancellation_raises_no_false_alarm(seed):
    confident = 30 * np.eye(4, 16) + normal(4, 16, seed=seed)
    parity.check_gradients(
        torch.nn.functional.cross_entropy, confident, np.arange(4)
    ).raise_if_failed()


def test_a_nan_gradient_is_a_finding():
    report = parity.check_gradients(jnp.linalg.norm, np.zeros(3), framework="jax")
    assert report.verdict == "differ"
    assert "NaN" in report.findings[0].message


def test_a_function_that_narrows_is_widened():
    report = parity.check_gradients(lambda x: x.float().sin().double(), normal(30))
    assert (report.verdict, report.judged_at) == ("agree", "float64")
    assert not parity.check_gradients(
        lambda x: skewed(x, 1 + 1e-6).float().sin().double(), normal(30)
    ).ok


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_order_2_checks_the_derivative_of_the_backward_pass(framework):
    freeze = {"torch": torch.detach, "jax": jax.lax.stop_gradient}[framework]

    def tangent_line(x):
        return freeze(x) ** 3 + 3 * freeze(x) ** 2 * (x - freeze(x))

    assert parity.check_gradients(lambda x: x**3, normal(6), framework=framework, order=2).ok
    assert parity.check_gradients(tangent_line, normal(6), framework=framework).ok
    report = parity.check_gradients(tangent_line, normal(6), framework=framework, order=2)
    assert "second derivative" in report.findings[0].message


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((np.arange(3),), {}, "no gradient to check"),
        ((normal(3),), {"order": 3}, "order is 3"),
        ((normal(3),), {"framework": "numpy"}, "framework is 'numpy'"),
    ],
)
def test_a_wrong_call_is_refused(args, options, message):
    with pytest.raises(ValueError, match=message):
        parity.check_gradients(torch.sin, *args, **options)


@pytest.mark.parametrize(("fn", "x"), [(lambda x: x * x.detach(), 2.0), (torch.sqrt, 0.0)])
def test_the_finding_on_a_scalar_names_no_element(fn, x):
    (finding,) = parity.check_gradients(fn, np.array(x)).findings
    assert finding.message.startswith("the derivative is")
