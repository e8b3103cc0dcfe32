"""Slab AdamW on real architectures, under wrappers and under Hugging Face's Trainer."""

import pytest
import torch
import transformers
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.helpers.slab_groups import GOLDEN
from torch_impl.optim import SLAB_RULES, SlabAdamW


def group_of(optimizer):
    return {
        name: group["name"] for group in optimizer.param_groups for name in group["param_names"]
    }


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
def test_the_golden_names_keep_their_groups_under_ddp_compile_and_checkpointing():
    model = nn.Module()
    for name in GOLDEN:
        *path, leaf = name.split(".")
        module = model
        for segment in path:
            if not hasattr(module, segment):
                module.add_module(segment, nn.Module())
            module = getattr(module, segment)
        module.register_parameter(leaf, nn.Parameter(torch.ones(2)))
    model.core.slabs.slab1 = checkpoint_wrapper(model.core.slabs.slab1)
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(model))
    assert group_of(SlabAdamW(wrapped, rules=SLAB_RULES)) == GOLDEN


BLOCK = ("attn", "mlp", "norm")
ARCHITECTURES = {
    "GPT2LMHeadModel": (
        {"shared": ("embedding", "norm"), "slab{}": (*BLOCK, "bias")},
        {
            "transformer.h.1.attn.c_proj.weight": "slab1/attn",
            "transformer.wte.weight": "shared/embedding",
        },
    ),
    "LlamaForCausalLM": (
        {"shared": ("embedding", "norm", "head"), "slab{}": BLOCK},
        {"model.layers.1.post_attention_layernorm.weight": "slab1/norm"},
    ),
    "ViTForImageClassification": (
        {"shared": ("embedding", "norm", "bias", "head"), "slab{}": (*BLOCK, "bias")},
        {"vit.embeddings.cls_token": "shared/embedding"},
    ),
    "T5ForConditionalGeneration": (
        {"shared": ("embedding", "norm"), "decoder.slab{}": BLOCK, "encoder.slab{}": BLOCK},
        {"decoder.block.1.layer.1.EncDecAttention.q.weight": "decoder.slab1/attn"},
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_automatic_rules_leave_nothing_in_other(name):
    kind = getattr(transformers, name)
    roles, samples = ARCHITECTURES[name]
    config = kind.config_class()
    config.num_hidden_layers = config.num_decoder_layers = 2
    with torch.device("meta"):
        model = kind(config)
    groups = group_of(SlabAdamW(model))
    expected = [
        f"{slab.format(n)}/{role}" for slab in roles for n in range(2) for role in roles[slab]
    ]
    assert list(dict.fromkeys(groups.values())) == list(dict.fromkeys(expected))
    assert groups.keys() == dict(model.named_parameters()).keys()
    assert samples.items() <= groups.items()


def test_the_trainer_collects_statistics_and_resumes_bit_for_bit(tmp_path):
    def train(**options):
        transformers.set_seed(0)
        model = transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=2, n_head=2)
        )
        optimizer = SlabAdamW(
            model,
            1e-2,
            lr_scales={"lm_head": 0.5},
            warmup={"norm": 5},
            freeze={"h.0": 4},
            stats_every=1,
        )
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(20, (16, 6))]
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=2,
            lr_scheduler_type="cosine",
            use_cpu=True,
            disable_tqdm=True,
        )
        transformers.Trainer(
            model, arguments, train_dataset=rows, optimizers=(optimizer, None)
        ).train(**options)
        return model.state_dict(), optimizer.last_stats

    whole, stats = train()
    resumed, resumed_stats = train(resume_from_checkpoint=tmp_path / "checkpoint-3")
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert resumed_stats == stats
    assert stats.slabs["slab0"].update_ratio > 0
