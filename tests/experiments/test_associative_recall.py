import numpy as np
import pytest

from experiments.associative_recall._task import KEYS, draw_batch


def test_each_answer_follows_its_key_far_before_the_query():
    for tokens, answers in zip(*draw_batch(np.random.default_rng(0), 20, 5, 9, 4), strict=True):
        places = [tokens.tolist().index(key) for key in tokens[-5:]]
        assert (tokens[np.add(places, 1)] - KEYS == answers).all()
        assert max(places) + 1 < len(tokens) - 5 - 9


def test_both_backends_take_the_same_steps(run_quick):
    losses = [
        [record["loss"] for record in run_quick("associative_recall", "--backend", backend)[1]]
        for backend in ("torch", "jax")
    ]
    assert len(losses[0]) == 40
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
