import itertools
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from experiments._text import read_text
from experiments.distill_draft._data import Corpus, build_corpus, look_back, spread_windows
from experiments.distill_draft._decoding import Decoder
from experiments.distill_draft._head import initial_state, load_head, save_head
from experiments.distill_draft._teacher import Answers
from experiments.distill_draft._torch_trainer import TorchHead, TorchTrainer
from tests.helpers.tiny_models import base_model
from twinspec.distill import TeacherTopK


@pytest.mark.download
def test_both_backends_learn_along_the_same_curve_and_the_saved_head_decodes(run_quick, tmp_path):
    flags = "--caches", str(tmp_path / "answers"), "--objectives", "kl", "tvd", "ace", "labels"
    (results, metrics), (jax_results, jax_metrics) = (
        run_quick("distill_draft", "--backend", backend, *flags) for backend in ("torch", "jax")
    )
    assert list(results) == ["untrained", "kl", "tvd", "ace", "labels"]
    np.testing.assert_allclose(
        [m["loss"] for m in jax_metrics], [m["loss"] for m in metrics], rtol=1e-3
    )
    for name, result in results.items():
        np.testing.assert_allclose(jax_results[name]["acceptance"], result["acceptance"], atol=1e-3)
    assert results["kl"]["accepted_length"] > 1.1 * results["untrained"]["accepted_length"]
    (decoding,) = (result["decoding"] for result in results.values() if "decoding" in result)
    assert {method["same_text"] for method in decoding.values()} == {1}
    assert decoding["draft head"]["tokens_per_pass"] > decoding["plain"]["tokens_per_pass"] == 1

    command = [sys.executable, "-m", "experiments.distill_draft.generate", "--tokens", "12"]
    command += ["--head", next(tmp_path.glob("*/head.safetensors"))]
    command += ["--prompt", "What is the capital of France?"]
    assert "Paris" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def tiny_decoder(folder, vocabulary, kept, steps):
    """With a head that was trained, saved and loaded."""
    model = base_model(vocab_size=vocabulary, num_hidden_layers=1).requires_grad_(False)
    rng, matrix = np.random.default_rng(0), model.lm_head.weight.numpy()
    prompts = rng.integers(vocabulary, size=(40, 4))
    corpus = build_corpus(model, prompts, length=20, k=2, ends=[], caches=folder)
    start, frozen = initial_state(corpus, matrix, kept=kept, rank=2, rng=rng)
    trainer = TorchTrainer(start, frozen, "kl")
    for _ in range(steps):
        trainer.step(corpus.batch(rng.permutation(corpus.anchors("train"))[:64]), 0.2)
    save_head(folder / "head", trainer.weights(), frozen, "tiny")
    return Decoder(model, TorchHead(*load_head(folder / "head", matrix)), 3), corpus


def test_greedy_decoding_gives_the_teachers_own_text_in_fewer_passes(tmp_path):
    decoder, corpus = tiny_decoder(tmp_path, vocabulary=12, kept=9, steps=40)
    prompts, passes = corpus.prompts[-8:].tolist(), []
    expected = [
        decoder.model.generate(ids, attention_mask=ids >= 0, max_new_tokens=20)[0, 4:].tolist()
        for ids in torch.tensor(prompts)[:, None]
    ]
    assert corpus.answers.tokens[-8:].tolist() == expected
    decoder.model.base_model.register_forward_pre_hook(lambda *_: passes.append(1))
    assert [decoder(prompt, 20) for prompt in prompts] == expected
    assert 8 * 6 < len(passes) < 8 * 17  # some drafts were refused, and many accepted
    for prompt, text in zip(prompts, expected, strict=True):
        assert decoder._replace(ends=[text[9]])(prompt, 20) == text[: text.index(text[9]) + 1]


@pytest.mark.slow
def test_sampled_texts_have_the_teachers_own_distribution(tmp_path):
    decoder, _ = tiny_decoder(tmp_path, vocabulary=4, kept=3, steps=5)
    decoder = decoder._replace(temperature=1.5, generator=torch.Generator().manual_seed(0))
    texts = torch.tensor([(1, 2, *text) for text in itertools.product(range(4), repeat=4)])
    log_p = (decoder.model(texts).logits[:, 1:-1].double() / 1.5).log_softmax(-1)
    expected = 3000 * log_p.gather(-1, texts[:, 2:, None]).sum((1, 2)).exp().view(4, 4, 4, 4)
    counts = Counter(tuple(decoder([1, 2], 4)) for _ in range(3000))
    found = np.reshape([counts[tuple(text)] for text in texts[:, 2:].tolist()], expected.shape)
    for left_out in range(4):  # the joint distribution of each three, whose cells are large enough
        assert chisquare(found.sum(left_out).ravel(), expected.sum(left_out).ravel()).pvalue > 1e-3


@pytest.fixture
def counting_corpus():
    tokens = np.arange(10 * 9).reshape(10, 9)
    teacher = TeacherTopK(tokens[..., None], tokens[..., None], tokens)
    return Corpus(tokens + 100, Answers(tokens, tokens[..., None], teacher), np.full(10, 8))


def test_the_head_sees_no_token_that_it_drafts(counting_corpus):
    anchors = np.array([[0, 2]])
    batch = counting_corpus.batch(anchors)
    assert batch.hidden.tolist() == [[2]]
    assert batch.context.previous.tolist() == [[2, 3, 4, 5, 6]]
    verifier = counting_corpus.verifier_hidden(anchors)[..., 0]
    assert batch.labels.tolist() == batch.teacher.ids[..., 0].tolist() == verifier.tolist()
    assert batch.labels.tolist() == [[3, 4, 5, 6, 7]]
    assert counting_corpus.anchors("train")[:, 1].max() == 2  # the answers end after 8 tokens


def test_only_a_long_run_that_an_answer_has_had_before_is_a_repeat():
    tokens = np.array([[*range(9), 1, 2, 3, 50, *range(1, 9), 51, *range(8)]])
    corpus = Corpus(tokens, Answers(tokens, None, None), np.array([25]))
    marks = corpus.repeats(np.array([[0, 7], [0, 11], [0, 18]])).astype(int)
    assert marks.tolist() == [[0, 0, 0, 0, 0], [0, 1, 1, 1, 1], [1, 1, 0, 0, 0]]


def test_looking_back_finds_the_longest_and_then_the_latest_match():
    assert look_back([1, 2, 3, 9, 2, 4, 1, 2]) == (2, 3, 2)
    assert look_back([2, 3, 2, 4, 2]) == (2, 4, 1)
    assert look_back([1, 2]).matched == 0


def test_the_splits_share_no_window(counting_corpus):
    windows = [
        set(counting_corpus.anchors(split)[:, 0]) for split in ("train", "validation", "held_out")
    ]
    assert windows == [set(range(8)), {8}, {9}]


def test_a_text_saved_on_windows_reads_the_same_with_each_paragraph_once(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes("\ufeffone\r\n  twö \r\n\r\nthree\r\n\r\n\r\none\r\n  twö\r\n".encode())
    assert read_text(path) == "one\n  twö\n\nthree"


def test_a_long_text_is_sampled_throughout_and_not_tokenized_whole():
    seen = []

    def tokenizer(text, **_):
        seen.append(len(text))
        return SimpleNamespace(input_ids=list(text.encode()))

    tokens = spread_windows("a" * 10**6 + "z" * 10**6, tokenizer, 10, 8)
    assert tokens.tolist() == 5 * [[ord("a")] * 8] + 5 * [[ord("z")] * 8]
    assert sum(seen) < 10**4
