import numpy as np
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from torch_impl.distill import bucket_loss
from torch_impl.hf import cache_teacher

SEQUENCES = [[1, 2, 3, 4, 5, 6], [7], [8, 9, 10], [3, 3, 3, 3]]


@pytest.fixture
def model():
    config = GPT2Config(
        vocab_size=30, n_positions=8, n_embd=8, n_layer=1, n_head=2, initializer_range=0.5
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return GPT2LMHeadModel(config)


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_the_teacher_as_its_own_student_has_no_loss(model, tmp_path, temperature):
    batch = cache_teacher(model, SEQUENCES, tmp_path, k=5, temperature=temperature).batch(range(4))
    assert model.training  # dropout was off only while caching
    hidden = model.eval().transformer(torch.as_tensor(batch.inputs)).last_hidden_state

    def distance(scale):
        return bucket_loss(
            hidden,
            model.lm_head.weight,
            batch.teacher,
            mask=batch.mask,
            divergence="tvd",
            logit_scale=scale,
        )

    assert distance(1 / temperature).weight_sum == 10
    assert distance(1 / temperature).loss < 1e-6
    if temperature == 1:
        assert distance(3.0).loss > 0.1
    else:
        with pytest.raises(ValueError, match="the teacher is at 2"):
            distance(1.0)


def test_resuming_runs_the_teacher_only_on_what_is_missing(model, tmp_path):
    def interrupted():
        yield from SEQUENCES[:3]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache_teacher(model, interrupted(), tmp_path / "resumed", batch_positions=1)
    calls = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: calls.append(inputs["input_ids"][0].tolist()), with_kwargs=True
    )
    resumed = cache_teacher(model, SEQUENCES, tmp_path / "resumed", batch_positions=1)
    # The first again, as a check, and the two that were missing.
    assert [x for x in calls if x in SEQUENCES] == [SEQUENCES[0], *SEQUENCES[2:]]
    for ours, whole in zip(
        resumed, cache_teacher(model, SEQUENCES, tmp_path / "whole"), strict=True
    ):
        np.testing.assert_allclose(ours.teacher.logp, whole.teacher.logp, atol=1e-5)


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        (list(range(9)), "9 tokens.*context of 8"),
        ([1, 30], "sequence 0: .*30 at position 1"),
        ("text", "tokenizer"),
    ],
)
def test_a_bad_sequence_is_named(model, tmp_path, sequence, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cache_teacher(model, [sequence], tmp_path)


def test_resuming_with_other_weights_is_refused(model, tmp_path):
    cache_teacher(model, SEQUENCES[:2], tmp_path)
    model.transformer.wte.weight.data[17, 3] += 0.01
    with pytest.raises(ValueError, match="with other weights"):
        cache_teacher(model, SEQUENCES, tmp_path)
