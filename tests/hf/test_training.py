import copy
import dataclasses
import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.helpers.tiny_models import base_model, examples, opened, tokens, with_lora
from torch_impl.hf import Memory, MemoryCallback, MemoryModel, attach_memory, collate_examples


def make_trainer(
    folder, callback, family="llama", lora=True, dropout=0.1, recall="phrase", **arguments
):
    base = base_model(family)
    model = attach_memory(
        with_lora(base, dropout) if lora else base, dim=12, slots=4, rank=2, recall=recall
    )
    defaults = {
        "max_steps": 5,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "use_cpu": True,
    }
    settings = transformers.TrainingArguments(
        folder, report_to="none", disable_tqdm=True, **defaults | arguments
    )
    rows = examples(12)
    return transformers.Trainer(
        model, settings, collate_examples, rows, rows[:4], callbacks=[callback]
    )


def test_a_checkpoint_of_the_other_recall_names_the_argument_to_add(tmp_path):
    make_trainer(tmp_path, MemoryCallback(stop_at=1)).train()
    with pytest.raises(ValueError, match='pass recall="phrase" to attach_memory'):
        make_trainer(tmp_path, MemoryCallback(), recall="meaning").train(
            resume_from_checkpoint=True
        )


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_by_the_second_step_every_trainable_tensor_has_a_gradient(tmp_path, family):
    make_trainer(tmp_path, MemoryCallback(), family, max_steps=2).train()
    first = read(tmp_path / "audit-1.json")
    second = read(tmp_path / "audit-2.json")
    assert "stores.neural.taps" in first["neural"]["without_gradient"]
    assert second.pop("base")["trainable"] == 0
    assert second.keys() == {"lora", "neural", "slots", "adapter"}
    for part in second.values():
        assert part["without_gradient"] == []
        assert part["with_gradient"] == part["parameters"]


def test_the_trainers_accumulation_changes_nothing(tmp_path):
    runs = []
    for size, count in (4, 1), (2, 2):
        callback = MemoryCallback()
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": count}
        trainer = make_trainer(tmp_path / str(size), callback, dropout=0, optim="sgd", **sizes)
        trainer.train()
        runs.append(
            (trainer.model.state_dict(), callback.progress["losses"], callback.progress["tokens"])
        )
    assert_close(*runs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("family", "lora"), [("llama", True), ("gpt2", False)])
def test_a_stopped_and_resumed_run_equals_an_uninterrupted_one(tmp_path, family, lora):
    whole = make_trainer(tmp_path / "whole", MemoryCallback(), family, lora)
    whole.train()
    make_trainer(tmp_path / "parts", MemoryCallback(stop_at=2), family, lora).train()
    assert read(tmp_path / "parts/progress.json")["step"] == 2
    resumed = make_trainer(tmp_path / "parts", MemoryCallback(), family, lora)
    resumed.train(resume_from_checkpoint=True)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    for key in "step", "losses", "tokens", "supervised_tokens":
        assert (
            read(tmp_path / "parts/progress.json")[key]
            == read(tmp_path / "whole/progress.json")[key]
        )
    loaded = MemoryModel.from_pretrained(base_model(family), tmp_path / "parts/checkpoint-5")
    assert_close(
        dict(loaded.named_parameters()), dict(whole.model.named_parameters()), atol=0, rtol=0
    )


def test_the_parameters_keep_the_order_by_which_a_releases_checkpoint_holds_their_moments():
    stores = attach_memory(base_model(), recall="phrase").stores
    ports = (
        "gates",
        *(f"projections.language.{x}" for x in ("input", "output", "gate")),
        "initial.0",
    )
    assert [name for name, _ in stores.named_parameters()] == [
        *(f"neural.{x}" for x in ("taps", "rate", "opening", "gate")),
        *(f"neural.ports.{x}" for x in ports),
        "adapter.gate",
        *(f"adapter.adapter.{x}" for x in ("log_rate", "down.0", "down.1", "up.0", "up.1")),
        "slots.gate",
        "slots.reader.sharpness",
    ]


def test_evaluation_reports_recall_and_does_not_change_training(tmp_path):
    plain = make_trainer(tmp_path / "plain", MemoryCallback(), eval_strategy="steps", eval_steps=2)
    plain.train()
    options = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "metric_for_best_model": "recall_nll_correct",
        "greater_is_better": False,
    }
    watched = make_trainer(
        tmp_path, MemoryCallback(examples(3), rest_ratio=0.5), dropout=0.1, **options
    )
    watched.train()
    assert read(tmp_path / "recall-4.json")["stores"].keys() == {"neural", "slots", "adapter"}
    progress = read(tmp_path / "progress.json")
    assert progress["rest_seconds"] == pytest.approx(progress["train_seconds"] / 2)
    assert watched.state.best_metric is not None
    assert_close(watched.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)


def test_a_non_finite_gradient_is_named_before_any_step(tmp_path):
    trainer = make_trainer(tmp_path, MemoryCallback())
    trainer.model.stores["slots"].gate.register_hook(lambda grad: grad * torch.nan)
    with pytest.raises(
        FloatingPointError, match=r"step 1, the gradient of stores.slots.gate .* first of 1\)"
    ):
        trainer.train()
    assert all(x.isfinite().all() for x in trainer.model.parameters())


def test_a_non_finite_loss_is_named(tmp_path):
    trainer = make_trainer(tmp_path, MemoryCallback())
    trainer.model.stores["neural"].ports.gates.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="the write_read loss is nan"):
        trainer.train()


NEW_PROCESS = """
import sys, torch
from tests.helpers.tiny_models import base_model
from torch_impl.hf import Memory, MemoryModel
model = MemoryModel.from_pretrained(base_model(), sys.argv[1])
memory = Memory.load(sys.argv[1] + "/notes")
print(model.generate(torch.tensor([[1, 2], [3, 4]]), memory=memory, max_new_tokens=9).tolist())
"""


@pytest.mark.slow
def test_a_new_process_gives_the_same_answers(tmp_path, pytestconfig):
    model = opened(with_lora(base_model())).eval()
    memory = model.write(tokens(2, 9))
    model.save_pretrained(tmp_path)
    memory.save(tmp_path / "notes")
    command = [sys.executable, "-c", NEW_PROCESS, tmp_path]
    printed = subprocess.check_output(command, cwd=pytestconfig.rootpath, timeout=300)
    expected = model.generate(torch.tensor([[1, 2], [3, 4]]), memory=memory, max_new_tokens=9)
    assert json.loads(printed) == expected.tolist()


def test_only_weights_that_may_have_changed_are_saved():
    model = attach_memory(base_model().requires_grad_(False))
    assert {name.partition(".")[0] for name in model.state_dict()} == {
        "stores",
        "memory_description",
    }
    model.lm_head.requires_grad_()
    model(tokens(1, 3))
    model.requires_grad_(False)
    assert [name for name in model.state_dict() if name.startswith("base.")] == [
        "base.lm_head.weight"
    ]
    other = attach_memory(base_model().requires_grad_(False))
    other.load_state_dict(model.state_dict())
    assert other.state_dict().keys() == model.state_dict().keys()


def test_another_models_memory_and_weights_are_refused_by_name(tmp_path):
    first, second = (
        attach_memory(base_model(seed=n, name_or_path=f"lab/{n}").requires_grad_(False))
        for n in (1, 2)
    )
    first.write(tokens(1, 5)).save(tmp_path / "notes")
    first.save_pretrained(tmp_path)
    memory = Memory.load(tmp_path / "notes")
    with pytest.raises(ValueError, match=r"another model.*: lab/1 .* this is lab/2"):
        second.generate(tokens(1, 3), memory=memory)
    with pytest.raises(ValueError, match=r"another model.*: lab/1"):
        opened(first.base)(tokens(1, 3), memory=memory)
    with pytest.raises(ValueError, match="trained on lab/1, and lab/2 has other weights"):
        MemoryModel.from_pretrained(second.base, tmp_path)


@pytest.mark.parametrize("name", ["notes", "model.safetensors", "memory_receipt.json"])
def test_a_cut_file_is_named(tmp_path, name):
    model = opened(base_model())
    model.write(tokens(1, 5)).save(tmp_path / "notes")
    model.save_pretrained(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-9])
    with pytest.raises(ValueError, match=name):
        Memory.load(tmp_path / name) if name == "notes" else MemoryModel.from_pretrained(
            base_model(), tmp_path
        )


def test_a_whole_models_folder_is_not_overwritten(tmp_path):
    base_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="holds a whole model"):
        attach_memory(base_model()).save_pretrained(tmp_path)


def test_label_smoothing_is_refused_since_it_would_leave_the_memorys_losses_out(tmp_path):
    with pytest.raises(ValueError, match="own losses need the labels"):
        make_trainer(tmp_path, MemoryCallback(), label_smoothing_factor=0.1, max_steps=1).train()


def test_a_memory_from_before_further_training_is_refused():
    model, ids = opened(base_model().requires_grad_(False)), tokens(1, 4)
    memory = model.write(tokens(1, 5)).detach()
    model(ids, memory=memory)
    model(ids, labels=ids, source_ids=tokens(1, 5)).loss.backward()
    torch.optim.Adam(model.stores.parameters(), 0.01, fused=True).step()
    with pytest.raises(ValueError, match="before further training"):
        model(ids, memory=memory)


def test_a_base_with_one_edited_element_is_refused(tmp_path):
    attach_memory(base_model(vocab_size=4000).requires_grad_(False)).save_pretrained(tmp_path)
    edited = base_model(vocab_size=4000)
    edited.get_input_embeddings().weight.data[1234, 1] += 1
    with pytest.raises(ValueError, match="has other weights"):
        MemoryModel.from_pretrained(edited, tmp_path)


def test_what_the_trainer_saves_loads_and_is_refused_on_another_base(tmp_path):
    trainer = make_trainer(tmp_path, MemoryCallback(stop_at=2))
    trainer.train()
    trainer.save_model(tmp_path / "bare")
    loaded = MemoryModel.from_pretrained(base_model(), tmp_path / "bare")
    assert_close(
        dict(loaded.named_parameters()), dict(trainer.model.named_parameters()), atol=0, rtol=0
    )
    other = make_trainer(tmp_path, MemoryCallback())
    other.model.get_input_embeddings().weight.data += 1
    with pytest.raises(ValueError, match="has other weights"):
        other.train(resume_from_checkpoint=True)


def test_merged_weights_are_not_silently_left_out(tmp_path):
    trainer = make_trainer(tmp_path, MemoryCallback())
    trainer.train()
    trainer.model.merge_adapter()
    with pytest.raises(ValueError, match="save before merging"):
        trainer.model.save_pretrained(tmp_path / "merged")


def test_the_highest_nll_is_not_taken_for_the_best(tmp_path):
    with pytest.raises(ValueError, match="greater_is_better=False"):
        make_trainer(
            tmp_path,
            MemoryCallback(),
            metric_for_best_model="recall_nll_correct",
            save_strategy="no",
        ).train()


def test_dictionaries_collate_as_examples_do_and_a_missing_source_is_noticed(tmp_path):
    rows = examples(4)
    batch = collate_examples(rows)
    assert_close(collate_examples([dataclasses.asdict(row) for row in rows]), batch)
    assert_close(
        collate_examples([{key: x[n] for key, x in batch.items()} for n in range(4)]), batch
    )
    trainer = make_trainer(tmp_path, MemoryCallback(), max_steps=2)
    trainer.data_collator = lambda _: {key: batch[key] for key in ("input_ids", "labels")}
    with pytest.warns(UserWarning, match="learns only from batches that hold source_ids"):
        trainer.train()


def test_a_copy_that_has_changed_refuses_the_originals_memory():
    model = opened(base_model())
    memory, twin = model.write(tokens(1, 6)), copy.deepcopy(model)
    twin(tokens(1, 3), memory=memory)
    twin.stores["neural"].gate.data += 1
    with pytest.raises(ValueError, match="another model"):
        twin(tokens(1, 3), memory=memory)


def test_the_stores_may_be_cast_and_the_generation_config_replaced():
    model = opened(with_lora(base_model()))
    source = tokens(2, 6)
    question = tokens(2, 3)
    in_float32 = model(question, source_ids=source).logits
    assert_close(
        model.bfloat16()(question, source_ids=source).logits.float(), in_float32, atol=0.2, rtol=0
    )
    model.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    assert model.generate(question).shape == (2, 5)
    assert model.generate(question, transformers.GenerationConfig(max_new_tokens=1)).shape == (2, 4)


def test_packed_rows_and_prompt_tuning_are_refused():
    row = tokens(1, 6)
    with pytest.raises(ValueError, match="no packed sequences"):
        opened(base_model())(row, labels=row, position_ids=torch.arange(6)[None] % 3)
    tuned = peft.get_peft_model(
        base_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(TypeError, match="prompt or prefix tuning"):
        attach_memory(tuned)
