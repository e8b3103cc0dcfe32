"""Speculative decoding with the draft head (Leviathan et al., 2023; Chen et al., 2023)."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import DynamicCache

from experiments.distill_draft._data import Context, look_back
from experiments.distill_draft._teacher import last_states
from experiments.distill_draft._torch_trainer import TorchHead


class Decoder(NamedTuple):
    """Gives the teacher's own text at temperature 0, and otherwise its own distribution of texts.

    Attributes:
        head: With None, this is plain decoding with a KV cache.
        draft_tokens: How many tokens are drafted for each pass of the teacher.
        ends: Tokens after which it stops.
    """

    model: Any
    head: TorchHead | None
    draft_tokens: int
    ends: Collection[int] = ()
    temperature: float = 0.0
    generator: torch.Generator | None = None

    @torch.inference_mode()
    def __call__(self, prompt: list[int], length: int) -> list[int]:
        """Returns up to `length` new tokens."""
        text, cache, stop = list(prompt), DynamicCache(), len(prompt) + length
        drafted: list[int] = []
        draft_probs: list[Tensor] = []
        while len(text) < stop:
            new_tokens = torch.tensor(
                [text[cache.get_seq_length() :] + drafted], device=self.model.device
            )
            states = last_states(self.model, new_tokens, cache)[0, -1 - len(drafted) :]
            new = self._verify(drafted, draft_probs, self.model.get_output_embeddings()(states))
            for token in new:
                text.append(token)
                if token in self.ends or len(text) == stop:
                    return text[len(prompt) :]
            if rejected := len(drafted) + 1 - len(new):
                cache.crop(-rejected)
            count = min(self.draft_tokens, stop - len(text) - 1)
            drafted, draft_probs = self._draft(states[len(new) - 1], text, count)
        return []

    def _draft(
        self, hidden: Float[Tensor, "D"], text: list[int], count: int
    ) -> tuple[list[int], list[Float[Tensor, "V_kept"]]]:
        """Returns the tokens, and the distributions that they were sampled from."""
        if self.head is None:
            return [], []
        state, drafted, draft_probs = self.head.start(hidden), list[int](), []
        for _ in range(count):
            context = Context(*torch.tensor(look_back(text + drafted), device=hidden.device))
            state, draft = self.head.advance(state, context)
            logits = self.head.logits(draft, context)
            if self.temperature:
                draft_probs.append((logits / self.temperature).softmax(-1))
            index = self._sample(draft_probs[-1]) if self.temperature else logits.argmax()
            drafted.append(int(self.head.frozen.kept[index]))
        return drafted, draft_probs

    def _verify(
        self, drafted: list[int], draft_probs: list[Tensor], logits: Float[Tensor, "N V"]
    ) -> list[int]:
        """Returns the accepted draft tokens, followed by one of the teacher's own."""
        if not self.temperature:
            greedy: list[int] = logits.argmax(-1).tolist()
            agreed = next(
                (at for at, token in enumerate(drafted) if token != greedy[at]), len(drafted)
            )
            return greedy[: agreed + 1]
        rows = (logits / self.temperature).softmax(-1)
        for at, (token, p) in enumerate(zip(drafted, rows, strict=False)):
            assert self.head is not None
            q = torch.zeros_like(p).index_copy_(0, self.head.frozen.kept, draft_probs[at])
            if torch.rand((), generator=self.generator) * q[token] >= p[token]:
                return [*drafted[:at], self._sample((p - q).clamp(min=0))]
        return [*drafted, self._sample(rows[-1])]

    def _sample(self, weights: Float[Tensor, "V"]) -> int:
        return int(torch.multinomial(weights.cpu(), 1, generator=self.generator))
