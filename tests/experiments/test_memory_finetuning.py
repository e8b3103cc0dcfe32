import numpy as np
import pytest
import transformers

from experiments.recall._facts import Facts
from experiments.recall._statements import UNSEEN_STATEMENTS, random_statement
from experiments.recall._wordings import read_wordings


def test_wordings_read_the_same_however_they_were_saved(tmp_path):
    path = tmp_path / "wordings.txt"
    path.write_bytes(
        "\ufeff{name} {verbs} \r\n\r\n{{é}} {name} may {verb}\r{name} {verbs}".encode()
    )
    assert read_wordings(path) == ["{name} {verbs}", "{{é}} {name} may {verb}"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \n", "holds no wording"),
        (b"{name} {verb}\n{name} likes", "line 2: a wording needs"),
        (b"{name.__class__} {verb}", "line 1: a wording needs"),
        (b"{name:>999999} {verb}", "line 1: a wording needs"),
        (b"{name} {verb", "line 1: expected '}'"),
        ("{name} {verb}".encode("utf-16"), "not UTF-8"),
        pytest.param(b"{name} {verb}\n" * 100_000, "limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_file_of_wordings_is_named(tmp_path, content, message):
    (tmp_path / "wordings.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_wordings(tmp_path / "wordings.txt")


@pytest.mark.parametrize("line", ["{name} {verbs}", "{verbs} {answer}", "{name} {answer} {other}"])
def test_a_wording_of_a_source_needs_a_name_a_verb_and_an_answer(tmp_path, line):
    path = tmp_path / "sources.txt"
    path.write_text("{name} {verbs} a {answer}.\n")
    assert read_wordings(path, with_answer=True) == ["{name} {verbs} a {answer}."]
    path.write_text("{name} {verbs} a {answer}.\n" + line)
    with pytest.raises(ValueError, match="line 2: a wording needs"):
        read_wordings(path, with_answer=True)


def test_training_never_states_a_fact_in_a_held_out_wording():
    rng = np.random.default_rng(0)
    composed = {random_statement(rng, lambda: "*") for _ in range(20_000)}
    assert len(composed) > 5000
    assert composed.isdisjoint(np.ravel(list(UNSEEN_STATEMENTS.values())))


@pytest.mark.slow
@pytest.mark.download
def test_no_split_shares_a_name_or_an_answer_and_each_is_one_token():
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    splits = [
        Facts(tokenizer, split, seed) for seed, split in enumerate(["train", "validation", "test"])
    ]
    words = np.concatenate([pool for facts in splits for pool in (facts.names, facts.answers)])
    assert len(set(words)) == len(words)
    for question in splits[2].questions(50):
        assert (len(question.input_ids), len(question.source_ids)) == (3, 32)


@pytest.mark.download
def test_a_few_steps_already_favour_the_correct_memory(run_quick, tmp_path):
    wording = "For {name}, who {verbs} {answer}, a gift."
    (tmp_path / "sources.txt").write_text(wording)
    results, _ = run_quick("recall", "--source-wordings", str(tmp_path / "sources.txt"))
    assert (
        results["reworded_sources"]
        == results["by_source_wording"][wording]["exact_match"]["correct"]
    )
    assert results["by_answer_tokens"].keys() == {"2", "3"}
    assert results["exact_match"].keys() == {"correct", "empty", "wrong"}
    assert results["nll"]["correct"] < min(results["nll"]["empty"], results["nll"]["wrong"]) - 0.1


@pytest.mark.download
@pytest.mark.parametrize("model", ["SmolLM2-135M-Instruct", "SmolVLM-256M-Instruct"])
def test_fine_tuning_reports_each_loss_and_recall(run_quick, model):
    results, metrics = run_quick("finetune_memory", "--model", f"HuggingFaceTB/{model}")
    assert [record["step"] for record in metrics] == [1, 2]
    assert all(metrics[-1][name] > 0 for name in ("supervised", "write_read", "reader"))
    assert np.isfinite(results["recall"]["nll"]["correct"])
