from types import SimpleNamespace

import numpy as np
import pytest

from experiments._text import read_text
from experiments.distill_draft._data import Corpus, spread_windows
from twinspec.distill import TeacherTopK


@pytest.mark.download
def test_both_backends_learn_along_the_same_curve(run_quick):
    (results, metrics), (jax_results, jax_metrics) = (
        run_quick("distill_draft", "--backend", backend) for backend in ("torch", "jax")
    )
    assert list(results) == ["untrained", "kl", "tvd", "ace", "labels"]
    np.testing.assert_allclose(
        [m["loss"] for m in jax_metrics], [m["loss"] for m in metrics], rtol=1e-3
    )
    for name, result in results.items():
        np.testing.assert_allclose(jax_results[name]["acceptance"], result["acceptance"], atol=1e-3)
    assert results["kl"]["accepted_length"] > 1.1 * results["untrained"]["accepted_length"]


@pytest.fixture
def counting_corpus():
    tokens = np.arange(10 * 9).reshape(10, 9)
    teacher = TeacherTopK(tokens[..., None], tokens[..., None], tokens)
    return Corpus(tokens, tokens[..., None], teacher, head=None)


def test_the_head_sees_no_token_that_it_drafts(counting_corpus):
    anchors = np.array([[0, 2]])
    batch = counting_corpus.batch(anchors)
    assert batch.hidden.tolist() == [[2]]
    assert batch.labels.tolist() == batch.teacher.ids[..., 0].tolist() == [[4, 5, 6, 7, 8]]
    verifier = counting_corpus.verifier_hidden(anchors)[..., 0]
    assert batch.previous.tolist() == verifier.tolist() == [[3, 4, 5, 6, 7]]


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

    def tokenizer(text, verbose):
        seen.append(len(text))
        return SimpleNamespace(input_ids=list(text.encode()))

    tokens = spread_windows("a" * 10**6 + "z" * 10**6, tokenizer, 10, 8)
    assert tokens.tolist() == 5 * [[ord("a")] * 8] + 5 * [[ord("z")] * 8]
    assert sum(seen) < 10**4
