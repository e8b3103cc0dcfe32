"""Held weights, schedules and users' own weightings, on both sides."""

import json

import numpy as np
import optax
import pytest

from parity.twins.balance import problem
from tests.helpers.balance_sides import SIDES, plain_terms
from twinspec.balance import CustomWeighting, LossTerm, Ramp

GRADS = np.random.default_rng(0).standard_normal((4, 5))

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(params=SIDES)
def make(request):
    return SIDES[request.param]


def weights_of(report):
    return np.array(list(report.weights.values()))


@pytest.mark.slow
@pytest.mark.parametrize("weighting", ["fixed", "gradient_statistics", "relobralo", "gradnorm"])
def test_held_weights_are_the_last_updates_at_any_step_and_after_a_resume(make, weighting):
    side, raw = make(problem.TERMS, weighting), np.array([5.0, 2, 3, 4])
    report = side.step(GRADS, raw, 40, update=False)[1]
    np.testing.assert_allclose(weights_of(report), [2, 1, 0.25, 0.27])
    for step in 30, 31:
        expected, report = side.step(GRADS, raw * step, step)
    saved, resumed = json.dumps(side.state_dict()), make(problem.TERMS, weighting)
    resumed.load(json.loads(saved))
    for each, step in (side, 0), (side, 170), (resumed, 31):
        grad, held = each.step(2 * GRADS, raw, step, update=False)
        np.testing.assert_array_equal(weights_of(held), weights_of(report))
        np.testing.assert_allclose(grad, 2 * expected)
        assert held.total == pytest.approx(weights_of(report) @ [1, 2, 6, 4])
        assert json.dumps(each.state_dict()) == saved


def test_a_term_that_was_inactive_at_the_last_update_stays_out(make):
    side = make([LossTerm("a"), LossTerm("b", schedule=Ramp(start=5))], combiner="upgrad")
    side.step(GRADS[:2])
    grad, report = side.step([GRADS[0], GRADS[1] * np.nan], [3, np.nan], 9, update=False)
    np.testing.assert_allclose(grad, GRADS[0])
    assert report.total == 3


@pytest.mark.parametrize(
    "weighting", ["fixed", "annealing", "relobralo_style", "gradient_statistics"]
)
def test_a_releases_state_holds_its_last_weights_or_says_that_it_cannot(make, weighting):
    terms = [LossTerm("a", main=True), LossTerm("b", weight=3)]
    side = make(terms, weighting)
    side.step(GRADS[:2], [1, 2])
    expected, _ = side.step(GRADS[:2], [3, 1], 10)
    saved = side.state_dict()
    for record in saved["terms"].values():
        del record["weight"]
    side.load(saved)
    if weighting == "gradient_statistics":
        assert side.state_dict() == saved
        with pytest.raises(ValueError, match="last weights"):
            side.step(GRADS[:2], update=False)
        side.step(GRADS[:2], step=11)
    np.testing.assert_allclose(side.step(GRADS[:2], update=False)[0], expected)


def test_any_function_is_a_schedule(make):
    falling = optax.linear_schedule(1.0, 0.0, 4)
    side = make([LossTerm("a"), LossTerm("b", weight=2, schedule=falling)])
    np.testing.assert_allclose(side.step(np.eye(2), step=1)[0], [1, 1.5])
    np.testing.assert_allclose(side.step([[1, 0], [np.nan, 1]], [1, np.nan], 4)[0], [1, 0])
    with pytest.raises(ValueError, match=r"schedule of term 'a' gave -1\.0"):
        make([LossTerm("a", schedule=lambda step: 1 - step)]).step(np.eye(1), step=2)


def test_a_function_as_weighting_gets_its_own_last_factors(make):
    terms = [LossTerm("a"), LossTerm("off", weight=0), LossTerm("b", weight=3, scale=2)]
    side = make(terms, lambda given: given.factors * given.losses / given.losses.max())
    side.step(np.eye(3), [2, np.nan, 8])
    np.testing.assert_allclose(weights_of(side.step(np.eye(3), [2, 9, 8], 1)[1]), [0.25, 0, 3])
    inverse = CustomWeighting(lambda given: 1 / given.grad_norms, needs_grad_norms=True)
    np.testing.assert_allclose(make(terms, inverse).step(5 * np.eye(3))[0], [1, 0, 3])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda given: given.losses.sum(), "must return 2 factors"),
        (lambda given: -given.losses, "0 or more"),
    ],
)
def test_a_bad_weighting_is_named(make, function, message):
    side = make(plain_terms(2), function)
    with pytest.raises(ValueError, match=message):
        side.step(np.eye(2))
    assert side.state_dict()["calls"] == 0


@pytest.mark.slow
def test_the_learned_weightings_settle_where_their_papers_say(make):
    terms, grads = [LossTerm("a"), LossTerm("b")], np.diag([1.0, 3.0])
    for weighting, expected in ("uncertainty", [1, 1 / 3]), ("gradnorm", [1.5, 0.5]):
        side = make(terms, weighting)
        reports = [side.step(grads, [0.5, 1.5], step)[1] for step in range(400)]
        mean = np.mean([weights_of(report) for report in reports[-50:]], axis=0)
        np.testing.assert_allclose(mean, expected, rtol=0.02)
