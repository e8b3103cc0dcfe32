import copy
import dataclasses
import inspect

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.helpers.tiny_models import IMAGE_TOKEN, base_model, examples, opened, tokens, with_lora
from torch_impl.hf import (
    AttachSettings,
    Example,
    attach_memory,
    collate_examples,
    evaluate_recall,
    score_answers,
)
from torch_impl.hf._memory.audit import audit

FAMILIES = ["gpt2", "llama", "qwen3", "phi3", "gemma2", "idefics3"]
STORES = ["neural", "slots", "adapter"]


def gradients(model, *losses):
    model.zero_grad()
    for loss in losses:
        loss().backward()
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
def test_attaching_leaves_the_logits_and_the_random_state_unchanged(family):
    base, ids = base_model(family), tokens(2, 7)
    expected = base(input_ids=ids).logits
    random_state = torch.get_rng_state()
    model = attach_memory(base, recall="phrase")
    assert torch.equal(torch.get_rng_state(), random_state)
    for memory in None, model.write(tokens(2, 9)):
        assert torch.equal(model(ids, memory=memory).logits, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_store_changes_the_logits_and_the_base_stays_unhooked(family):
    base, ids = base_model(family), tokens(2, 7)
    model, expected = opened(base), base(input_ids=ids).logits
    memory, empty = model.write(tokens(2, 9)), model(ids).logits
    for store in STORES:
        assert (model(ids, memory=memory.only(store)).logits - empty).abs().max() > 1e-3
    assert torch.equal(base(input_ids=ids).logits, expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_row_gives_the_same_alone_and_padded_among_others(family):
    model = opened(base_model(family).double())
    sources = tokens(3, 45)
    ids = tokens(3, 8)
    source_mask = torch.rand(3, 45) < 0.8
    mask = torch.arange(8) >= torch.tensor([[0], [3], [5]])
    memory = model.write(sources.masked_fill(~source_mask, -1), source_mask)
    together = model(ids, mask.long(), memory=memory).logits
    for row in range(3):
        own = model.write(sources[row][source_mask[row]][None])
        alone = model(ids[row][mask[row]][None], memory=own).logits
        assert_close(
            together[row][mask[row]], alone[0], atol=1e-5, rtol=0
        )  # Llama's norms are float32


def test_questions_and_labels_change_nothing_that_is_written():
    model, source = opened(base_model("gpt2")).train(), tokens(2, 9)
    memory = model.write(source)
    before, ids = copy.deepcopy(memory.detach().stores), tokens(2, 6)
    model(ids, labels=ids.masked_fill(torch.arange(6) < 3, -100), memory=memory).loss.backward()
    assert_close(memory.stores, before, atol=0, rtol=0)
    assert_close(model.write(source).stores, before, atol=0, rtol=0)
    model.eval()
    with_labels = model(ids, labels=tokens(2, 6), source_ids=source).logits
    assert torch.equal(with_labels, model(ids, memory=memory).logits)
    changed = torch.cat([ids[:, :4], tokens(2, 2)], 1)
    assert_close(model(changed, memory=memory).logits[:, :4], with_labels[:, :4])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_writes_the_same_and_leaves_no_gradient(mode):
    model, source = opened(base_model()), tokens(2, 9)
    with mode():
        memory = model.write(source.clone())
    assert_close(memory.stores, model.write(source).stores)
    assert all(x.grad is None for x in model.parameters())
    assert not any(x.requires_grad for held in memory.stores.values() for x in held.values())


@pytest.mark.parametrize("length", [0, 1])
def test_a_source_without_a_pair_writes_no_weights(length):
    model, ids = opened(base_model()), tokens(1, 5)
    memory = model.write(tokens(1, length)).only("neural", "adapter")
    assert_close(model(ids, memory=memory).logits, model(ids).logits)


def test_one_repeated_token_stays_finite_at_the_highest_write_rate():
    model = opened(base_model(), stores=["neural"])
    source, store = torch.full((1, 4096), 7), model.stores["neural"]
    store.rate.data[-1] = 100 * torch.layer_norm(model.lm_head.weight[7], [16])
    assert model.write(source).stores["neural"]["weights"].norm() < 20


@pytest.mark.parametrize("family", ["gpt2", "llama", "idefics3"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generation_with_a_cache_equals_that_without_and_each_row_alone(family, beams):
    model, ids = opened(base_model(family)), tokens(2, 5)
    ids[1, :2] = ids[1, 2]  # the penalty counts padding too
    memory = model.write(tokens(2, 9))
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
    options = {"max_new_tokens": 8, "num_beams": beams, "repetition_penalty": 5.0}
    found = model.generate(ids, attention_mask=mask, memory=memory, **options)
    assert torch.equal(
        found, model.generate(ids, attention_mask=mask, memory=memory, use_cache=False, **options)
    )
    assert torch.equal(
        found[1:, 2:], model.generate(ids[1:, 2:], memory=memory.select([1]), **options)
    )
    assert not torch.equal(found, model.generate(ids, attention_mask=mask, **options))


@pytest.mark.parametrize("family", ["gpt2", "llama", "idefics3"])
def test_micro_batches_add_up_to_the_whole_batch(family):
    model = opened(with_lora(base_model(family))).eval()
    rows = examples(5)
    rows.append(Example([1, 2, 3], [-100] * 3, [4, 5]))
    count = sum(label != -100 for row in rows for label in row.labels)
    whole = gradients(model, lambda: model(**collate_examples(rows)).loss)
    pieces = [
        lambda part=part: model(**collate_examples(part), num_items_in_batch=count).loss
        for part in (rows[:2], rows[2:5], rows[5:])
    ]
    assert_close(gradients(model, *pieces), whole, atol=2e-5, rtol=1e-4)


def test_the_loss_is_the_supervised_one_and_a_share_of_the_memorys():
    model = opened(base_model(), loss_weight=0.3)
    batch = collate_examples(examples(3))
    output, parts = model(**batch), model.loss_parts
    supervised = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, batch["labels"][:, 1:])
    assert min(parts["write_read"], parts["reader"]) > 0
    assert_close(output.loss, supervised + 0.3 * (parts["write_read"] + parts["reader"]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gives_the_same_gradients(reentrant):
    model = opened(base_model()).train()
    batch = collate_examples(examples(3))
    expected = gradients(model, lambda: model(**batch).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model, lambda: model(**batch).loss), expected)


def test_images_train_the_vision_port():
    model = attach_memory(base_model("idefics3").requires_grad_(False), recall="phrase")
    ids = [1, *[IMAGE_TOKEN] * 4, 2, 3]
    seeing = Example(ids, [-100] * 6 + [3], [5, 6], {"pixel_values": torch.randn(1, 1, 3, 8, 8)})
    for rows, expected in (examples(2), False), ([*examples(1), seeing], True):
        gradients(model, lambda rows=rows: model(**collate_examples(rows)).loss)
        assert (
            all("vision" not in x for x in audit(model)["neural"]["without_gradient"]) == expected
        )


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_trains_float32_stores(autocast):
    base = base_model()
    model = opened(base if autocast else base.bfloat16())
    batch = collate_examples(examples(3))
    with torch.autocast("cpu", enabled=autocast):
        loss = model(**batch).loss
    loss.backward()
    assert all(
        x.grad.dtype == torch.float32 and x.grad.isfinite().all() for x in model.stores.parameters()
    )


def test_recall_scores_what_a_forward_pass_gives():
    model, rows = opened(base_model()), examples(5)
    guess = model.generate(
        torch.tensor([[1, 2]]), source_ids=torch.tensor([[3, 4, 5]]), max_new_tokens=3
    )
    rows.append(Example.answering([1, 2], guess[0, 2:].tolist(), [3, 4, 5]))
    found = evaluate_recall(model, rows, batch_size=4)
    batch = collate_examples(rows)
    memory = model.write(batch.pop("source_ids"), batch.pop("source_mask"))
    wrong = memory.select([1, 2, 3, 4, 5, 0])
    for metric, held in [
        (found["nll"]["correct"], memory),
        (found["nll"]["empty"], None),
        (found["nll"]["wrong"], wrong),
        (found["stores"]["slots"]["nll"]["wrong"], wrong.only("slots")),
    ]:
        model(**batch, memory=held)
        assert metric == pytest.approx(model.loss_parts["supervised"].item(), rel=1e-5)
    likeliest = model(**batch, memory=memory).logits.argmax(-1)
    labels = batch["labels"][:, 1:]
    exact = ((likeliest[:, :-1] == labels) | (labels == -100)).all(1)
    assert exact[-1]
    assert found["exact_match"]["correct"] == pytest.approx(exact.float().mean().item())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: attach_memory(m.base, ["nerual"]), "choose from neural, slots, adapter"),
        (lambda m: attach_memory(m), "already has a memory"),
        (lambda m: attach_memory(m.base.model), "without an output head"),
        (
            lambda m: attach_memory(base_model("gpt_neox"), recall="phrase"),
            "leave slots out of stores",
        ),
        (lambda m: m.write("a text"), "source_ids is a str"),
        (lambda m: m.write(tokens(5)), r"source_ids has shape \[5\]"),
        (lambda m: m.write(torch.tensor([[1, 99]])), "holds 99"),
        (lambda m: m(tokens(4, 3), memory=m.write(tokens(2, 3))), "2 memories for 4 rows"),
        (lambda m: m(tokens(1, 3), memory={}), "memory is a dict"),
        (
            lambda m: m(tokens(1, 3), memory=m.write(tokens(1, 3)), source_ids=tokens(1, 3)),
            "pass one",
        ),
        (lambda m: m(tokens(1, 3), torch.ones(1, 1, 3, 3)), "4D masks"),
        (lambda m: with_lora(m)(input_ids=tokens(1, 3)), r"use attach_memory\(get_peft_model"),
        (lambda m: evaluate_recall(m, examples(1)), "two sources or more"),
        (lambda m: score_answers(m.base, []), "examples is empty"),
        (
            lambda m: score_answers(m.base, [*examples(1), Example([1, 2], [-100, -100])]),
            "example 1 has no answer",
        ),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(attach_memory(base_model()))


def test_attach_memory_takes_every_setting_with_its_default():
    _, *parameters = inspect.signature(attach_memory).parameters.values()
    assert {x.name: x.default for x in parameters} == dataclasses.asdict(AttachSettings())
    sizes = {"dim": 6, "slots": 5, "rank": 3, "seed": 2}
    policy = {"recall": "meaning", "policy_temperature": 0.7, "read_cost": 0.2}
    policy |= {"unanswered_weight": 0.6, "read_margin": 0.4}
    settings = {"stores": ("slots",), "loss_weight": 0.3} | sizes | policy
    assert dataclasses.asdict(attach_memory(base_model(), **settings).settings) == settings


def test_scoring_answers_takes_dictionaries_and_gives_the_models_own_loss():
    base, rows = base_model(), examples(3)
    scores, batch = score_answers(base, rows, batch_size=2), collate_examples(rows)
    loss = base(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss
    assert scores["nll"] == pytest.approx(loss.item(), rel=1e-5)
    assert score_answers(base, list(map(dataclasses.asdict, rows)), batch_size=2) == scores


def test_a_cache_from_the_bare_model_is_refused():
    model = attach_memory(base_model())
    output = model.base(tokens(1, 3), use_cache=True)
    cache = {name: x for name, x in output.items() if isinstance(x, transformers.Cache)}
    with pytest.raises(ValueError, match="filled without the memory"):
        model(tokens(1, 1), **cache)


def test_a_write_keeps_no_activations_below_the_adapted_layers():
    base = base_model(num_hidden_layers=4)
    model, tracked = opened(with_lora(base)), []
    for layer in base.model.layers:
        layer.mlp.register_forward_hook(lambda _, __, output: tracked.append(output.requires_grad))
    model.write(tokens(2, 5))
    assert tracked == [False, False, True, True]
    assert torch.is_grad_enabled()
