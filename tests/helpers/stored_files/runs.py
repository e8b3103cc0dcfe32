"""Optimizers' states, and the checkpoints of a `Learner`."""

from unittest import mock

import jax
import numpy as np
import torch
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.checkpoint.metadata import StorageMeta

import jax_impl.optim
from tests.helpers.stored_files._common import RAMP, by_name
from tests.helpers.vlm_in_jax import jax_learner
from tests.helpers.vlm_problem import MODEL, PLAIN, metrics, torch_learner
from torch_impl import optim, training

BATCH = {"tokens": np.array([[1, 2, 3, 4]]), "images": np.linspace(0, 1, 16).reshape(1, 1, 4, 4)}
BATCH |= {"teacher_ids": np.full((1, 4, 1), 2), "teacher_logp": np.full((1, 4, 1), -0.7)}
BATCH |= {"teacher_tail_mass": np.full((1, 4), 0.5)}


def torch_optimizer(path, write):
    weight = torch.tensor(RAMP, requires_grad=True)
    optimizer = optim.SlabAdamW({"weight": weight}, lr=0.1)
    weight.grad = torch.ones_like(weight)
    if write:
        optimizer.step()
        torch.save(optimizer.state_dict(), path)
        return torch_optimizer(path, False)
    optimizer.load_state_dict(torch.load(path))
    weight.grad *= -3
    optimizer.step()
    return weight.detach()


def jax_optimizer(path, write):
    params = {"weight": RAMP}
    tx = jax_impl.optim.slab_adamw(params, lr=0.1)
    if write:
        jax_impl.optim.save_state(path, tx.update(params, tx.init(params), params)[1])
    return tx.update({"weight": RAMP + 1}, jax_impl.optim.load_state(path), params)[0]


def checkpoint(learner, path, write):
    if write:
        next(iter(learner.loader))
        learner.step(BATCH)
        # Else torch records the folder's absolute path, which loading does not use.
        with mock.patch.object(FileSystemWriter, "storage_meta", return_value=StorageMeta()):
            learner.save(path, {"seed": 0})
    assert learner.resume(path, {"seed": 0})
    return [metrics(learner.step(BATCH)) for _ in range(2)], next(iter(learner.loader))


def torch_checkpoint(path, write):
    options = MODEL | {"slabs": 1}
    return checkpoint(
        torch_learner(None, True, options, training.SeededLoader(range(9), 3)), path, write
    )


def jax_checkpoint(path, write):
    with jax.enable_x64(True):
        return checkpoint(
            jax_learner(None, False, PLAIN, training.SeededLoader(range(9), 3)), path, write
        )


class Counting(torch.nn.Embedding):
    """A language model whose logits depend on a buffer, and on an extra state that starts empty."""

    def __init__(self):
        super().__init__(5, 5)
        self.register_buffer("recent", torch.zeros(5))
        self.counts = {}

    def get_extra_state(self):
        return self.counts

    def set_extra_state(self, state):
        self.counts = state

    def forward(self, tokens, *_):
        self.counts["calls"] = self.counts.get("calls", 0) + 1
        self.recent.lerp_(self.weight.detach()[tokens].mean((0, 1)), 0.5)
        return self.counts["calls"] * super().forward(tokens) + self.recent


def torch_checkpoint_with_buffers(path, write):
    parts = torch.nn.Flatten(2), torch.nn.Identity(), Counting()
    model = training.VisionLanguageModel(*parts, frame_shape=(1, 4, 4))
    loader = training.SeededLoader(range(9), 3)
    return checkpoint(
        training.Learner(model, model.configure_optimizer(), loader=loader), path, write
    )


FORMATS = by_name(torch_optimizer, jax_optimizer)
FORMATS |= by_name(torch_checkpoint, torch_checkpoint_with_buffers, jax_checkpoint)
