"""Loads the teacher, and has it answer prompts."""

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from torch_impl.distill import TeacherTopK, teacher_top_k

_FEW_ROWS = range(2, 17)
_PLACEHOLDER = "\N{SNOWMAN}"


class Answers(NamedTuple):
    """`hidden[w, a]` is the state from which the teacher chose `tokens[w, a]`, by `teacher[w, a]`."""

    tokens: Int[np.ndarray, "W A"]
    hidden: Float[np.ndarray, "W A D"]
    teacher: TeacherTopK[Any]


def load_teacher(name: str) -> tuple[Any, Any]:
    """The model, in float32, and its tokenizer."""
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu").requires_grad_(False)
    tokens = torch.arange(1, 5, device=model.device)[None]
    plain = model.base_model(tokens).last_hidden_state @ model.get_output_embeddings().weight.T
    if not torch.allclose(plain, model(tokens).logits, atol=1e-2):
        raise ValueError(
            f"{name} scales, caps or biases its logits; "
            "this experiment needs a teacher whose logits are hidden @ head.T"
        )
    if model.device.type == "cpu":
        for layer in model.modules():
            if type(layer) is torch.nn.Linear and layer.bias is None:
                layer.forward = functools.partial(_linear, layer.weight)
    return model, AutoTokenizer.from_pretrained(name)


def _linear(
    weight: Float[Tensor, "O I"], x: Float[Tensor, "*batch I"]
) -> Float[Tensor, "*batch O"]:
    """For a few rows, a CPU's BLAS is much faster with the matrix on the left."""
    if x.shape[:-1].numel() not in _FEW_ROWS:
        return torch.nn.functional.linear(x, weight)
    return (weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)


def last_states(
    model: Any, tokens: Int[Tensor, "B T"], cache: DynamicCache
) -> Float[Tensor, "B T D"]:
    """Adds the tokens to the cache, whose keyword transformers is renaming, one model at a time."""
    keyword = "cache" if _takes_cache(model.base_model.forward.__func__) else "past_key_values"
    states: Tensor = model.base_model(tokens, use_cache=True, **{keyword: cache})[0]
    return states


@functools.cache
def _takes_cache(forward: Any) -> bool:
    return "cache" in inspect.signature(forward).parameters


def end_tokens(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [] if ids is None else np.ravel(ids).tolist()


def as_prompts(
    tokenizer: Any, passages: Int[np.ndarray, "W P"], request: str
) -> Int[np.ndarray, "W Q"]:
    """A chat model is asked about each passage. Any other model continues it."""
    if not tokenizer.chat_template:
        return passages
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": request + _PLACEHOLDER}],
        tokenize=False,
        add_generation_prompt=True,
    )
    before, after = (
        np.tile(np.int32(tokenizer(part, add_special_tokens=False).input_ids), (len(passages), 1))
        for part in chat.rsplit(_PLACEHOLDER, 1)
    )
    return np.hstack([before, passages, after])


@torch.inference_mode()
def answer(model: Any, prompts: Int[np.ndarray, "W Q"], length: int, k: int) -> Answers:
    """Decodes greedily, and continues past any end token."""
    tokens = torch.as_tensor(prompts, device=model.device).long()
    cache, head = DynamicCache(), model.get_output_embeddings()
    # The prompts' common prefix is run once.
    if shared := int((prompts == prompts[0]).all(0)[:-1].cumprod().sum()):
        last_states(model, tokens[:1, :shared], cache)
        cache.batch_repeat_interleave(len(tokens))
    tokens, steps = tokens[:, shared:], []
    for _ in range(length):
        hidden = last_states(model, tokens, cache)[:, -1]
        top = teacher_top_k(head(hidden), k)
        tokens = top.ids[:, :1]
        steps.append((hidden.clone(), *top[:3]))
    states, *fields = (torch.stack(field, 1).cpu().numpy() for field in zip(*steps, strict=True))
    return Answers(fields[0][..., 0], states, TeacherTopK(*fields))
