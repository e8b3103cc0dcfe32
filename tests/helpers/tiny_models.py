"""Small Hugging Face models with random weights, and examples for them."""

import peft
import torch
import transformers as hf

from torch_impl.hf import Example, attach_memory

VOCABULARY, IMAGE_TOKEN = 40, 39
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def base_model(family="llama", seed=0, **options):
    torch.manual_seed(seed)
    if family == "idefics3":
        config = hf.Idefics3Config(
            vision_config=_VISION | {"image_size": 8, "patch_size": 2},
            text_config=_TEXT | {"model_type": "llama"},
            image_token_id=IMAGE_TOKEN,
            pad_token_id=0,
        )
        return hf.Idefics3ForConditionalGeneration(config).eval()
    sizes = {k: v for k, v in _TEXT.items() if family != "gpt2" or k != "num_key_value_heads"}
    config = hf.AutoConfig.for_model(family, **sizes | options)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def with_lora(base, dropout=0.0):
    gpt2 = base.config.model_type == "gpt2"
    targets = ["c_attn"] if gpt2 else ["q_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, lora_dropout=dropout, fan_in_fan_out=gpt2)
    return peft.get_peft_model(base, config)


def opened(base, recall="phrase", **options):
    """With every gate open, as after training."""
    model = attach_memory(base, dim=12, slots=4, rank=2, recall=recall, **options)
    with torch.no_grad():
        for parameter in model.stores.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


def tokens(*shape):
    return torch.randint(1, IMAGE_TOKEN, shape)


def examples(count):
    """Of unequal lengths."""
    return [
        Example.answering(*(tokens(n).tolist() for n in (3 + i % 3, 1 + i % 4, 5 + i % 5)))
        for i in range(count)
    ]
