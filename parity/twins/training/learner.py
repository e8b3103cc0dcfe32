"""The two `Learner`s with every component: distillation, the memory, a balancer and slab AdamW."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from flax import nnx

import jax_impl.balance
import jax_impl.models
import jax_impl.training
import torch_impl.balance
import torch_impl.models
import torch_impl.training
from parity import Report, compare_training
from twinspec.balance import LossTerm

_STEPS, _ROWS, _LENGTH, _VOCABULARY, _RATE = 6, 4, 7, 11, 0.01
_MODEL: dict[str, Any] = {"vocabulary": _VOCABULARY, "width": 8, "heads": 2, "vision_width": 6}
_MODEL |= {"image_size": 4, "patch": 2, "memory": True, "memory_chunk": 4, "z_weight": 0.01}
_SCHEDULE: dict[str, Any] = {"steps": _STEPS, "warmup": 2, "floor": 0.1}
_TERMS = [
    LossTerm("tokens", main=True),
    LossTerm("distill", weight=0.5),
    LossTerm("memory", weight=0.2),
]
_METHOD: tuple[Any, Any] = "relobralo_style", "pcgrad"

Batch = dict[str, Any]


def compare_learners() -> Report:
    original = torch_impl.training.build(lambda: torch_impl.models.SlabVLM(**_MODEL))
    port = jax_impl.models.SlabVLM(**_MODEL, rngs=nnx.Rngs(0))
    batches = [_batch(np.random.default_rng(step)) for step in range(_STEPS)]
    example = {"tokens": batches[0]["tokens"], "images": batches[0]["images"]}
    calls = [lambda model, batch: model.decode(batch).logits] * 2
    loops = _in_torch, _in_jax
    return compare_training(original, port, example, loops=loops, batches=batches, calls=calls)


def _in_torch(model: Any, batches: list[Batch]) -> Iterator[Any]:
    optimizer = model.configure_optimizer(_RATE)
    scheduler = torch_impl.training.warmup_decay(optimizer, **_SCHEDULE)
    balancer = torch_impl.balance.Balancer(_TERMS, *_METHOD)
    learner = torch_impl.training.Learner(model, optimizer, scheduler, balancer=balancer)
    for batch in batches:
        learner.step(batch)
        yield learner.model


def _in_jax(model: Any, batches: list[Batch]) -> Iterator[Any]:
    optimizer = model.configure_optimizer(jax_impl.training.warmup_decay(_RATE, **_SCHEDULE))
    balancer = jax_impl.balance.Balancer(_TERMS, *_METHOD)
    learner = jax_impl.training.Learner(model, optimizer, balancer=balancer)
    for batch in batches:
        learner.step(batch)
        yield learner.model


def _batch(random: np.random.Generator) -> Batch:
    shape = _ROWS, _LENGTH
    shares = random.dirichlet(np.ones(4), shape).astype(np.float32)
    return {
        "tokens": random.integers(0, _VOCABULARY, shape),
        "attention_mask": np.arange(_LENGTH) < random.integers(3, _LENGTH + 1, (_ROWS, 1)),
        "images": random.normal(size=(_ROWS, 1, 4, 4)).astype(np.float32),
        "teacher_ids": random.random((*shape, _VOCABULARY)).argsort()[..., :3],
        "teacher_logp": np.log(shares[..., :3]),
        "teacher_tail_mass": shares[..., 3],
    }
