"""A JAX side is traced and compiled once for each precision, and still behaves as it does eagerly."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import parity
from tests.helpers.ports import normal

X = normal(5, 4)


def tower(depth):
    original = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(depth)))
    return original, {f"{index}.kernel": jnp.zeros((4, 4)) for index in range(depth)}


def chain(p, x):
    for index in range(len(p)):
        x = x @ p[f"{index}.kernel"]
    return x


@pytest.mark.parametrize("weights", ["auto", "converter"])
def test_a_right_port_is_compiled_three_times_and_freed_afterwards(weights):
    (original, params), events, calls = tower(3), [], []

    def listen(name, *_, **__):
        events.append(name)

    def convert(state):
        return {name.replace("weight", "kernel"): array.T for name, array in state.items()}

    def apply(p, x):
        calls.append(None)
        return chain(p, x)

    alive = len(jax.devices()[0].client.live_executables())
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        options = {"weights": convert} if weights == "converter" else {}
        assert parity.compare_modules(original, (apply, params), X, explore=False, **options).ok
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert sum("backend_compile" in name for name in events) == 3  # forward, and both at two dtypes
    assert len(calls) <= 6
    assert len(jax.devices()[0].client.live_executables()) <= alive


@pytest.mark.parametrize(("factor", "verdict"), [(1, "agree"), (1 + 1e-9, "differ")])
def test_a_port_that_branches_on_values_runs_eagerly(factor, verdict):
    def apply(p, x):
        return chain(p, factor * x if (x < 99).all() else 0 * x)

    original, params = tower(1)
    assert parity.compare_modules(original, (apply, params), X).verdict == verdict


@pytest.mark.slow
def test_a_long_unrolled_recurrence_compiles():
    def recurrence(tanh):
        step = lambda w, state, row: state / 2 + tanh(state @ w + row)  # noqa: E731
        return lambda x, w: functools.reduce(functools.partial(step, w), x)

    assert parity.compare(
        recurrence(torch.tanh), recurrence(jnp.tanh), normal(30, 8), normal(8, 8) / 2
    ).ok


@pytest.mark.slow
def test_a_chain_of_thousands_of_elementwise_operations_does_not_crash_the_compiler():
    def chain_of(sin):
        return lambda x: functools.reduce(lambda x, _: sin(x), range(4000), x)

    assert parity.compare(chain_of(torch.sin), chain_of(jnp.sin), parity.Constant(X)).ok


def test_code_that_reads_an_integer_input_is_traced_again_for_other_values():
    def sliced(x, length):
        return x[: int(length)] ** 2

    twin = parity.Twin("slice", sliced, sliced, [(X, np.array(2)), (X, np.array(3))])
    assert (twin.run().verdict, twin.run().notes) == ("agree", [])


def test_state_in_python_is_not_frozen_into_a_trace():
    count = itertools.count()
    (finding,) = parity.compare(torch.sin, lambda x: jnp.sin(x) * (1 + next(count)), X).findings
    assert finding.kind == "nondeterministic"


def test_a_table_that_a_port_caches_holds_no_tracer():
    table = functools.cache(lambda: jax.nn.relu(jnp.arange(4.0)) + 1)
    original, params = tower(1)
    port = lambda p, x: chain(p, x) * table(), params
    call = lambda model, x: model(x) * torch.arange(1, 5)  # noqa: E731
    assert parity.compare_modules(original, port, X, torch_call=call).ok
    np.testing.assert_array_equal(table(), np.arange(1, 5, dtype=np.float32), strict=True)


def test_a_kind_of_layer_that_the_port_transposes_pairs_by_name_alone(monkeypatch):
    class Dense(nn.Module):
        def __init__(self, *shape):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(shape))

        def forward(self, x):
            return x @ self.weight

    monkeypatch.delattr("parity._pairing.matching.pair_by_execution")
    params = {"0.kernel": jnp.zeros((4, 4)), "1.kernel": jnp.zeros((6, 4))}
    port = lambda p, x: x @ p["0.kernel"].T @ p["1.kernel"].T, params
    report = parity.compare_modules(nn.Sequential(Dense(4, 4), Dense(4, 6)), port, X)
    assert report.ok
    assert all(source.transposed for source in report.weight_map.values())
