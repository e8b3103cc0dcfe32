import jax
import numpy as np
import pytest
from torch.nn import functional

from experiments.benchmarks import __main__ as all_benchmarks
from experiments.benchmarks import _trunk, balance
from experiments.benchmarks.bucket_loss import _jax_jobs, _torch_jobs
from experiments.benchmarks.bucket_loss._problem import Sizes, make_batches, make_weights
from experiments.helmholtz._problem import Batches, draw_batches, initial_layers


@pytest.mark.slow
def test_one_command_gathers_the_benchmarks_in_a_table(tmp_path, monkeypatch, capsys):
    """The rehearsal of `gpu_check` runs each of them."""
    monkeypatch.setattr(all_benchmarks, "NAMES", ["launches"])
    all_benchmarks.main(all_benchmarks.Settings(out=tmp_path, quick=True))
    assert "| `launches` | memory layer at 256 tokens / CPU's path | 0." in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("side", "ours", "peer"),
    [
        (_torch_jobs, "bucket", "dense"),
        (_jax_jobs, "bucket", "dense"),
        pytest.param(
            _torch_jobs,
            "labels only",
            "linear_cross_entropy, auto",
            marks=pytest.mark.skipif(
                not hasattr(functional, "linear_cross_entropy"), reason="not in torch 2.11"
            ),
        ),
    ],
)
def test_the_bucket_loss_is_timed_against_the_same_computation(side, ours, peer):
    sizes = Sizes(positions=20, width=4, vocabulary=50, rank=2, k=3)
    rng = np.random.default_rng(0)
    jobs = side.make_jobs(make_weights(sizes, rng), make_batches(sizes, rng))
    loss, grads = jobs[ours]()
    peer_loss, peer_grads = jobs[peer]()
    assert loss.item() == pytest.approx(peer_loss.item(), rel=1e-5)
    for grad, peer_grad in zip(grads, peer_grads, strict=True):
        np.testing.assert_allclose(grad, peer_grad, atol=1e-7)


@pytest.mark.slow
def test_the_balancer_is_timed_against_the_same_computation():
    rng = np.random.default_rng(0)
    problem = (
        initial_layers(rng, (2, 8, 1)),
        Batches(*(x[0] for x in next(draw_batches(rng, 1, 1)))),
    )
    jobs = balance.torch_jobs(*problem)
    mirror = balance.jax_jobs(*problem)
    for expected, found in [
        (jobs["plain"](), jobs["sum"]()),
        (jobs["plain"](), jobs["TorchJD sum, chunk 1, Gram by parts False"]()),
        (jobs["plain"](), jax.tree.leaves(mirror["plain"]()[1])),
        (jobs["upgrad"](), jax.tree.leaves(mirror["upgrad"]()[0])),
    ]:
        for left, right in zip(expected, found, strict=True):
            np.testing.assert_allclose(left, right, atol=1e-3)


@pytest.mark.slow
def test_torchjd_does_the_same_work_on_a_shared_trunk():
    jobs = _trunk.torch_jobs(np.random.default_rng(0), 32, 16)  # TorchJD regularises narrower ones
    expected = jobs["upgrad"]()[:8]  # the trunk's
    for peer in "chunk 1, Gram by parts True", "Gramian engine":
        for left, right in zip(expected, jobs[f"TorchJD upgrad, {peer}"](), strict=False):
            np.testing.assert_allclose(left, right, atol=1e-5)


@pytest.mark.slow
def test_the_trainers_that_are_timed_have_one_loss_when_k_is_the_whole_vocabulary(
    tmp_path, monkeypatch
):
    from experiments.benchmarks.trainer import Sizes, make_on_policy_trainers, make_trainers

    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    for make in make_trainers, make_on_policy_trainers:
        trainers = make(Sizes(64, 2, 8, 16, 1), tmp_path, seed=0, k=64)
        losses = [trainer.train().training_loss for trainer in trainers.values()]
        assert losses[0] > 1e-3
        np.testing.assert_allclose(losses, losses[0], rtol=1e-3)


def test_the_harness_is_timed_beside_a_floor_of_two_compilations(run_quick):
    _, rows = run_quick("benchmarks.harness")
    assert {row["kind"]: row["verdict"] for row in rows} == {
        "floor": "",
        "right": "agree",
        "faulty": "differ",
    }
    assert rows[0]["compilations"] == 2
