import pytest

from parity._checks.twin import gather_checks
from parity.twins.optim import TWINS

CHECKS = [
    pytest.param(check, marks=pytest.mark.slow if "200 steps" in str(check) else ())
    for check in gather_checks(TWINS)
]


@pytest.mark.optimized
@pytest.mark.parametrize("check", CHECKS, ids=str)
def test_both_sides_and_the_reference_agree_to_1e_10_in_float64(check):
    report = check.run()
    report.raise_if_failed()
    assert report.judged_at == "float64"
    assert max(measurement.error for measurement in report.measurements) < 1e-10
