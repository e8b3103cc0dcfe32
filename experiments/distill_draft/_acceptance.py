"""How often speculative decoding would accept the head's drafts. One judge for both backends."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Int

from experiments.distill_draft._data import Corpus
from experiments.distill_draft._head import Frozen, Weights
from experiments.distill_draft._torch_trainer import draft, on_device

_ANCHORS_AT_ONCE = 64


def measure_acceptance(
    weights: Weights, frozen: Frozen, corpus: Corpus, anchors: Int[np.ndarray, "A 2"]
) -> dict[str, Any]:
    """The rate at each draft position and the expected accepted length, along the text.

    A token drawn from `q` is accepted by a verifier `p` with probability `sum(min(p, q))`
    (Leviathan et al., 2023). The sum runs over the whole vocabulary, not the cached buckets.
    """
    tensors = {name: on_device(array) for name, array in weights.items()}
    frozen = Frozen(*map(on_device, frozen))
    chances = []
    for part in np.split(anchors, range(_ANCHORS_AT_ONCE, len(anchors), _ANCHORS_AT_ONCE)):
        batch = corpus.batch(part)
        logits = draft(tensors, frozen, on_device(batch.hidden)) @ frozen.head.T
        logits += tensors["embed"][on_device(batch.previous)] @ tensors["proj"].T
        verifier = on_device(corpus.verifier_hidden(part)) @ frozen.head.T
        chances.append(torch.minimum(logits.softmax(-1), verifier.softmax(-1)).sum(-1))
    chance = torch.cat(chances)
    return {
        "acceptance": chance.mean(0).tolist(),
        "accepted_length": chance.cumprod(-1).sum(-1).mean().item(),
    }
