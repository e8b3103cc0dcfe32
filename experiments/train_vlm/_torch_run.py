"""The learner in torch: alone, or as one of torchrun's ranks."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from experiments.train_vlm._settings import STUDENT, Settings, schedule
from experiments.train_vlm._teacher import examples_with_teacher
from torch_impl import balance
from torch_impl.models import SlabVLM
from torch_impl.training import (
    Learner,
    Parallelism,
    SeededLoader,
    data_rank,
    parallelize,
    warmup_decay,
)


def initial_model(seed: int) -> SlabVLM:
    torch.manual_seed(seed)
    return SlabVLM(**STUDENT)


@contextmanager
def start(settings: Settings) -> Iterator[Learner]:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    if "RANK" in os.environ:
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        mesh = Parallelism(**settings.degrees(int(os.environ.get("WORLD_SIZE", 1)))).build_mesh()
        yield make_learner(settings, mesh, device)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def make_learner(
    settings: Settings, mesh: DeviceMesh | None = None, device: torch.device | None = None
) -> Learner:
    rank, ranks = data_rank(mesh)
    rows = examples_with_teacher(settings.out)
    loader = SeededLoader(
        rows, settings.batch_size, seed=settings.seed, drop_last=True, rank=rank, ranks=ranks
    )
    model = parallelize(initial_model(settings.seed).to(device), mesh)
    optimizer = model.configure_optimizer(settings.lr)
    scheduler = warmup_decay(optimizer, **schedule(settings.steps))
    balancer = settings.balancer(balance)
    return Learner(model, optimizer, scheduler, balancer=balancer, loader=loader, mesh=mesh)
