import pytest

from experiments.gradcheck_study import _development_pairs
from experiments.gradcheck_study._methods import METHODS


def test_the_study_reports_every_method_on_both_sets(run_quick):
    results, metrics = run_quick("gradcheck_study")
    assert results["development"].keys() == results["later"].keys() == METHODS.keys()
    assert {trial["method"] for trial in metrics} == METHODS.keys()
    for shares in results["detection"]["share_flagged"].values():
        assert shares["torch gradcheck, slow"] == [0, 0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair", _development_pairs.PAIRS, ids=lambda pair: f"{pair.name}, faulty={pair.faulty}"
)
def test_the_harness_tells_the_truth_about_each_development_pair(pair):
    for method in ("parity.compare", "parity.check_gradients, torch"):
        trial = METHODS[method].run(pair, seed=0)
        assert trial is None or trial.alarm == pair.faulty
