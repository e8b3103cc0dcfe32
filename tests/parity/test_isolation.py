"""A check leaves the caller's modules, settings and random streams alone, in every thread."""

import copy
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import parity
from tests.helpers.ports import normal

X = 5 + normal(5, 4)
IN_TORCH = {"frameworks": ("torch", "torch")}
CHECKS = {
    "check_gradients": lambda fn: parity.check_gradients(fn, X),
    "compare": lambda fn: parity.compare(fn, fn, X, **IN_TORCH),
    "search": lambda fn: parity.search(fn, fn, X, trials=1, **IN_TORCH),
    "twin": lambda fn: parity.Twin("", fn, fn, [X], **IN_TORCH).run(),
    "call": lambda fn: parity.compare_modules(
        nn.Tanh(), nn.Tanh(), X, torch_call=lambda m, x: fn(x)
    ),
}
HELD = {}


class Tracked(nn.BatchNorm1d):
    def forward(self, x):
        self.latest = x.detach()
        self.running_var = self.running_var * 2
        return super().forward(x)


def through_a_global(x):
    return HELD["norm"].forward(x)


@pytest.mark.parametrize("check", CHECKS.values(), ids=CHECKS)
@pytest.mark.parametrize("is_global", [False, True])
def test_a_module_that_a_function_closes_over_is_left_as_it_was(check, is_global, monkeypatch):
    norm = Tracked(4)
    monkeypatch.setitem(HELD, "norm", norm)
    before = copy.deepcopy(norm.state_dict())
    assert check(through_a_global if is_global else lambda x: norm(x)).ok
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)
    assert not hasattr(norm, "latest")


def test_so_are_a_loose_tensor_and_an_nnx_module():
    mean, norm = torch.zeros(4), nnx.BatchNorm(4, rngs=nnx.Rngs(0))

    def original(x):
        return nn.functional.batch_norm(x, mean, torch.ones(4), training=True)

    assert parity.compare(original, lambda x: norm(x), parity.Constant(X - 5)).verdict == "agree"
    assert not mean.any()
    np.testing.assert_array_equal(norm.mean[...], np.zeros(4, np.float32), strict=True)


def settings():
    return (
        torch.get_default_dtype(),
        list(warnings.filters),
        jax._src.dtypes.lattice_result_type,
        torch.autograd.function.FunctionCtx.mark_non_differentiable,
        torch._dynamo.eval_frame._stance.stance,
        np.random.rand,
        random.random,
    )


def test_checks_in_two_threads_give_the_right_verdicts_and_leave_nothing_behind():
    def check(seed):
        return parity.compare(
            lambda x: x.float() * torch.linspace(0, 1, 4),
            lambda x: x.astype("float32") * jnp.linspace(0, 1 + 1e-9 * (seed % 2), 4),
            X,
            seed=seed,
        ).verdict

    check(0)
    before = settings()
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(check, range(8))) == ["agree", "differ"] * 4
    assert settings() == before


def draw():
    return np.random.rand(), random.random(), torch.rand(()).item()  # noqa: NPY002


def seed_all():
    np.random.seed(1), random.seed(1), torch.manual_seed(1)  # noqa: NPY002


def test_another_thread_keeps_its_dtypes_warnings_and_streams_while_a_check_runs():
    seen = []

    def observe():
        with pytest.raises(UserWarning):
            warnings.warn("mine", stacklevel=1)
        seen.append((torch.zeros(1).dtype, jnp.ones(1, jnp.bfloat16).dtype, draw()))

    def original(x):
        pool.submit(observe).result()
        return x.float().sin()

    def port(x):
        pool.submit(observe).result()
        return jnp.sin(x.astype(jnp.float32))

    seed_all()
    with ThreadPoolExecutor(1) as pool, warnings.catch_warnings():
        warnings.filterwarnings("error", "mine")
        pool.submit(observe).result()
        assert parity.compare(original, port, X).ok
        observe()
    seed_all()
    assert len(seen) > 6
    assert seen == [(torch.float32, jnp.bfloat16, draw()) for _ in seen]


@pytest.mark.parametrize("other_threads", [0, 1])
def test_the_draws_of_the_checked_code_are_undone(other_threads, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1 + other_threads)
    seed_all()
    expected = draw()
    seed_all()
    assert parity.compare(lambda x: x + 0 * sum(draw()), lambda x: x, X).ok
    assert draw() == expected
