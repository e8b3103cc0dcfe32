"""Each framework owns its memory, whatever either does with arguments and results, in any thread."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import parity

SIZES, THREADS, STEPS = (3, 40_000), 4, 30


def in_threads(work):
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


def assert_filled(kept):
    for array, value in kept:
        assert (np.asarray(array.detach() if torch.is_tensor(array) else array) == value).all()


@pytest.mark.parametrize("transform", [lambda fn: fn, jax.jit], ids=["eager", "jit"])
def test_as_jax(transform):
    kept, results = [], []

    def double(x, action):
        y = 2 * x
        if action == "keep":
            kept.append((x.detach(), x[0].item()))
        elif action == "overwrite":
            x.detach().numpy()[1:] = -1
        results.append(y.detach())
        return y

    bridged = parity.as_jax(double)

    def step(action):
        def both(x):
            y, pull = jax.vjp(lambda x: bridged(x + 0, action), x)
            return y, pull(x)[0]

        return transform(both)

    steps = [step(action) for action in ("keep", "overwrite", "nothing")]

    def work(seed):
        rng, own = random.Random(seed), []
        for _ in range(STEPS):
            x = jnp.full(rng.choice(SIZES), value := float(rng.randrange(100)))
            y, slope = jax.block_until_ready(rng.choice(steps)(x))
            for array, expected in (x, value), (y, 2 * value), (slope, 2 * value):
                own.append((array, expected)) if rng.random() < 0.5 else array.delete()
        return own

    with ThreadPoolExecutor(THREADS) as pool:
        arrays = [pair for own in pool.map(work, range(THREADS)) for pair in own]
    for result in results:
        result.fill_(-1)
    assert_filled(arrays + kept)


@pytest.mark.parametrize("jit", [False, True])
def test_as_torch(jit):
    kept = []

    def square(x):
        if not isinstance(x, jax.core.Tracer):
            kept.append((x, float(x[0])))
        return x * x, x

    bridged = parity.as_torch(square, jit=jit)

    def work(seed):
        rng, own = random.Random(seed), []
        for _ in range(STEPS):
            value = float(rng.randrange(100))
            x = torch.full([rng.choice(SIZES)], value, requires_grad=rng.random() < 0.5)
            y, same = bridged(x)
            found = [(x, value), (y, value**2), (same, value)]
            if x.requires_grad:
                found.append((torch.autograd.grad(y.sum(), x)[0], 2 * value))
            for tensor, expected in found:
                if (draw := rng.random()) < 0.4:
                    tensor.detach().fill_(-1)
                elif draw < 0.8:
                    own.append((tensor, expected))
        assert_filled(own)

    in_threads(work)
    assert_filled(kept)


def test_each_thread_gets_its_own_python_number():
    fn = parity.as_jax(lambda x: (2 * x, x[0].item()))

    def work(thread):
        assert {fn(jnp.full(4, float(thread)))[1] for _ in range(200)} == {thread}

    in_threads(work)


def test_trials_in_several_threads_leave_warnings_and_compiling_on():
    def work(_):
        for _ in range(10):
            jax.eval_shape(parity.as_jax(torch.linalg.inv), jnp.ones((2, 2)))  # runs on meta

    work(0)
    filters = list(warnings.filters)
    in_threads(work)
    assert warnings.filters == filters
    assert (
        torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.ones(()))
        == 2
    )
