"""Measures how often speculative decoding would accept the head's drafts, for either backend."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from experiments.distill_draft._data import Context, Corpus
from experiments.distill_draft._torch_trainer import TorchHead, on_device

_BATCH_SIZE = 64


def measure_acceptance(
    head: TorchHead, matrix: Float[Tensor, "V D"], corpus: Corpus, anchors: Int[np.ndarray, "N 2"]
) -> dict[str, Any]:
    """Returns each draft position's acceptance rate and the expected accepted length, teacher-forced.

    A token drawn from `q` is accepted by a verifier `p` with probability `sum(min(p, q))`
    (Leviathan et al., 2023). `p` is the whole distribution from the teacher's `matrix`, not the
    cached buckets. In greedy decoding a token is accepted if it is the teacher's. Drafts in
    which the teacher repeats itself are easy, so the others are also reported apart, as `fresh_`.
    """
    sampled, greedy = [], []
    for part in np.split(anchors, range(_BATCH_SIZE, len(anchors), _BATCH_SIZE)):
        batch = corpus.batch(part)
        context, kept = Context(*map(on_device, batch.context)), head.frozen.kept
        q = head.logits(head.drafts(on_device(batch.hidden), context), context).softmax(-1)
        p = (on_device(corpus.verifier_hidden(part)) @ matrix.T).softmax(-1)
        sampled.append(torch.minimum(q, p[..., kept]).sum(-1))
        greedy.append((kept[q.argmax(-1)] == on_device(batch.labels)).float())
    repeats, hits = torch.tensor(corpus.repeats(anchors)), torch.cat(greedy).cpu()
    results: dict[str, Any] = {"repeated_tokens": repeats.float().mean().item()}
    kinds = {"": torch.cat(sampled), "greedy_": hits, "fresh_greedy_": hits[~repeats.any(1)]}
    for prefix, accepted in kinds.items():
        results[f"{prefix}acceptance"] = accepted.mean(0).tolist()
        results[f"{prefix}accepted_length"] = accepted.cumprod(-1).sum(-1).mean().item()
    return results
