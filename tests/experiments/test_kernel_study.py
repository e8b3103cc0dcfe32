import pytest


@pytest.mark.slow
def test_right_kernels_agree_and_planted_faults_differ(run_quick):
    """`make test-slow` installs the kernels."""
    results, _ = run_quick("kernel_study")
    assert results["right"]["agree at float64"] == results["right"]["checks"]
    assert results["faults"]["development: differ"] == results["faults"]["development: faults"]
    assert results["operators"]["agree"] == results["operators"]["samples"] > 0
