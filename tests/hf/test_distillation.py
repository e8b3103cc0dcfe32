"""`DistillationTrainer`, through the real Trainer's own loop."""

import copy
import os

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.data import Subset

from tests.helpers import ranks
from tests.helpers.tiny_models import VOCABULARY, base_model, with_lora
from torch_impl.hf import DistillationTrainer, cache_teacher

TEXTS = [[(7 * row + 3 * at) % 38 + 1 for at in range(3 + row % 5 * 2)] for row in range(8)]
FAMILIES = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "llama": {},
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 4},
    "granite": {"logits_scaling": 8.0},
    "cohere": {"logit_scale": 0.0625},
    "phi": {},
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(student, data=TEXTS, arguments=None, **options):
    """One step of plain SGD with learning rate 1, so the change of the weights is minus the gradient."""
    defaults = {"max_steps": 1, "per_device_train_batch_size": 8, "optim": "sgd", "use_cpu": True}
    defaults |= {"learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    defaults |= {
        "output_dir": "run",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(**defaults | (arguments or {}))
    return DistillationTrainer(model=student, args=args, train_dataset=data, **options)


def trained(*args, **options):
    trainer = make(*args, **options)
    trainer.train()
    return trainer.model.state_dict()


def dense_step(student, teacher, temperature=1.0, ce_weight=0.0, prompt=1):
    """The full KL of each text alone, from both models' own logits."""
    terms = []
    for text in map(torch.tensor, TEXTS):
        ours, theirs = (
            model(text[None]).logits[0, prompt - 1 : -1] for model in (student, teacher)
        )
        log_q, log_p = ((x / temperature).log_softmax(-1) for x in (ours, theirs.detach()))
        labels = torch.nn.functional.cross_entropy(ours, text[prompt:], reduction="none")
        terms.append(temperature**2 * (log_p.exp() * (log_p - log_q)).sum(-1) + ce_weight * labels)
    loss = torch.cat(terms).mean()
    loss.backward()
    torch.optim.SGD([x for x in student.parameters() if x.requires_grad], lr=1.0).step()
    return loss.item(), student.state_dict()


def family_model(family, seed=0):
    model = base_model(family, seed, **FAMILIES[family])
    if model.lm_head.bias is not None:
        model.lm_head.bias.data.normal_()
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("temperature", [0.5, 1.0, 3.0])
def test_a_student_that_is_its_own_teacher_has_no_loss(family, temperature):
    model = family_model(family)
    cache = cache_teacher(model, TEXTS, "cache", k=5, temperature=temperature)
    assert abs(make(model, cache).evaluate(cache)["eval_loss"]) < 2e-6
    assert (
        abs(make(model, teacher=model, k=5, temperature=temperature).train().training_loss) < 2e-6
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_has_the_gradient_of_the_dense_loss_and_builds_no_logits(family):
    student, teacher, sizes = family_model(family), family_model(family, 1), []
    options = {"temperature": 2.0, "ce_weight": 0.5}
    loss, expected = dense_step(copy.deepcopy(student), teacher, **options)
    trainer = make(student, teacher=teacher, k=VOCABULARY, **options)
    student.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    assert trainer.train().training_loss == pytest.approx(loss, rel=1e-5)
    assert_close(student.state_dict(), expected)
    assert sizes == [0]


@pytest.mark.parametrize(
    "arguments",
    [
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4},
        {"gradient_checkpointing": True},
        pytest.param({"torch_compile_backend": "aot_eager"}, marks=pytest.mark.slow),
    ],
)
def test_these_settings_give_the_whole_batchs_steps(arguments):
    cache = cache_teacher(base_model(seed=1), TEXTS, "cache", k=5)
    steps = {"max_steps": 2, "learning_rate": 0.1}
    expected = trained(base_model(), cache, steps)
    assert_close(trained(base_model(), cache, steps | arguments), expected)


def _step_on_two_ranks(rank, folder, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(folder)
    arguments = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    arguments |= {"per_device_eval_batch_size": 3, "ddp_backend": "gloo", "logging_steps": 1}
    teacher = base_model(seed=1)
    for wrap in lambda model: model, with_lora:
        loss, expected = dense_step(wrap(base_model()), teacher)
        trainer = make(wrap(base_model()), TEXTS, arguments, teacher=teacher, k=VOCABULARY)
        assert trainer.evaluate(TEXTS)["eval_loss"] == pytest.approx(loss, rel=1e-5)
        assert trainer.train().training_loss == pytest.approx(loss, rel=1e-5)
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert_close(trainer.model.state_dict(), expected)


@pytest.mark.slow
def test_two_ranks_give_the_whole_batchs_gradient_and_evaluation(tmp_path):
    ranks.run_on_ranks(_step_on_two_ranks, 2, tmp_path, ranks.free_port())


@pytest.mark.parametrize("source", ["cache", "live"])
def test_a_resumed_run_equals_an_uninterrupted_one(source):
    teacher = base_model("gpt2", seed=1)
    given = (
        {"teacher": teacher} if source == "live" else {"data": cache_teacher(teacher, TEXTS, "c")}
    )
    arguments = {"max_steps": 5, "per_device_train_batch_size": 3, "optim": "adamw_torch"}
    arguments |= {"learning_rate": 0.01, "save_strategy": "steps", "save_steps": 2}
    expected = trained(base_model("gpt2"), arguments=arguments, **given)  # with dropout
    resumed = make(base_model("gpt2", seed=5), arguments=arguments, **given)
    resumed.train(resume_from_checkpoint="run/checkpoint-2")
    assert_close(resumed.model.state_dict(), expected, rtol=0, atol=0)


def test_peft_trains_its_adapters_and_a_saved_head():
    def student():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
        return peft.get_peft_model(base_model(), config)

    teacher = base_model(seed=1)
    assert_close(
        trained(student(), teacher=teacher, k=VOCABULARY), dense_step(student(), teacher)[1]
    )


@pytest.mark.parametrize(
    "way", ["labels", "completion_mask", "datasets", "number", "cache", "left padding"]
)
def test_prompts_are_left_out(way):
    teacher = base_model(seed=1)
    options = {"teacher": teacher, "k": VOCABULARY}
    masked = [{"input_ids": x, "completion_mask": [0, 0] + [1] * (len(x) - 2)} for x in TEXTS]
    if way == "labels":
        options["data"] = [{"input_ids": x, "labels": [-100, -100, *x[2:]]} for x in TEXTS]
    elif way == "completion_mask":
        options["data"] = masked
    elif way == "datasets":
        dataset = pytest.importorskip("datasets").Dataset.from_list(masked)
        options["data"] = dataset.add_column("text", ["unused"] * len(TEXTS))
    elif way == "number":
        options["prompt_length"] = 2
    elif way == "cache":
        cache = cache_teacher(teacher, TEXTS, "cache", k=VOCABULARY)
        options = {"data": Subset(cache, range(8)), "prompt_length": lambda tokens: 2}
    else:
        ids = torch.tensor([[0] * (11 - len(x)) + x for x in TEXTS])
        batch = {"input_ids": ids, "attention_mask": (ids > 0).long()}
        options["data_collator"] = lambda _: batch
    expected = dense_step(base_model(), teacher, prompt=1 if way == "left padding" else 2)[1]
    assert_close(trained(base_model(), **options), expected)


@pytest.mark.parametrize("key", ["position_ids", "seq_lengths"])
def test_packed_documents_are_kept_apart(key):
    data = []
    for texts in TEXTS[:2], TEXTS[2:5], TEXTS[5:]:
        marks = (
            [at for x in texts for at in range(len(x))]
            if key == "position_ids"
            else list(map(len, texts))
        )
        data.append({"input_ids": [token for text in texts for token in text], key: marks})
    teacher = base_model(seed=1)
    expected = dense_step(base_model(), teacher)[1]
    assert_close(trained(base_model(), data, teacher=teacher, k=VOCABULARY), expected)


def test_a_prompts_length_is_counted_from_after_the_padding():
    data = [{"input_ids": [0, *x], "attention_mask": [0] + [1] * len(x)} for x in TEXTS]
    teacher = base_model(seed=1)
    expected = dense_step(base_model(), teacher, prompt=2)[1]
    assert_close(
        trained(base_model(), data, teacher=teacher, k=VOCABULARY, prompt_length=2), expected
    )


@pytest.mark.parametrize("collator", [None, transformers.default_data_collator])
def test_left_padding_changes_nothing_with_absolute_positions(collator):
    padded_texts = [[0] * (12 - len(x)) + x for x in TEXTS]
    data = [{"input_ids": x, "attention_mask": [int(t > 0) for t in x]} for x in padded_texts]
    teacher = family_model("gpt2", seed=1)
    loss, expected = dense_step(family_model("gpt2"), teacher)
    trainer = make(
        family_model("gpt2"), data, teacher=teacher, k=VOCABULARY, data_collator=collator
    )
    batch = transformers.default_data_collator(data)
    found, outputs = trainer.compute_loss(trainer.model, batch, return_outputs=True)
    assert found.item() == pytest.approx(loss, rel=1e-4)
    assert torch.equal(outputs["per_position"] != 0, batch["attention_mask"][:, :-1] == 1)
    trainer.train()
    assert_close(trainer.model.state_dict(), expected)


def test_a_newcomers_mistakes_get_their_remedy():
    model = base_model()
    cache = cache_teacher(model, TEXTS, "cache", k=8)
    with pytest.raises(TypeError, match="pass it as train_dataset"):
        make(model, teacher=cache)
    with pytest.raises(TypeError, match=r"TeacherCache\(path\)"):
        make(model, "cache")
    with pytest.raises(TypeError, match="pass its input_ids"):
        make(model, transformers.BatchEncoding({"input_ids": TEXTS}), teacher=model)
    with pytest.raises(TypeError, match="Subset"):
        cache[:4]
    with pytest.warns(UserWarning, match="k=5 applies only to a live teacher. All 8"):
        make(model, cache, k=5)
    with pytest.warns(UserWarning, match="The dataset has no token to score"):
        make(model, cache, prompt_length=99).evaluate(cache)


def test_a_dropped_mask_and_an_empty_step_are_reported():
    data = [{"input_ids": x, "completion_mask": [0] * len(x)} for x in TEXTS]
    flatten = transformers.DataCollatorWithFlattening()
    with pytest.raises(ValueError, match="drops the examples' completion_mask"):
        trained(base_model(), data, teacher=base_model(), data_collator=flatten)
    with pytest.warns(UserWarning, match="no token to score"):
        trained(base_model(), data, teacher=base_model())


def test_evaluation_is_a_mean_over_tokens_at_any_batch_size():
    teacher = base_model(seed=1)
    trainer = make(
        base_model(), TEXTS, {"per_device_eval_batch_size": 3}, teacher=teacher, k=VOCABULARY
    )
    loss = dense_step(base_model(), teacher)[0]
    assert trainer.evaluate(TEXTS)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert trainer.predict(TEXTS).metrics["test_loss"] == pytest.approx(loss, rel=1e-5)


def padded(model):
    """With eight more rows in its head, which are never likely."""
    model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    model.lm_head.bias.data[VOCABULARY:] = -50
    return model


@pytest.mark.parametrize("source", ["cache", "live"])
@pytest.mark.parametrize("larger", ["student", "teacher"])
def test_either_vocabulary_may_be_padded(source, larger):
    models = {"student": family_model("phi"), "teacher": family_model("phi")}
    student, teacher = (padded(x) if name == larger else x for name, x in models.items())
    given = (
        {"teacher": teacher} if source == "live" else {"data": cache_teacher(teacher, TEXTS, "c")}
    )
    assert abs(make(student, **given).train().training_loss) < 1e-6


def with_transformed_logits(model, change):
    model.register_forward_hook(lambda _, __, output: type(output)(logits=change(output.logits)))
    return model


def test_a_teacher_may_do_anything_to_its_logits():
    teacher = with_transformed_logits(base_model(seed=1), torch.sin)
    expected = dense_step(base_model(), teacher)[1]
    assert_close(trained(base_model(), teacher=teacher, k=VOCABULARY), expected)


@pytest.mark.parametrize(
    "student",
    [
        lambda: with_transformed_logits(base_model(), torch.relu),
        lambda: with_transformed_logits(
            base_model(), lambda x: x + torch.linspace(0, 0.01, VOCABULARY)
        ),
        lambda: with_transformed_logits(base_model(), lambda x: x.clamp(-30, 30)),
        lambda: with_transformed_logits(base_model(), lambda x: x[..., :-1]),
        lambda: peft.get_peft_model(base_model(), peft.LoraConfig(r=2, target_modules=["lm_head"])),
    ],
    ids=["relu", "an outer bias", "a hard cap", "a slice", "LoRA on the head"],
)
def test_a_student_whose_logits_cannot_be_rebuilt_is_refused(student):
    with pytest.raises(ValueError, match="cannot be rebuilt from its head"):
        make(student(), teacher=base_model())


def test_what_does_not_fit_is_refused_before_training():
    student, larger = base_model(), base_model(vocab_size=80)
    cache, warm = (cache_teacher(student, TEXTS, f"at {x}", temperature=x) for x in (1.0, 2.0))
    for message, options in [
        ("made at temperature 2, but training is at 1", {"data": warm, "temperature": 1.0}),
        ("made at temperature 2, but training is at 1", {"data": cache, "eval_dataset": warm}),
        ("pass temperature=", {"data": list(warm)}),
        ("pass temperature=", {"data": cache, "eval_dataset": list(warm)}),
        ("pass temperature=", {"data": torch.utils.data.ChainDataset([])}),
        ("outside the student's vocabulary of 40", {"data": cache_teacher(larger, TEXTS, "wide")}),
        ("outside the student's vocabulary of 40", {"teacher": larger}),
        ("outside the teacher's vocabulary of 30", {"teacher": base_model(vocab_size=30)}),
        ("there is no teacher", {}),
        ("pass only one", {"data": cache, "teacher": student}),
        ("k is 41", {"teacher": student, "k": 41}),
        ("divergence is 'KL'", {"data": cache, "divergence": "KL"}),
        ("compute_metrics needs", {"data": cache, "compute_metrics": dict}),
    ]:
        with pytest.raises(ValueError, match=message):
            make(student, **options)
    with pytest.raises(ValueError, match="made at temperature 2"):
        make(student, cache).evaluate(warm)
