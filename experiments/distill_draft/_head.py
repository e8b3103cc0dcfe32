"""The draft head's starting weights and training recipe, which both backends share.

    x        = (hidden - mean) / spread
    draft[j] = hidden + spread * (silu(x @ up) @ down[j] + gain[j] * x + shift[j])
    logits   = draft[j] @ head.T + embed[previous] @ proj.T

Untrained, it repeats the teacher's next-token distribution at all five positions.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Float
from numpy.typing import NDArray

from experiments.distill_draft._data import DRAFT_LENGTH, Corpus, DraftBatch

Weights = dict[str, NDArray[np.float32]]

# Adam moves each element by about its rate, so a matrix that sums many inputs gets a smaller one.
RATE_SCALES = {"up": 0.1, "down": 0.1, "gain": 3.0, "shift": 3.0, "embed": 3.0, "proj": 1.0}


class Frozen(NamedTuple):
    head: Float[Any, "V D"]
    mean: Float[Any, "D"]
    spread: Float[Any, "D"]


class Trainer(Protocol):
    """One training run on one backend. The objective is a divergence, or "labels"."""

    def __init__(self, weights: Weights, frozen: Frozen, objective: Any) -> None: ...

    def step(self, batch: DraftBatch, rate: float) -> float:
        """One Adam step; returns the loss before it."""

    def weights(self) -> Weights: ...


def initial_state(corpus: Corpus, *, rank: int, rng: np.random.Generator) -> tuple[Weights, Frozen]:
    vocabulary, width = corpus.head.shape
    if not 0 < rank <= width:
        raise ValueError(f"--rank is {rank}; it must be in [1, {width}]")
    trained_on = corpus.hidden[tuple(corpus.anchors("train").T)]
    # The head's principal components tell tokens apart from the start, also those never seen.
    centred = corpus.head - corpus.head.mean(0)
    components = centred @ np.linalg.eigh(centred.T @ centred).eigenvectors[:, -rank:]
    weights = {
        "up": rng.normal(size=(width, width)) / width**0.5,
        "down": np.zeros((DRAFT_LENGTH, width, width)),
        "gain": np.zeros((DRAFT_LENGTH, width)),
        "shift": np.zeros((DRAFT_LENGTH, width)),
        "embed": components / components.std(0),
        "proj": np.zeros((vocabulary, rank)),
    }
    frozen = Frozen(corpus.head, trained_on.mean(0), trained_on.std(0) + 1e-6)
    return {name: array.astype(np.float32) for name, array in weights.items()}, frozen


def rate_at(step: int, steps: int, peak: float) -> float:
    """Linear warm-up over the first tenth, then linear decay."""
    return peak * min((step + 1) / max(steps / 10, 1), (steps - step) / (0.9 * steps), 1)
