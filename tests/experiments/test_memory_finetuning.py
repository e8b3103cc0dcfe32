import numpy as np
import pytest
import transformers

from experiments.recall._facts import Facts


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
def test_a_few_steps_already_favour_the_correct_memory(run_quick):
    results, _ = run_quick("recall")
    assert results["exact_match"].keys() == {"correct", "empty", "wrong"}
    assert results["nll"]["correct"] < min(results["nll"]["empty"], results["nll"]["wrong"]) - 0.1


@pytest.mark.download
@pytest.mark.parametrize("model", ["SmolLM2-135M-Instruct", "SmolVLM-256M-Instruct"])
def test_fine_tuning_reports_each_loss_and_recall(run_quick, model):
    results, metrics = run_quick("finetune_memory", "--model", f"HuggingFaceTB/{model}")
    assert [record["step"] for record in metrics] == [1, 2]
    assert all(metrics[-1][name] > 0 for name in ("supervised", "write_read", "reader"))
    assert np.isfinite(results["recall"]["nll"]["correct"])
