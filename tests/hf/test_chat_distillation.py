"""Distilling on conversations: live, from a cache, in JAX, and on the student's own samples."""

import copy
import json
import os
import pickle
import subprocess
import sys

import datasets
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from trl import SFTConfig

from jax_impl import distill as jax_side
from tests.helpers import ranks
from tests.helpers.tiny_models import VOCABULARY, base_model
from tests.hf.test_distillation import make, trained
from torch_impl.hf import ChatDataset, DistillationTrainer, cache_teacher
from twinspec.chat import SequenceReader
from twinspec.teacher_cache import TeacherCache, TeacherCacheWriter

WORDS = ["pad", "end", "system", "user", "assistant", *map(str, range(5, VOCABULARY))]
END, USER, ASSISTANT = 1, 3, 4
# Each conversation's turns, of which the user has the first. The template marks no answer.
CHATS = [[[5, 6], [7], [8, 9, 10], [11, 12]], [[13], [14, 15, 16]], [[17, 18], [19], [20], [21]]]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tokenizer():
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "pad"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="pad", eos_token="end", chat_template=TEMPLATE
    )


def messages(turns):
    return [
        {"role": ("user", "assistant")[index % 2], "content": " ".join(map(str, turn))}
        for index, turn in enumerate(turns)
    ]


def by_hand(turns):
    ids, labels = [], []
    for index, turn in enumerate(turns):
        ids += [ASSISTANT if index % 2 else USER, *turn, END]
        labels += [-100, *turn, END] if index % 2 else [-100] * (len(turn) + 2)
    return {"input_ids": ids, "labels": labels}


RECORDS = [{"messages": messages(turns), "id": index} for index, turns in enumerate(CHATS)]
PROMPTS = [{"prompt": messages(turns[:1])} for turns in CHATS]
HAND = list(map(by_hand, CHATS))


def dense_terms(student, teacher):
    """The mean KL and cross-entropy over the labelled tokens, from both models' own logits."""
    terms = []
    for row in HAND:
        ids, scored = torch.tensor(row["input_ids"]), torch.tensor(row["labels"])[1:] != -100
        log_q, log_p = (x(ids[None]).logits[0, :-1].log_softmax(-1) for x in (student, teacher))
        both = (log_p.exp() * (log_p - log_q)).sum(-1), -log_q.gather(1, ids[1:, None])[:, 0]
        terms.append(torch.stack(both, 1)[scored])
    return torch.cat(terms).mean(0).tolist()


def saved(text=None):
    with open("chat.jsonl", "wb") as file:  # noqa: PTH123
        file.write((text or "\n".join(map(json.dumps, RECORDS))).encode())
    return "chat.jsonl"


def sharegpt(record):
    names = {"user": "human", "assistant": "gpt"}
    turns = [{"from": names[x["role"]], "value": x["content"]} for x in record["messages"]]
    return {"conversations": turns}


SOURCES = {
    "Dataset": lambda: datasets.Dataset.from_list(RECORDS),
    "stream": lambda: datasets.Dataset.from_list(RECORDS).to_iterable_dataset(),
    "ChatDataset": lambda: ChatDataset(saved(), tokenizer()),
    "ShareGPT": lambda: list(map(sharegpt, RECORDS)),
    "file": saved,
    "file from Windows": lambda: saved("\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS))),
    "JSON array": lambda: saved(json.dumps(RECORDS, indent=2)),
}


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("source", SOURCES)
def test_conversations_give_the_loss_and_the_step_of_labels_built_by_hand(source, cached):
    teacher, data = base_model(seed=1), SOURCES[source]()
    kl, cross_entropy = dense_terms(base_model(), teacher)
    options = {"teacher": teacher, "k": VOCABULARY, "ce_weight": 0.5}
    expected = trained(base_model(), HAND, **options)
    if cached:
        data = cache_teacher(teacher, data, "cache", k=VOCABULARY, tokenizer=tokenizer())
        options = {"ce_weight": 0.5, "fallback_weight": 1.0}  # which must not score the user
    trainer = make(
        base_model(), data, {"logging_steps": 1}, processing_class=tokenizer(), **options
    )
    before = trainer.evaluate(data)
    trainer.train()
    assert_close(trainer.model.state_dict(), expected)
    terms = {"teacher_loss": kl, "label_loss": cross_entropy / 2, "loss": kl + cross_entropy / 2}
    assert {name: before[f"eval_{name}"] for name in terms} == pytest.approx(terms, rel=1e-4)
    assert {name: trainer.state.log_history[0][name] for name in terms} == pytest.approx(
        terms, rel=1e-3
    )


def test_in_jax_a_cache_of_either_teacher_gives_the_loss_of_labels_built_by_hand():
    student, teacher = base_model(), base_model(seed=1)

    def in_jax(function):
        return lambda tokens: jnp.array(function(torch.tensor(np.array(tokens))).detach().numpy())

    options = {"k": VOCABULARY, "tokenizer": tokenizer()}
    logits = in_jax(lambda tokens: teacher(tokens).logits)
    for cache in (
        cache_teacher(teacher, RECORDS, "torch", **options),
        jax_side.cache_teacher(logits, saved(), "jax", batch_positions=32, **options),
    ):
        batch = cache.batch([0, 1, 2], length=24)
        hidden = in_jax(lambda tokens: student.model(tokens).last_hidden_state)(batch.inputs)
        head = student.lm_head.weight.detach().numpy()
        output = jax_side.bucket_loss(
            hidden, head, batch.teacher, labels=batch.labels, mask=batch.mask, ce_weight=1.0
        )
        found = [float(output.teacher_loss), float(output.label_loss)]
        assert found == pytest.approx(dense_terms(student, teacher), rel=1e-4)


@pytest.mark.slow
def test_a_jax_teacher_fills_a_cache_without_torch():
    script = (
        "import sys; sys.modules['torch'] = None\n"
        "import jax; from jax_impl.distill import cache_teacher\n"
        "cache = cache_teacher(lambda x: jax.nn.one_hot(x + 1, 9), [[1, 2, 3]], 'cache', k=1)\n"
        "assert cache[0].teacher.ids[:, 0].tolist() == [-1, 2, 3]"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (RECORDS, {"processing_class": None}, "pass the tokenizer as processing_class"),
        ([RECORDS[0], {"messages": messages([[5]])}], {}, "sequence 1: it has no answer"),
        ([{"messages": messages([[5] * 40, [6]])}], {}, "sequence 0: .* context of 32"),
        ([{"prompt": "5", "response": "6"}], {"on_policy": 0.5}, "'response' would not be read"),
        ([{"messages": messages([[5], [6], [7]]), "completion": "8"}], {}, "'completion' would"),
        ([{"instruction": "5", "context": "6", "output": "7"}], {}, "'context' would not be read"),
        (RECORDS, {"on_policy": 1.5}, "on_policy"),
        (RECORDS, {"on_policy": 0.5, "teacher": None}, "on_policy"),
    ],
)
def test_what_cannot_be_read_is_named_before_training(data, options, message):
    defaults = {"teacher": base_model(seed=1), "processing_class": tokenizer()}
    with pytest.raises(ValueError, match=message):
        make(base_model(), data, **defaults | options)


def with_template(old, new):
    changed = tokenizer()
    changed.chat_template = TEMPLATE.replace(old, new)
    changed.add_tokens(["end"], special_tokens=True)
    return changed


def test_a_template_that_ends_the_last_turn_differently_has_every_answer_scored():
    closing = with_template("{% endif %}", "{% else %}9{% endif %}")
    closing.chat_template = closing.chat_template.replace(" end ", "end ")
    found = SequenceReader(tokenizer=closing).read(RECORDS[0])
    assert found.labels.tolist() == [*HAND[0]["labels"], 9]


def test_reasoning_is_scored_under_any_of_its_names_or_refused():
    turns = messages([[5], [6]])
    thinking = with_template("{{ m.content }}", "{{ m.thinking }} {{ m.content }}")
    record = {"messages": [turns[0], turns[1] | {"thinking": "7 8"}]}
    found = SequenceReader(tokenizer=thinking).read(record)
    assert found.tokens[found.scored].tolist() == [7, 8, 6, END]
    stripping = with_template("m.content", "m.content.split('</think>')[-1]")
    inline = {"messages": [turns[0], turns[1] | {"content": "<think> 7 8 </think> 6"}]}
    for refused in record, inline:
        with pytest.raises(ValueError, match="template leaves out"):
            SequenceReader(tokenizer=stripping).read(refused)


def test_a_table_gives_no_row_the_keys_of_another_rows_tools():
    reader = SequenceReader(
        tokenizer=with_template("{% for", "{{ tools[0].keys() | join(' ') }} {% for")
    )
    rows = [RECORDS[0] | {"tools": [{key: "x"}]} for key in ("7", "8")]
    found = reader.read(datasets.Dataset.from_list(rows)[1])
    assert found.tokens.tolist() == [8, *HAND[0]["input_ids"]]
    with pytest.raises(TypeError, match="pass its rows"):
        list(reader.read_all(datasets.Dataset.from_list(rows).to_pandas()))


def test_a_collator_that_would_have_the_prompts_scored_is_refused():
    options = {"teacher": base_model(seed=1), "processing_class": tokenizer()}
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    with pytest.raises(ValueError, match="drops the examples' labels"):
        trained(base_model(), RECORDS[:1], data_collator=collator, **options)
    flattening = transformers.DataCollatorWithFlattening()
    assert_close(
        trained(base_model(), RECORDS, data_collator=flattening, **options),
        trained(base_model(), RECORDS, **options),
    )


def test_a_copy_of_a_cached_conversation_scores_the_same_tokens():
    cache = cache_teacher(base_model(), RECORDS, "cache", tokenizer=tokenizer())
    with TeacherCacheWriter("copy", cache.info) as writer:
        writer.append(*pickle.loads(pickle.dumps(cache[0])))
    assert TeacherCache("copy").batch([0]).labels.tolist() == [HAND[0]["labels"][1:]]


def with_sft_config(data, on_policy=0.0, **settings):
    args = SFTConfig("run", use_cpu=True, bf16=False, **settings)
    options = {
        "teacher": base_model(seed=1),
        "processing_class": tokenizer(),
        "on_policy": on_policy,
    }
    return next(
        iter(DistillationTrainer(base_model(), args, None, data, **options).get_train_dataloader())
    )


def test_the_settings_of_an_sft_config_are_honoured_or_refused():
    batch = with_sft_config(
        RECORDS[:1], max_length=7, pad_to_multiple_of=4, assistant_only_loss=True
    )
    assert batch["labels"].tolist() == [[*HAND[0]["labels"][:7], -100]]
    texts = [{"body": "5 6 7", "text": "8"}]
    assert with_sft_config(texts, dataset_text_field="body")["input_ids"].tolist() == [[5, 6, 7]]
    with pytest.raises(ValueError, match="does not mark its answers"):
        with_sft_config([{"text": "5 6"}], assistant_only_loss=True)
    with pytest.raises(ValueError, match="packing=True"):
        with_sft_config(RECORDS, packing=True)
    with pytest.raises(ValueError, match="cuts the prompt"):
        with_sft_config(RECORDS, on_policy=1.0, max_length=3)
    with pytest.raises(ValueError, match="context of 32"):
        with_sft_config([{"text": "5 " * 40}], max_length=64)


def on_policy(student, data=PROMPTS, arguments=None, **options):
    defaults = {"teacher": base_model(seed=1), "on_policy": 0.5, "max_new_tokens": 6}
    steps = {"max_steps": 4, "learning_rate": 0.1, "per_device_train_batch_size": 2}
    return make(
        student, data, steps | (arguments or {}), processing_class=tokenizer(), **defaults | options
    )


def scored_batches(trainer):
    seen, score = [], trainer.compute_loss
    trainer.compute_loss = lambda *args, **kw: seen.append(args[1]) or score(*args, **kw)
    trainer.train()
    return seen


@pytest.mark.parametrize("data", [PROMPTS, RECORDS], ids=["prompts", "conversations"])
def test_on_policy_a_student_that_is_its_own_teacher_has_no_loss(data):
    model = base_model()
    assert abs(on_policy(model, data, teacher=model).train().training_loss) < 2e-6
    assert on_policy(model, data).train().training_loss > 0.01


def test_on_policy_only_the_last_answer_is_sampled_and_only_on_its_share_of_steps():
    batches = scored_batches(on_policy(base_model(), RECORDS[:1]))
    prompt, rows = HAND[0]["input_ids"][:-3], [x["labels"][0].tolist() for x in batches]
    assert rows[1] == rows[3] == HAND[0]["labels"]
    assert rows[0] != rows[2]
    for batch in batches[::2]:
        ids, labels = (batch[name][0].tolist() for name in ("input_ids", "labels"))
        assert (ids[: len(prompt)], labels) == (prompt, [-100] * len(prompt) + ids[len(prompt) :])
        assert 0 < len(ids) - len(prompt) <= 6


@pytest.mark.parametrize("prompt", ["5 6 7", [5, 6, 7]])
def test_on_policy_a_row_that_marks_no_answer_is_a_prompt_at_every_step(prompt):
    for batch in scored_batches(on_policy(base_model(), [prompt])):
        assert batch["labels"][0].tolist() == [-100] * 3 + batch["input_ids"][0, 3:].tolist()


def test_on_policy_refuses_an_answer_that_does_not_follow_the_generation_prompt():
    reader = SequenceReader(
        tokenizer=with_template("assistant {%", "assistant 9 {%"), allow_prompts=True
    )
    assert reader.read(PROMPTS[0]).tokens[-1] == 9
    with pytest.raises(ValueError, match="leave that answer out"):
        reader.read(RECORDS[0])


@pytest.mark.slow
def test_on_policy_samples_follow_the_students_own_distribution():
    student = base_model()
    student.generation_config.update(
        do_sample=True, top_k=2, temperature=0.1, repetition_penalty=9.0
    )
    prompt = torch.tensor([[USER, 5, 6, END, ASSISTANT]])
    expected = student(prompt).logits[0, -1].softmax(-1).detach()
    arguments = {"max_steps": 1, "per_device_train_batch_size": 3000}
    rows = [{"input_ids": prompt[0]}] * 3000
    (batch,) = scored_batches(on_policy(student, rows, arguments, max_new_tokens=1))
    found = batch["labels"][:, -1].bincount(minlength=VOCABULARY) / 3000
    assert ((found - expected).abs() < 4.5 * (expected / 3000).sqrt() + 1e-3).all()


@pytest.mark.parametrize("stop", [1, 2])
def test_on_policy_a_resumed_run_equals_an_uninterrupted_one(stop):
    arguments = {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
    whole, resumed = (
        on_policy(base_model(attention_dropout=0.2), PROMPTS, arguments) for _ in "ab"
    )
    whole.train()
    expected = copy.deepcopy(whole.model.state_dict())
    resumed.train(f"run/checkpoint-{stop}")
    assert_close(resumed.model.state_dict(), expected, rtol=0, atol=0)


def sample_apart_and_stay_equal(rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    trainer = on_policy(base_model(), PROMPTS[:1] * 4, {"ddp_backend": "gloo"})
    own = scored_batches(trainer)[0]["labels"].tolist(), trainer.model.state_dict()
    everyones = [None, None]
    torch.distributed.all_gather_object(everyones, own)
    assert everyones[0][0] != everyones[1][0]
    assert_close(everyones[0][1], everyones[1][1], rtol=0, atol=0)


@pytest.mark.slow
def test_on_policy_ranks_sample_apart_and_stay_equal():
    ranks.run_on_ranks(sample_apart_and_stay_equal, 2, ranks.free_port())
