"""The learner in JAX, on a mesh of all devices, from torch's initial weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

import parity
from experiments.train_vlm._settings import STUDENT, Settings, schedule
from experiments.train_vlm._teacher import examples_with_teacher
from experiments.train_vlm._torch_run import initial_model
from jax_impl import balance
from jax_impl.models import SlabVLM
from jax_impl.training import (
    Learner,
    Parallelism,
    SeededLoader,
    data_rank,
    parallelize,
    warmup_decay,
)

_WAIT_FOR_TEACHER = 1800  # seconds


@contextmanager
def start(settings: Settings) -> Iterator[Learner]:
    if settings.quick:  # compiling would take longer than training
        jax.config.update("jax_disable_most_optimizations", True)
    if settings.cpu_devices:
        jax.config.update("jax_num_cpu_devices", settings.cpu_devices)
    if settings.coordinator:
        jax.distributed.initialize(
            settings.coordinator,
            settings.processes,
            settings.process,
            initialization_timeout=_WAIT_FOR_TEACHER,
            coordinator_bind_address=settings.coordinator,
        )
    yield make_learner(settings, Parallelism(**settings.degrees(jax.device_count())).build_mesh())


def make_learner(settings: Settings, mesh: Mesh | None = None) -> Learner:
    rank, ranks = data_rank(mesh)
    rows = examples_with_teacher(settings.out)
    loader = SeededLoader(
        rows, settings.batch_size, seed=settings.seed, drop_last=True, rank=rank, ranks=ranks
    )
    abstract = nnx.eval_shape(lambda: SlabVLM(**STUDENT, rngs=nnx.Rngs(0)))
    blank = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), abstract)
    model = parallelize(parity.copy_weights(initial_model(settings.seed), blank), mesh)
    optimizer = model.configure_optimizer(warmup_decay(settings.lr, **schedule(settings.steps)))
    return Learner(model, optimizer, balancer=settings.balancer(balance), loader=loader, mesh=mesh)
