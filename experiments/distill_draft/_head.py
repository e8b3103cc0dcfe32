"""The draft head's starting weights, training recipe and file, which both backends share.

It is a small recurrent network, as in Hydra (Ankner et al., 2024), that also sees the token which
prompt lookup would propose. `Z` is the teacher's head, whitened. For each drafted token:

    state  += Z[previous] @ token + Z[copied] @ copy + match[matched]
    state  += (silu(norm(state) @ gate) * (norm(state) @ up)) @ down
    draft   = norm(state) @ read + (norm(state) @ trust) * Z[copied] / D
    logits  = draft @ Z[kept].T + bias + embed[previous] @ proj.T

The state starts as the teacher's hidden one, standardised. Untrained, the head gives each kept token
its frequency.
"""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Float, Int
from numpy.typing import NDArray

from experiments.distill_draft._data import LONGEST_MATCH, Corpus, DraftBatch
from twinspec.checks import check_format
from twinspec.files import replace_atomically

Weights = dict[str, NDArray[np.float32]]

# Adam moves each element by about its learning rate, so a matrix with many inputs gets a lower one.
LEARNING_RATE_SCALES = {
    "token": 0.1,
    "copy": 0.1,
    "gate": 0.1,
    "up": 0.1,
    "down": 0.1,
    "read": 0.004,
    "trust": 0.1,
    "match": 3.0,
    "bias": 0.5,
    "embed": 1.0,
    "proj": 0.1,
}
# At Adam's usual 1e-8, a gradient that is only rounding error would take a whole step.
ADAM_EPSILON = 1e-6
_FORMAT, _FORMAT_VERSION = "gradtwin draft head", 1


class Frozen(NamedTuple):
    """The head's constants. `table` is `Z`, and `kept_index` is each token's index in `kept`, or -1."""

    table: Float[Any, "V D"]
    mean: Float[Any, "D"]
    std: Float[Any, "D"]
    kept: Int[Any, "V_kept"]
    kept_index: Int[Any, "V"]


class Trainer(Protocol):
    """One training run on one backend. The objective is a divergence, or "labels"."""

    def __init__(self, weights: Weights, frozen: Frozen, objective: Any) -> None: ...

    def step(self, batch: DraftBatch, learning_rate: float) -> float:
        """One Adam step; returns the loss before it."""

    def weights(self) -> Weights: ...


def initial_state(
    corpus: Corpus,
    head: Float[np.ndarray, "V D"],
    *,
    kept: int,
    rank: int,
    rng: np.random.Generator,
) -> tuple[Weights, Frozen]:
    """The vocabulary is cut to the `kept` tokens that have most of the teacher's mass in training."""
    vocabulary, width = head.shape
    if not 0 < rank <= width:
        raise ValueError(f"--rank is {rank}; it must be in [1, {width}]")
    anchors = tuple(corpus.anchors("train").T)
    hidden, teacher = corpus.answers.hidden[anchors], corpus.answers.teacher
    mass = np.bincount(
        teacher.ids[anchors].ravel(), np.exp(teacher.logp[anchors]).ravel(), vocabulary
    )
    ids = np.argsort(-mass, kind="stable")[:kept]

    def matrix(rows: int, columns: int) -> NDArray[Any]:
        return np.asarray(rng.normal(size=(rows, columns)) / rows**0.5)

    weights = {
        "token": matrix(width, width),
        "copy": matrix(width, width) / 4,
        "match": np.zeros((LONGEST_MATCH + 1, width)),
        "gate": matrix(width, 2 * width),
        "up": matrix(width, 2 * width),
        "down": np.zeros((2 * width, width)),
        "read": np.zeros((width, width)),
        "trust": np.zeros((width, 1)),
        "bias": np.log(mass[ids] + 0.1),
        "embed": rng.normal(size=(len(ids) + 1, rank)),  # row 0 is for every token that is not kept
        "proj": np.zeros((len(ids), rank)),
    }
    frozen = _frozen(head, hidden.mean(0), hidden.std(0) + 1e-6, ids)
    return {name: array.astype(np.float32) for name, array in weights.items()}, frozen


def learning_rate_at(step: int, steps: int, peak: float) -> float:
    """Linear warm-up over the first tenth, then linear decay."""
    return peak * min((step + 1) / max(steps / 10, 1), (steps - step) / (0.9 * steps), 1)


def save_head(path: Path, weights: Weights, frozen: Frozen, model: str) -> None:
    arrays = weights | {"mean": frozen.mean, "spread": frozen.std, "kept": frozen.kept}
    metadata = {"format": _FORMAT, "format_version": str(_FORMAT_VERSION), "model": model}
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    with replace_atomically(path) as partial:
        partial.write_bytes(safetensors.numpy.save(contiguous, metadata))


def teacher_of(path: Path) -> str:
    """The model that a saved head drafts for."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata()
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, or not a draft head: {error}") from None
    check_format(metadata, _FORMAT, _FORMAT_VERSION)
    return str(metadata["model"])


def load_head(path: Path, head: Float[np.ndarray, "V D"]) -> tuple[Weights, Frozen]:
    arrays = safetensors.numpy.load_file(path)
    mean, std, kept = (arrays.pop(name) for name in ("mean", "spread", "kept"))
    if len(mean) != head.shape[1] or kept.max() >= len(head):
        raise ValueError(f"{path} was trained for a teacher of another size, {teacher_of(path)}")
    return arrays, _frozen(head, mean, std, kept)


def _frozen(head: Float[np.ndarray, "V D"], mean: Any, std: Any, kept: Any) -> Frozen:
    centred = head - head.mean(0)
    # The symmetric root, since the signs of eigenvectors differ from one machine to the next.
    variances, axes = np.linalg.eigh((centred.T @ centred).astype(np.float64) / len(head))
    whitening = axes / np.sqrt(variances + 1e-3 * variances.mean()) @ axes.T
    kept_index = np.full(len(head), -1)
    kept_index[kept] = np.arange(len(kept))
    return Frozen(centred @ whitening.astype(np.float32), mean, std, kept, kept_index)
