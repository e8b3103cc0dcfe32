import pytest


def test_both_backends_agree_and_the_spoiled_role_stands_out(run_quick):
    (results, metrics), (_, jax_metrics) = (
        run_quick("slab_dynamics", "--backend", b) for b in ("torch", "jax")
    )
    for ours, theirs in zip(metrics, jax_metrics, strict=True):
        if ours.pop("run") == theirs.pop("run") == "healthy":
            assert theirs == pytest.approx(ours, rel=1e-3)
    healthy, spoiled = (results[run]["update_ratio"] for run in ("healthy", "spoiled"))
    assert [role for role in healthy if spoiled[role] > 3 * healthy[role]] == ["attn"]
