"""Data that `DistillationTrainer` would score wrongly, unless it took care or refused."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models
from torch.testing import assert_close

from tests.helpers.tiny_models import VOCABULARY, base_model
from torch_impl.hf import DistillationTrainer, cache_teacher

FIRST, SECOND = [3, 7, 4, 8, 2], [5, 9, 2, 6, 5, 3]
WORDS = [f"w{number}" for number in range(VOCABULARY)]


@pytest.fixture
def make(tmp_path):
    def make(student=None, teacher=None, **options):
        args = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
        if "train_dataset" not in options or teacher:
            options["teacher"] = teacher or base_model(seed=1)
        return DistillationTrainer(student or base_model(), args, **options)

    return make


def scores(trainer, **row):
    batch = {name: torch.tensor([values]) for name, values in row.items()}
    return trainer.compute_loss(trainer.model, batch, True)[1]["per_position"][0]


@pytest.mark.parametrize("start", [0, 1, 4])
@pytest.mark.parametrize("mask", [{}, {"attention_mask": [1] * 11}])
def test_a_packed_document_scores_as_it_does_alone(make, start, mask):
    trainer, positions = make(), [*range(start, start + 5), *range(6)]
    packed = scores(trainer, input_ids=FIRST + SECOND, position_ids=positions, **mask)
    assert_close(packed[5:], scores(trainer, input_ids=SECOND))
    assert packed[4] == 0


@pytest.mark.parametrize("family", ["bloom", "mamba"])
@pytest.mark.parametrize("role", ["student", "teacher"])
def test_a_model_that_lets_packed_documents_see_each_other_is_refused(make, family, role):
    trainer = make(**{role: base_model(family)})
    with pytest.raises(ValueError, match=f"the {role}, a {family} model, lets them see each other"):
        scores(trainer, input_ids=FIRST + SECOND, position_ids=[*range(5), *range(6)])


@pytest.mark.parametrize("tokens", [[0, *FIRST], [*FIRST, 0], [*FIRST, 0, 0]])
def test_padding_that_nothing_marks_is_refused(make, tmp_path, tokens):
    with pytest.raises(ValueError, match="the padding id 0"):
        make().data_collator([tokens])
    with pytest.raises(ValueError, match="the padding id 0"):
        cache_teacher(base_model(), [tokens], tmp_path / "cache")


def test_one_padding_id_that_also_ends_a_text_is_scored(make):
    trainer = make(base_model(eos_token_id=0))
    assert trainer.data_collator([[*FIRST, 0]])["labels"].tolist() == [[*FIRST, 0]]
    with pytest.raises(ValueError, match="ends with the padding id 0"):
        trainer.data_collator([[*FIRST, 0, 0]])


def test_a_routers_loss_is_added_as_the_models_own_loss_adds_it(make):
    batch, losses = {"input_ids": torch.tensor([SECOND])}, []
    for weight in 0.0, 10.0:
        options = {"num_local_experts": 4, "output_router_logits": True}
        student = base_model("mixtral", router_aux_loss_coef=weight, **options)
        losses.append(make(student).compute_loss(student, batch))
    assert_close(losses[1] - losses[0], 10 * student(**batch).aux_loss)


def tokenizer(words):
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "w1"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_teacher_with_other_tokens_is_refused(make, tmp_path, is_cached):
    base_model(seed=1).save_pretrained(tmp_path / "teacher")
    tokenizer(WORDS).save_pretrained(tmp_path / "teacher")
    teacher = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "teacher")
    given = {"teacher": teacher, "train_dataset": [FIRST]}
    if is_cached:
        given = {"train_dataset": cache_teacher(teacher, [FIRST], tmp_path / "cache")}
    make(processing_class=tokenizer([*WORDS[:-1], "<|im_end|>"]), **given)
    with pytest.raises(ValueError, match="the id 0 is 'w0' for the teacher and 'w39' for the"):
        make(processing_class=tokenizer(WORDS[::-1]), **given)
