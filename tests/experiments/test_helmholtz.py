import numpy as np
import pytest

from experiments.helmholtz._problem import draw_batches, solution


def test_the_source_belongs_to_the_solution_which_is_0_on_the_edges():
    batch = next(draw_batches(np.random.default_rng(0), 1, 1))
    points, h = batch.inside.astype(float), 1e-4
    u = solution(points)
    laplacian = (
        sum(solution(points + d) + solution(points - d) - 2 * u for d in h * np.eye(2)) / h**2
    )
    np.testing.assert_allclose(laplacian + u, batch.source, atol=1e-3)
    np.testing.assert_allclose(solution(batch.edges), 0, atol=1e-6)


def test_both_backends_train_alike(run_quick):
    flags = "--weighting", "annealing", "--steps", "20", "--lbfgs-steps", "20", "--backend"
    (results, (first,)), (mirrored, (jax_first,)) = (
        run_quick("helmholtz", *flags, b) for b in ("torch", "jax")
    )
    for figure in "raw", "weights", "grad_norms":
        assert jax_first[figure] == pytest.approx(first[figure], rel=1e-4)
    ours, theirs = results["annealing + sum"], mirrored["annealing + sum"]
    assert theirs["adam_errors"] == pytest.approx(ours["adam_errors"], rel=1e-3)
    assert all(x["errors"] != x["adam_errors"] for x in (ours, theirs))
