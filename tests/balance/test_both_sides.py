"""What must hold for the balancer on both sides."""

import itertools
import json
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from torchjd import aggregation
from torchjd.linalg import QuadprogProjector

from jax_impl.balance import _random as jax_random
from parity._checks.twin import gather_checks
from parity.twins.balance import TWINS, problem, train_by_hand, train_in_jax, train_in_torch
from tests.helpers.balance_sides import SIDES, plain_terms
from torch_impl.balance import _random as torch_random
from twinspec.balance import COMBINERS, WEIGHTINGS, LossTerm, Ramp, ReLoBRaLoStyle

GOLDEN = json.loads(Path(__file__).with_name("balance_traces.json").read_text())
TRACED = {
    "fixed": "fixed",
    "gradient_statistics": "gradient_statistics",
    "relobralo_style lookback=1": ReLoBRaLoStyle(lookback=1),
    "relobralo_style lookback=0": ReLoBRaLoStyle(lookback=0),
}
V = np.array([1.0, -2.0, 0.5])
DEGENERATE = {
    "all zero": [0 * V] * 3,
    "main zero": [0 * V, V, -V],
    "one zero": [V, 0 * V, V[::-1]],
    "equal": [V, V, V],
    "parallel": [V, 3 * V, 0.1 * V],
    "opposite": [V, -V, -3 * V],
    "cancelling": [V, V[::-1], -V - V[::-1]],
}

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(params=SIDES)
def make(request):
    return SIDES[request.param]


def families(count=40, terms=4):
    """Gradients that conflict often, with norms up to 1e4 apart, in few and in many dimensions."""
    rng = np.random.default_rng(0)
    for index in range(count):
        grads = rng.standard_normal((terms, 12)) * (np.arange(12) < (2, 4, 12)[index % 3])
        yield (
            grads
            / np.linalg.norm(grads, axis=1, keepdims=True)
            * 10 ** rng.uniform(-2, 2, (terms, 1))
        )


@pytest.mark.parametrize("trace", TRACED)
@pytest.mark.parametrize("ramped", [False, True])
def test_golden_traces(make, trace, ramped):
    terms = [LossTerm(**term) for term in GOLDEN["terms"]]
    source = GOLDEN
    if ramped:
        source = GOLDEN["ramped"]
        terms = [replace(term, schedule=Ramp(**source["schedules"][term.name])) for term in terms]
    side = make(terms, TRACED[trace], "protect_main")
    expected = source["expected"][trace]
    for step, given in enumerate(GOLDEN["steps"]):
        grad, report = side.step(given["raw_grads"], given["raw"], step)
        weights = list(report.weights.values())
        np.testing.assert_allclose(weights, expected["weights"][step], rtol=0, atol=1e-7)
        np.testing.assert_allclose(grad, expected["protect_main_gradient"][step], rtol=0, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        *itertools.product(problem.SETTINGS, ["sum"], [False]),
        *zip(problem.SETTINGS, itertools.cycle(COMBINERS[1:]), itertools.repeat(False)),
        *zip(problem.SETTINGS, itertools.cycle(COMBINERS[::-1]), itertools.repeat(True)),
    ],
    ids=str,
)
def test_both_sides_and_the_reference_agree_to_1e_9_over_200_steps(method):
    case = problem.make_case()
    tensors = jax.tree.map(torch.from_numpy, case)
    results = [train(*method, *tensors) for train in (train_in_torch, train_by_hand)]
    ours, reference = ([x.detach().numpy() for x in jax.tree.leaves(one)] for one in results)
    mirror = jax.tree.leaves(train_in_jax(*method, *case))
    for one, other in (ours, reference), (mirror, reference), (ours, mirror):
        for left, right in zip(one, other, strict=True):
            np.testing.assert_allclose(left, right, rtol=0, atol=1e-9)


@pytest.mark.optimized
def test_a_registered_twin_passes():
    gather_checks(TWINS)[2].run().raise_if_failed()


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("seed", [0, 2**31, 2**64 - 1])
def test_draws_are_equal_on_both_sides(seed, wide):
    with jax.enable_x64(wide):
        for step in 0, 1, 2**31 - 1:
            orders = jax_random.random_permutations(seed, step, 5).tolist()
            assert orders == torch_random.random_permutations(seed, step, 5)
        coins = jax.vmap(lambda step: jax_random.bernoulli(seed, step, 0.3))(
            np.arange(4000)
        ).tolist()
    assert coins == [torch_random.bernoulli(seed, step, 0.3) for step in range(4000)]
    assert np.mean(coins) == pytest.approx(0.3, abs=0.025)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("combiner", "peer", "tolerance"),
    [
        ("sum", aggregation.Sum(), 1e-12),
        ("config", aggregation.ConFIG(), 1e-10),
        ("upgrad", aggregation.UPGrad(projector=QuadprogProjector(reg_eps=1e-13)), 1e-9),
        ("upgrad", aggregation.UPGrad(), 1e-3),  # its default adds 1e-4 to the diagonal
        (
            "mgda",
            aggregation.MGDA(epsilon=1e-12, max_iters=3000),
            1e-3,
        ),  # Frank-Wolfe is slow to end
    ],
)
def test_torchjd_agrees_on_well_scaled_gradients(make, combiner, peer, tolerance):
    side = make(plain_terms(4), combiner=combiner)
    for grads in np.random.default_rng(0).standard_normal((8, 4, 20)):
        np.testing.assert_allclose(side.step(grads)[0], peer(torch.tensor(grads)), atol=tolerance)


def test_torchjd_agrees_on_pcgrad_given_the_same_orders(make, monkeypatch):
    side = make(plain_terms(4), combiner="pcgrad", seed=3)
    for step, grads in enumerate(np.random.default_rng(0).standard_normal((8, 4, 3))):
        orders = iter(torch.tensor(torch_random.random_permutations(3, step, 4)))
        monkeypatch.setattr(torch, "randperm", lambda *_, orders=orders, **__: next(orders))
        peer = aggregation.PCGrad()(torch.tensor(grads))
        np.testing.assert_allclose(side.step(grads, step=step)[0], peer, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("combiner", COMBINERS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-3)])
def test_scaling_all_gradients_scales_the_result(make, combiner, dtype, tolerance):
    with jax.enable_x64(dtype is np.float64):
        side = make(plain_terms(4), "gradient_statistics", combiner)
        for grads in families(12):
            expected = side.step(grads.astype(dtype))[0]
            for factor in 1e-12, 1e-5, 1e6, 1e12:
                found = side.step((factor * grads).astype(dtype))[0] / factor
                np.testing.assert_allclose(
                    found, expected, rtol=0, atol=tolerance * abs(grads).max()
                )


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "slack"), [(np.float64, 1e-12), (np.float32, 1e-5)])
def test_protect_main_keeps_the_main_gradient_and_upgrad_opposes_none(make, dtype, slack):
    with jax.enable_x64(dtype is np.float64):
        protecting, projecting = (
            make(plain_terms(4), combiner=c) for c in ("protect_main", "upgrad")
        )
        for grads in families():
            norms = np.linalg.norm(grads, axis=1)
            units, least = grads / norms[:, None], -slack * norms.sum()
            assert protecting.step(grads.astype(dtype))[0] @ units[0] - norms[0] >= least
            assert (units @ projecting.step(grads.astype(dtype))[0]).min() >= least


@pytest.mark.parametrize(
    ("grads", "protected", "projected"),
    [
        ([[1e-3, 0], [-5e-3, 1e-3]], [1e-3, 1e-3], [1e-3 / 52, 31e-3 / 52]),
        ([[1, 0], [-100, 100]], [1, 100], [0.25, 50.25]),
    ],
)
def test_the_cases_that_an_absolute_epsilon_gets_wrong(make, grads, protected, projected):
    for combiner, expected in ("protect_main", protected), ("upgrad", projected):
        found = make(plain_terms(2), combiner=combiner).step(np.array(grads, float))[0]
        np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("weighting", "combiner"), [*zip(WEIGHTINGS, itertools.cycle(COMBINERS))])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_degenerate_gradients_and_losses_stay_finite(make, weighting, combiner, dtype):
    with jax.enable_x64(dtype is np.float64):
        side = make(plain_terms(3), weighting, combiner)
        losses = [[0, 0, 0], [-1, 0, 1e-30], [1e30, -1e30, 1], [1, 1, 1]] * 2
        for index, (grads, raw) in enumerate(zip(DEGENERATE.values(), losses, strict=False)):
            grad, report = side.step(np.array(grads, dtype), raw, 10 * index)
            weights = np.array(list(report.weights.values()))
            assert np.linalg.norm(grad) <= 3.01 * weights @ np.linalg.norm(grads, axis=1)
            json.dumps(side.state_dict(), allow_nan=False)


@pytest.mark.parametrize("combiner", ["sum", "protect_main", "mgda"])
def test_inactive_terms_may_be_nan_and_all_may_be_inactive(make, combiner):
    terms = [
        LossTerm("a", main=True, schedule=Ramp(start=2)),
        LossTerm("b", schedule=Ramp(start=1)),
    ]
    side = make(terms, "gradient_statistics", combiner)
    assert not side.step([V * np.nan] * 2, [np.nan] * 2, 0)[0].any()
    grad, report = side.step([V * np.nan, V], [np.nan, 1], 1)
    np.testing.assert_allclose(grad, V)
    assert report.to_dict()["weights"] == {"a": 0, "b": 1}


def test_a_users_combiner_gets_the_weighted_gram_matrix(make):
    terms = [LossTerm("a", main=True, weight=2), LossTerm("off", weight=0), LossTerm("b", scale=4)]
    grad, _ = make(terms, combiner=lambda gram: gram.diagonal() ** -0.5).step(
        [[3.0, 0], [9, 9], [0, 8]]
    )
    np.testing.assert_allclose(grad, [1, 1])
    with pytest.raises(ValueError, match="must return 2 coefficients"):
        make(terms, combiner=lambda gram: gram).step(np.eye(3))


def run(side, steps, **options):
    rng = np.random.default_rng(0)
    grads = rng.standard_normal((40, 4, 5))
    raw = rng.uniform(1, 2, (40, 4))
    return [side.step(grads[step], raw[step], step, **options)[0] for step in steps]


@pytest.mark.slow
@pytest.mark.parametrize("weighting", problem.SETTINGS)
def test_a_resumed_run_equals_an_uninterrupted_one_on_either_side(make, weighting):
    settings = problem.TERMS, problem.SETTINGS[weighting], "pcgrad"
    first = make(*settings)
    run(first, range(15))
    saved = json.loads(json.dumps(first.state_dict()))
    expected = run(first, range(15, 40))
    for other in SIDES.values():
        resumed = other(*settings)
        resumed.load(saved)
        np.testing.assert_allclose(
            run(resumed, range(15, 40)), expected, rtol=0, atol=0 if other is make else 1e-12
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weighting", "combiner"),
    [("fixed", "sum"), ("relobralo", "sum"), ("annealing", "sum"), ("fixed", "upgrad")],
)
def test_diagnostics_change_no_result(make, weighting, combiner):
    quiet, asked, periodic = (
        make(problem.TERMS, weighting, combiner, diagnostics_every=every)
        for every in (None, None, 3)
    )
    expected = run(quiet, range(25))
    np.testing.assert_array_equal(run(asked, range(25), diagnostics=True), expected)
    np.testing.assert_array_equal(run(periodic, range(25)), expected)
    assert quiet.state_dict() == asked.state_dict() == periodic.state_dict()


def test_the_report_holds_each_metric_and_saves_as_json(make, tmp_path):
    terms = [
        LossTerm("a", main=True),
        LossTerm("b", weight=3, scale=10, unit="Pa²", schedule=Ramp(0, 4)),
    ]
    side = make(terms, combiner="protect_main")
    grads = [[2.0, 0], [-30, 40]]
    side.step(grads, [1, 20], 1)
    side.step(grads, [2, 40], 2)[1].save(tmp_path / "report.json")
    saved = json.loads(
        (tmp_path / "report.json").read_text(), parse_float=lambda x: round(float(x), 9)
    )
    assert saved == {
        "format": "gradtwin balance report",
        "format_version": 1,
        "step": 2,
        "units": {"a": "", "b": "Pa²"},
        "raw": {"a": 2, "b": 40},
        "normalized": {"a": 2, "b": 4},
        "ema": {"a": 1.05, "b": 2.1},
        "activation": {"a": 1, "b": 0.5},
        "weights": {"a": 1, "b": 1.5},
        "grad_norms": {"a": 2, "b": 5},
        "cosines": {"a": {"a": 1, "b": -0.6}, "b": {"a": -0.6, "b": 1}},
        "projections": {"b": {"projected": True, "cosine_before": -0.6, "cosine_after": 0}},
    }


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"format_version": 2}, "upgrade gradtwin"),
        ({"format": None}, "something else"),
        ({"weighting": "annealing"}, "'annealing', not 'fixed'"),
        ({"terms": {"t0": {}}}, r"\['t0'\], not \['t0', 't1'\]"),
        ({"terms": {"t0": {}, "t1": {}}}, "'first' of term 't0'"),
    ],
)
def test_a_foreign_state_is_refused(make, damage, message):
    side = make(plain_terms(2))
    with pytest.raises(ValueError, match=message):
        side.load(side.state_dict() | damage)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"terms": [LossTerm("a")], "combiner": "protect_main"}, "and protect_main needs one"),
        ({"terms": [LossTerm("a")], "weighting": "annealing"}, "is main, and annealing needs one"),
        ({"terms": []}, "terms is empty"),
        ({"terms": [LossTerm("a", True), LossTerm("b", True)]}, r"\['a', 'b'\] are all main"),
        ({"terms": [LossTerm("a", True), LossTerm("a")]}, "two terms are called 'a'"),
        ({"weighting": "relobralo-style"}, "relobralo_style"),
        ({"combiner": "PCGrad"}, "pcgrad"),
        ({"seed": -1}, "seed is -1"),
    ],
)
def test_bad_settings_are_named(make, settings, message):
    with pytest.raises(ValueError, match=message):
        make(**{"terms": plain_terms(2)} | settings)


@pytest.mark.parametrize("name", ["protect_main", "pcgrad"])
def test_one_of_our_combiners_as_a_function_is_the_same_as_its_name(make, name):
    package = sys.modules[type(make(plain_terms(1)).balancer).__module__.rpartition(".")[0]]
    by_name, by_function = (
        run(make(problem.TERMS, combiner=c), range(9)) for c in (name, getattr(package, name))
    )
    np.testing.assert_array_equal(by_function, by_name)


@pytest.mark.parametrize("combiner", ["sum", "protect_main"])
def test_a_combined_gradient_that_overflows_is_refused(make, combiner):
    side = make([LossTerm("a", main=True), LossTerm("b", weight=1000)], combiner=combiner)
    assert side.step(np.array([[1, 0], [0, 60]], np.float16))[0].tolist() == [1, 60000]
    with pytest.raises(ValueError, match="combined gradient is not finite"):
        side.step(np.array([[1, 0], [0, 100]], np.float16), step=1)
    assert side.state_dict()["calls"] == 1


def test_numpy_scalars_as_settings_lose_no_precision(make):
    side = make([LossTerm("a", main=True, scale=np.float16(3), weight=np.float32(1))])
    assert side.step([[1.0]])[0] == 1 / 3
