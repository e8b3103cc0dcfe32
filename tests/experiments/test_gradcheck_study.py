import pytest

from experiments.gradcheck_study import _cast_pairs, _development_pairs
from experiments.gradcheck_study._methods import METHODS


def test_the_study_reports_every_method_on_each_set(run_quick):
    results, metrics = run_quick("gradcheck_study")
    assert all(results[name].keys() == METHODS.keys() for name in ("development", "later", "cast"))
    assert {trial["method"] for trial in metrics} == METHODS.keys()
    for shares in results["detection"]["share_flagged"].values():
        assert shares["torch gradcheck, slow"] == [0, 0, 1]


@pytest.mark.slow
@pytest.mark.optimized  # the study's verdicts on saturated functions are those of XLA as it comes
@pytest.mark.parametrize(
    "pair",
    _development_pairs.PAIRS + _cast_pairs.PAIRS,
    ids=lambda pair: f"{pair.name}, faulty={pair.faulty}",
)
def test_the_harness_tells_the_truth_about_each_pair_but_the_later_ones(pair):
    for method in ("parity.compare", "parity.check_gradients, torch"):
        trial = METHODS[method].run(pair, seed=0)
        assert trial is None or trial.alarm == pair.faulty
