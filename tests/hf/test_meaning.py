import copy
import json

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.testing import assert_close

from tests.helpers.tiny_models import base_model, examples, opened, tokens, with_lora
from torch_impl.hf import (
    Example,
    Memory,
    MemoryCallback,
    MemoryModel,
    attach_memory,
    collate_examples,
    evaluate_policy,
    evaluate_recall,
)

STORES = ["neural", "slots", "adapter"]


def meaning(family="llama", **options):
    """Its policy takes several actions."""
    model = opened(base_model(family).double(), recall="meaning", **options)
    model.stores["policy"].weight.data.zero_()[:, :16] = torch.randn(5, 16)
    return model


def token_nll(model, batch, memory):
    logits = model(batch["input_ids"], batch["attention_mask"], memory=memory).logits
    labels = batch["labels"][:, 1:]
    return F.cross_entropy(logits[:, :-1].mT, labels, reduction="none")[labels != -100]


def action_nll(model, batch, memory):
    """With no memory, each store alone, and all."""
    forced = copy.deepcopy(model)
    forced.stores["policy"].weight.data[-1, -1] = 1e3
    together = forced.write(batch["source_ids"], batch["source_mask"])
    nll = [token_nll(model, batch, x) for x in (None, *map(memory.only, STORES))]
    return torch.stack([*nll, token_nll(forced, batch, together)]).detach()


def position_weights(nll):
    return 0.3 + 0.7 * (nll[0] - nll[1:].amin(0) - 5).sigmoid()


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "granite", "gpt_neox", "idefics3"])
def test_it_changes_no_logit_at_first_and_its_loss_is_that_of_the_models_logits(family):
    base, batch = base_model(family), collate_examples(examples(3))
    expected = base(input_ids=batch["input_ids"]).logits
    untrained = attach_memory(base, recall="meaning")
    assert torch.equal(untrained(batch["input_ids"], source_ids=tokens(3, 9)).logits, expected)
    model = meaning(family)
    output, parts = model(**batch), model.loss_parts
    memory = model.write(batch["source_ids"], batch["source_mask"])
    assert_close(parts["supervised"], token_nll(model, batch, memory).mean(), check_dtype=False)
    nll = action_nll(model, batch, memory)
    for at, action in enumerate([*STORES, "all"], 1):
        expected = (position_weights(nll) * nll[at]).mean()
        assert_close(parts[f"read_{action}"], expected, check_dtype=False)
        assert (nll[at] - nll[0]).mean().abs() > 1e-4
    own = sum(x for name, x in parts.items() if name.startswith(("read_", "distil", "policy")))
    assert_close(output.loss, parts["supervised"] + 0.05 * own)
    loss, *_ = model(**batch, loss_only=True, return_dict=False)
    assert_close(loss, output.loss)


def test_the_adapter_is_distilled_towards_all_stores_and_they_are_not():
    model, batch = meaning(), collate_examples(examples(3))
    model.stores["policy"].weight.data[-1, -1] = 1e3
    memory = model.write(batch["source_ids"], batch["source_mask"])
    weights = position_weights(action_nll(model, batch, memory))
    del batch["source_ids"], batch["source_mask"]
    scored = batch["labels"][:, 1:] != -100
    p, q = (
        model(**batch, memory=x).logits[:, :-1][scored].softmax(-1).detach()
        for x in (memory, memory.only("adapter"))
    )
    ids = p.topk(20).indices
    p, q = (
        torch.cat([top, 1 - top.sum(1, True)], 1) for top in (p.gather(1, ids), q.gather(1, ids))
    )
    with model._connected(batch, memory, None, None) as connection:
        model.base(**batch)
    head = connection._head
    loss = connection.score(batch["labels"]).losses(head, model.settings)["distillation"]
    assert_close(loss, (weights * (p * (p / q).log()).sum(1)).mean())
    gates = torch.autograd.grad(loss, [model.stores[name].gate for name in STORES])
    assert [bool(x.any()) for x in gates] == [False, False, True]


def test_the_adapters_write_is_a_step_down_the_sources_own_loss():
    model, source = meaning("gpt2"), tokens(1, 9)
    adapter, key, rate = (model.stores[name] for name in ("adapter", "key", "rate"))
    for parameter in key.scores, key.by_distance:
        parameter.data[1] = parameter.data[0]  # so that a token's query is its key
    rate.weight.data.zero_()
    adapter.gate.data.fill_(1e-6)
    model.lm_head.weight.data /= model.lm_head.weight.data.std(1, keepdim=True)
    memory = model.write(source).only("adapter").detach()
    written = memory.stores["adapter"]["up"].clone()
    up = memory.stores["adapter"]["up"].zero_().requires_grad_()
    loss = F.cross_entropy(
        model(source, memory=memory).logits[0, :-1], source[0, 1:], reduction="sum"
    )
    written = memory.stores["adapter"]["moments"] @ written
    assert_close(written, -0.5 * torch.autograd.grad(loss, up)[0] / 16e-6)


@torch.no_grad()
def test_the_adapter_does_not_grow_with_the_source():
    model = attach_memory(base_model(), recall="meaning")
    short, long = (model.write(tokens(1, n)).stores["adapter"]["up"] for n in (40, 4000))
    assert long.norm() < short.norm()


def test_a_routers_loss_is_kept():
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(**sizes, **heads, output_router_logits=True)
    model, ids = (
        attach_memory(transformers.MixtralForCausalLM(config), recall="meaning"),
        tokens(2, 5),
    )
    model(ids, labels=ids, source_ids=ids)
    assert_close(model.loss_parts["supervised"], model.base(ids, labels=ids).loss)
    with pytest.raises(ValueError, match="no router loss"):
        model(ids, labels=ids, loss_only=True)


def test_a_recurrent_model_leaves_its_padding_out_while_it_generates():
    config = transformers.MambaConfig(vocab_size=64, hidden_size=16, num_hidden_layers=2)
    model, ids = (
        opened(transformers.MambaForCausalLM(config).eval(), recall="meaning"),
        tokens(1, 6),
    )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    options["memory"] = model.write(tokens(1, 9))
    padded = model.generate(ids, attention_mask=(torch.arange(6) > 1)[None].long(), **options)
    assert_close(padded.logits, model.generate(ids[:, 2:], **options).logits, atol=1e-4, rtol=0)


def test_a_row_gives_the_same_alone_and_padded_and_sees_no_later_token():
    model, sources, ids = meaning("gpt2"), tokens(3, 45), tokens(3, 24)
    source_mask, mask = torch.rand(3, 45) < 0.8, torch.rand(3, 24) < 0.8
    sources[2], source_mask[2] = sources[0], source_mask[0]
    together = model(ids, mask.long(), memory=model.write(sources, source_mask)).logits
    for row in range(3):
        own = model.write(sources[row][source_mask[row]][None])
        alone = model(ids[row][mask[row]][None, :-3], memory=own).logits
        assert_close(together[row][mask[row]][:-3], alone[0])


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_with_a_cache_equals_that_without(beams):
    model, ids = meaning(), tokens(2, 14)
    options = {"max_new_tokens": 8, "num_beams": beams}
    options["attention_mask"] = (torch.arange(14) >= torch.tensor([[0], [4]])).long()
    memory = model.write(tokens(2, 9))
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found = model.generate(ids, memory=memory, **options).logits
    assert_close(found, model.generate(ids, memory=memory, use_cache=False, **options).logits)
    assert not torch.allclose(found[1], model.generate(ids, **options).logits[1], atol=1e-3)


@pytest.mark.parametrize("recall", ["phrase", "meaning"])
@torch.no_grad()
def test_a_further_write_starts_from_the_memory_and_leaves_it_as_it_was(recall, tmp_path):
    model = opened(base_model(), recall=recall)
    first, second = tokens(1, 7), tokens(2, 6)
    with torch.inference_mode():
        memory = model.write(first)
        memory.save(tmp_path / "notes")
        both = model.write(second, memory=memory)
    loaded = Memory.load(tmp_path / "notes")
    assert_close(memory.stores, loaded.stores, atol=0, rtol=0)
    assert_close(both.select([1]).stores, model.write(second[1:], memory=loaded).stores)
    assert_close(model.write(tokens(1, 0), memory=loaded).stores, loaded.stores)
    fresh, ids = model.write(second), tokens(2, 5)
    for store in STORES:
        logits = [model(ids, memory=x.only(store)).logits for x in (both, fresh, memory)]
        assert not torch.allclose(logits[0], logits[1])
        assert not torch.allclose(logits[0], logits[2])
    partly = model.write(second, memory=loaded.only("neural"))
    assert_close(partly.only("neural").stores, both.only("neural").stores)
    assert_close(partly.only("slots").stores, fresh.only("slots").stores)
    with pytest.raises(ValueError, match="2 memories for 3 rows"):
        model.write(tokens(3, 4), memory=both)


def test_the_policys_metrics_are_those_of_forward_passes():
    model, rows = meaning(), examples(6)
    found, batch = evaluate_policy(model, rows, batch_size=4), collate_examples(rows)
    memory = model.write(batch["source_ids"], batch["source_mask"])
    chosen = token_nll(model, batch, memory)
    nll = action_nll(model, batch, memory)
    best = nll.amin(0)
    assert found["regret"] == pytest.approx((chosen - best).mean().item())
    assert list(found["fixed_regret"].values()) == pytest.approx((nll - best).mean(1).tolist())
    shares = torch.isclose(nll, chosen, rtol=0, atol=1e-10).double().mean(1)
    assert list(found["actions"].values()) == pytest.approx(shares.tolist())
    assert shares.count_nonzero() > 2
    sources = collate_examples([Example(x.source_ids, x.source_ids) for x in rows])
    assert evaluate_recall(model, rows, batch_size=4)["source_nll"] == pytest.approx(
        {
            "empty": token_nll(model, sources, None).mean().item(),
            "adapter": token_nll(model, sources, memory.only("adapter")).mean().item(),
        }
    )


def test_a_margin_withholds_the_unsure_reads_and_leaves_the_stores_training_alone():
    rows = examples(6)
    batch, shares, gradients, nll = collate_examples(rows), [], [], []
    for margin in 0, 100, 1e6:
        torch.manual_seed(0)
        model = meaning(read_margin=margin)
        shares.append(evaluate_policy(model, rows)["actions"]["none"])
        gradients.append(torch.autograd.grad(model(**batch).loss, [*model.stores.parameters()]))
        memory = model.write(batch["source_ids"], batch["source_mask"])
        nll.append(token_nll(model, batch, memory))
    unread = token_nll(model, batch, None)
    assert shares[0] < shares[1] < shares[2] == 1
    assert [(x == unread).double().mean().item() for x in nll] == pytest.approx(shares)
    assert ((nll[1] == nll[0]) | (nll[1] == unread)).all()
    assert_close(gradients[1], gradients[0], rtol=0, atol=0)
    assert not torch.equal(token_nll(model, batch, memory.only("slots")), unread)


def train(folder, callback, size=4, resume=None):
    model = attach_memory(with_lora(base_model()), dim=12, slots=4, rank=2, recall="meaning")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=4,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=4 // size,
        learning_rate=1e-2,
        optim="sgd",
        eval_strategy="steps",
        eval_steps=4,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    if size == 2:
        model.gradient_checkpointing_enable()
    rows = examples(12)
    trainer = transformers.Trainer(
        model, arguments, collate_examples, rows, rows[:4], callbacks=[callback]
    )
    trainer.train(resume)
    return trainer


def test_the_trainer_accumulates_resumes_and_reports(tmp_path):
    whole = train(tmp_path / "whole", MemoryCallback(examples(3)))
    expected = dict(whole.model.named_parameters())
    pieces = train(tmp_path / "pieces", MemoryCallback(), size=2)
    assert_close(dict(pieces.model.named_parameters()), expected)
    train(tmp_path / "parts", MemoryCallback(stop_at=2))
    train(tmp_path / "parts", MemoryCallback(), resume=True)
    loaded = MemoryModel.from_pretrained(base_model(), tmp_path / "parts/checkpoint-4")
    assert_close(dict(loaded.named_parameters()), expected, atol=0, rtol=0)
    audit = json.loads((tmp_path / "whole/audit-2.json").read_text())
    assert all(audit[part]["without_gradient"] == [] for part in [*STORES, "key", "rate", "policy"])
    logged = {name for record in whole.state.log_history for name in record}
    names = "policy_regret", "policy_temperature", "policy_actions_none", "source_nll_adapter"
    assert {f"eval_recall_{x}" for x in (*names, "stores_slots_nll_wrong", "nll_correct")} <= logged


@pytest.mark.parametrize("stores", [STORES, ["adapter"]], ids=str)
@pytest.mark.parametrize("precision", ["weights", "autocast", "stores too"])
def test_bfloat16_and_rows_without_a_source_or_a_label_give_finite_gradients(stores, precision):
    base = base_model()
    model = opened(
        base if precision == "autocast" else base.bfloat16(), recall="meaning", stores=stores
    )
    model = model.bfloat16() if precision == "stores too" else model
    odd = [Example.answering([1, 2], [3]), Example([1, 2], [-100] * 2, [4, 5])]
    for rows in examples(2) + odd, odd[1:]:
        with torch.autocast("cpu", enabled=precision == "autocast"):
            loss = model(**collate_examples(rows)).loss
        grads = torch.autograd.grad(loss, list(model.stores.parameters()))
        assert all(x.isfinite().all() for x in (loss, *grads))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="choose phrase or meaning"):
        attach_memory(base_model(), recall="semantic")
    with pytest.raises(ValueError, match="no store would learn"):
        attach_memory(base_model(), loss_weight=0, recall="meaning")
    with pytest.raises(ValueError, match="has no read policy"):
        evaluate_policy(opened(base_model()), examples(2))
    with pytest.raises(ValueError, match="loss_only needs labels"):
        meaning()(tokens(1, 3), loss_only=True)
    adapted = peft.get_peft_model(base_model(), peft.LoraConfig(target_modules=["lm_head"]))
    with pytest.raises(ValueError, match="modules_to_save"):
        attach_memory(adapted, recall="meaning")
