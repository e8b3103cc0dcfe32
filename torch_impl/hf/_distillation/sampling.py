"""Replaces a batch's answers by sampled ones, for on-policy distillation (Agarwal et al., 2024)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import LogitsProcessor, LogitsProcessorList

from torch_impl._modes import evaluating
from torch_impl.hf._distillation.batches import Batch, is_packed, last_answer_start, scored_tokens
from torch_impl.hf._layout import input_device
from twinspec.distill import NO_LABEL

IS_OWN_SAMPLE = "is_own_sample"  # marks a batch whose labels the student made up

# A model's own settings for chatting would change the distribution that is sampled.
_PLAIN_SAMPLING = {
    "do_sample": False,  # `_Draw` samples, and leaves one token for greedy decoding to take
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "forced_eos_token_id": None,
    "penalty_alpha": 0.0,
    "use_cache": True,
    "return_dict_in_generate": False,
}


def is_on_policy(step: int, share: float) -> bool:
    """Spreads that share of the steps evenly, starting with the first. It needs no state."""
    return math.ceil(round((step + 1) * share, 9)) > math.ceil(round(step * share, 9))


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Samples from a model's own distribution, over the `vocabulary` that both models have."""

    max_new_tokens: int
    context: float
    vocabulary: int
    end_ids: frozenset[int]

    def with_answers(self, batch: Batch, model: Any, seed: list[int], *, replace: bool) -> Batch:
        """Samples an answer for each row that lacks one, or with `replace`, for every row.

        The prompt is what precedes a row's last answer. A row that marks no answer is one itself.
        """
        if is_packed(batch):
            raise ValueError("on_policy takes no packed examples; give each a row of its own")
        ids, scored = batch["input_ids"].cpu(), scored_tokens(batch).cpu()
        attended = batch.get("attention_mask", torch.ones_like(ids)).cpu() != 0
        rows = [
            (x[mask], marks[mask]) for x, marks, mask in zip(ids, scored, attended, strict=True)
        ]
        starts = [last_answer_start(marks) for _, marks in rows]
        chosen = [at for at, (x, _) in enumerate(rows) if replace or starts[at] == len(x)]
        if not chosen:
            return batch
        prompts = [rows[index][0][: starts[index]] for index in chosen]
        for index, prompt, answer in zip(
            chosen, prompts, self._sample(model, prompts, seed), strict=True
        ):
            tokens = torch.cat([prompt, answer])
            rows[index] = tokens, torch.arange(len(tokens)) >= len(prompt)
        columns = {
            "input_ids": ([tokens for tokens, _ in rows], 0),
            "attention_mask": ([torch.ones_like(tokens) for tokens, _ in rows], 0),
            "labels": ([torch.where(marks, tokens, NO_LABEL) for tokens, marks in rows], NO_LABEL),
        }
        device = batch["input_ids"].device
        padded = {
            name: pad_sequence(x, True, fill).to(device) for name, (x, fill) in columns.items()
        }
        return padded | ({IS_OWN_SAMPLE: True} if replace else {})

    def _sample(self, model: Any, prompts: list[Tensor], seed: list[int]) -> list[Int[Tensor, "_"]]:
        ids, mask = (
            pad_sequence(x, True, padding_side="left").to(input_device(model))
            for x in (prompts, [torch.ones_like(prompt) for prompt in prompts])
        )
        if (room := self.context - ids.shape[1]) < 1:
            raise ValueError(
                f"a prompt of {ids.shape[1]} tokens leaves no room for an answer in the context of "
                f"{self.context}; shorten it"
            )
        with torch.no_grad(), evaluating(model):
            output = model.generate(
                input_ids=ids,
                attention_mask=mask,
                max_new_tokens=int(min(self.max_new_tokens, room)),
                eos_token_id=sorted(self.end_ids) or None,
                pad_token_id=0,
                logits_processor=LogitsProcessorList([_Draw(seed, self.vocabulary)]),
                **_PLAIN_SAMPLING,
            )
        answers = output[:, ids.shape[1] :].cpu()
        is_end = torch.isin(answers, torch.tensor(sorted(self.end_ids), dtype=answers.dtype))
        has_ended = is_end.cumsum(1) > is_end
        return [answer[~ended] for answer, ended in zip(answers, has_ended, strict=True)]


class _Draw(LogitsProcessor):
    """Samples by the inverse CDF, from a generator of its own.

    The Trainer restores torch's random state only after it has fetched a resumed run's first batch.
    """

    def __init__(self, seed: list[int], vocabulary: int) -> None:
        self._rng, self._vocabulary = np.random.default_rng(seed), vocabulary

    def __call__(self, input_ids: Any, scores: Float[Tensor, "B V"]) -> Any:
        cumulative = scores[:, : self._vocabulary].softmax(-1).cumsum(-1)
        # In (0, 1], so that a token of probability 0 is never drawn.
        uniform = 1 - torch.from_numpy(self._rng.random((len(scores), 1), np.float32))
        drawn = torch.searchsorted(cumulative, uniform.to(cumulative) * cumulative[:, -1:])
        return torch.zeros_like(scores).scatter_(1, drawn.clamp(max=self._vocabulary - 1), 1)
