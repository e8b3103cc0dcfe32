"""A small run of SlabVLM with every component, and its batches."""

import numpy as np
import torch

from torch_impl import balance, training
from torch_impl.models import SlabVLM

VOCABULARY, LENGTH = 11, 7
MODEL = {
    "vocabulary": VOCABULARY,
    "width": 8,
    "heads": 2,
    "vision_width": 6,
    "image_size": 4,
    "patch": 2,
}
MODEL |= {"memory": True, "memory_chunk": 4, "z_weight": 0.01, "lr_scales": {"projector": 0.5}}
PLAIN = MODEL | {"memory": False, "slabs": 1}
LR, SCHEDULE = 0.01, {"steps": 50, "warmup": 3, "floor": 0.1}
TERMS = [
    balance.LossTerm("tokens", main=True),
    balance.LossTerm("distill", weight=0.5),
    balance.LossTerm("memory", weight=0.2),
]
METHOD = "relobralo_style", "pcgrad"


def make_batch(seed, rows=6):
    random = np.random.default_rng(seed)
    shape = rows, LENGTH
    shares = random.dirichlet(np.ones(4), shape)
    return {
        "tokens": random.integers(0, VOCABULARY, shape),
        "attention_mask": np.arange(LENGTH) < random.integers(3, LENGTH + 1, (rows, 1)),
        "mask": random.random(shape) < 0.7,
        "images": random.normal(size=(rows, 1, 4, 4)),
        "image_mask": random.random(rows) < 0.8,
        "teacher_ids": random.random((*shape, VOCABULARY)).argsort()[..., :3],
        "teacher_logp": np.log(shares[..., :3]),
        "teacher_tail_mass": shares[..., 3],
    }


def rows_of(batch, *span):
    return {key: x[slice(*span)] for key, x in batch.items()}


def without_images(batch):
    return {key: x for key, x in batch.items() if not key.startswith("image")}


def awkward_steps():
    """Each step's whole batch, and two ranks' shares of it."""
    unequal, silent, blind, lone, split = map(make_batch, range(5))
    silent["mask"][:2] = False
    blind["image_mask"][4:] = False
    return [
        (unequal, [rows_of(unequal, 1), rows_of(unequal, 1, 6)]),
        (silent, [rows_of(silent, 2), rows_of(silent, 2, 6)]),
        (blind, [rows_of(blind, 4), without_images(rows_of(blind, 4, 6))]),
        (lone, [rows_of(lone, 0), lone]),
        (
            split,
            [
                [rows_of(split, 1), rows_of(split, 1, 3)],
                [rows_of(split, 3, 4), rows_of(split, 4, 6)],
            ],
        ),
        (without_images(lone), [without_images(rows_of(lone, *span)) for span in ((3,), (3, 6))]),
    ]


class Recording(SlabVLM):
    def training_step(self, *args):
        self.stepped = True
        return super().training_step(*args)

    def on_after_backward(self):
        whole = {
            name: p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad
            for name, p in self.named_parameters()
            if p.grad is not None
        }
        self.gradients = {name: grad.clone() for name, grad in whole.items()}


def torch_model(options=MODEL):
    torch.manual_seed(0)
    return training.build(lambda: Recording(**options), dtype=torch.float64)


def torch_learner(mesh=None, balanced=True, options=MODEL, loader=None):
    model = training.parallelize(torch_model(options), mesh)
    optimizer = model.configure_optimizer(LR)
    balancer = balance.Balancer(TERMS[: 2 + options["memory"]], *METHOD) if balanced else None
    scheduler = training.warmup_decay(optimizer, **SCHEDULE)
    return training.Learner(
        model, optimizer, scheduler, balancer=balancer, mesh=mesh, loader=loader
    )


def metrics(report):
    """All of a step's numbers, by name."""
    found = report.metrics | {
        f"count/{name}": x for name, x in report.counts._asdict().items() if name != "normalizer"
    }
    found |= (
        {f"weight/{name}": float(x) for name, x in report.balance.weights.items()}
        if report.balance
        else {}
    )
    return found | (report.stats.flatten() if report.stats else {})
