"""The model and its training step in torch."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from experiments.associative_recall._task import VALUES, VOCABULARY, Batch
from torch_impl.memory import NeuralMemory

WIDTH, WINDOW = 64, 4


class Model(nn.Module):
    """An embedding, a causal convolution, the memory if there is one, and a feed-forward layer."""

    def __init__(self, memory: dict[str, Any] | None) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, WINDOW, groups=WIDTH)
        self.memory = None if memory is None else NeuralMemory(WIDTH, **memory)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VALUES)

    def forward(
        self, tokens: Int[Tensor, "B T"], queries: int
    ) -> Float[Tensor, "B queries values"]:
        x = self.embed(tokens)
        x = x + self.conv(F.pad(x.mT, (WINDOW - 1, 0))).mT
        if self.memory is not None:
            x = x + self.memory(x)[0]
        x = x[:, -queries:]
        logits: Tensor = self.head(x + self.down(F.silu(self.up(x))))
        return logits


class Learner:
    def __init__(self, model: Model) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = model.to(self._device)
        self._optimizer = torch.optim.Adam(model.parameters())

    def step(self, batch: Batch, lr: float) -> float:
        answers = torch.as_tensor(batch.answers, device=self._device)
        loss = F.cross_entropy(self._logits(batch).mT, answers)
        self._optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
        self._optimizer.param_groups[0]["lr"] = lr
        self._optimizer.step()
        return loss.item()

    @torch.no_grad()
    def predict(self, batch: Batch) -> Int[np.ndarray, "B pairs"]:
        return np.asarray(self._logits(batch).argmax(-1).cpu())

    def _logits(self, batch: Batch) -> Any:
        return self._model(
            torch.as_tensor(batch.tokens, device=self._device), batch.answers.shape[1]
        )
