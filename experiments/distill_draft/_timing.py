"""Times speculative decoding beside plain decoding and transformers' prompt lookup."""

import time
from collections import Counter
from functools import partial
from typing import Any

import torch

from experiments._run import progress
from experiments.distill_draft._decoding import Decoder

PLAIN, SPECULATIVE = "plain", "draft head"


def time_decoding(speculative: Decoder, prompts: list[list[int]], length: int) -> dict[str, Any]:
    """Decodes greedily by each method. Times and forward passes include the prompt's."""
    model = speculative.model
    methods: dict[str, Any] = {
        "transformers' generate": partial(_generate, speculative),
        PLAIN: speculative._replace(head=None),
        **{
            f"transformers' prompt lookup of {count}": partial(
                _generate, speculative, prompt_lookup_num_tokens=count
            )
            for count in (3, 10)
        },
        SPECULATIVE: speculative,
    }
    totals: dict[str, Counter[str]] = {name: Counter() for name in methods}
    seconds = dict.fromkeys(methods, 0.0)
    for method in methods.values():
        method(prompts[0], 4)
    for index, prompt in enumerate(progress(prompts, "Decoding")):
        texts = {}
        for name in reversed(methods) if index % 2 else methods:
            with model.base_model.register_forward_pre_hook(partial(_count, totals[name])):
                start = time.perf_counter()
                texts[name] = methods[name](prompt, length)
                seconds[name] += time.perf_counter() - start
        for name, text in texts.items():
            totals[name].update(tokens=len(text), same=text == texts["transformers' generate"])
    per_token = {name: seconds[name] / total["tokens"] for name, total in totals.items()}
    fastest_plain = min(per_token[PLAIN], per_token["transformers' generate"])
    return {
        name: {
            "tokens_per_pass": total["tokens"] / total["passes"],
            "seconds_per_token": per_token[name],
            "speed": fastest_plain / per_token[name],
            "same_text": total["same"] / len(prompts),
        }
        for name, total in totals.items()
    }


def _count(total: Counter[str], *_: Any) -> None:
    total["passes"] += 1


@torch.inference_mode()
def _generate(decoder: Decoder, prompt: list[int], length: int, **options: int) -> list[int]:
    tokens = torch.tensor([prompt], device=decoder.model.device)
    output = decoder.model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        do_sample=False,
        repetition_penalty=1.0,
        max_new_tokens=length,
        pad_token_id=0,
        **options,
    )
    return list(output[0, len(prompt) : len(prompt) + length].tolist())
