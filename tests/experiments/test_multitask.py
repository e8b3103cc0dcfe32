import pytest


def test_both_backends_learn_alike(run_quick):
    (results, _), (mirrored, _) = (run_quick("multitask", "--backend", x) for x in ("torch", "jax"))
    for method, found in results.items():
        assert found["left"]["mean"] > 0.4
        assert mirrored[method]["left"]["mean"] == pytest.approx(found["left"]["mean"], abs=0.005)
    assert results["pcgrad"]["left"] != results["pcgrad at features"]["left"]
