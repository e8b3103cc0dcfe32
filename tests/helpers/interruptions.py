"""Interrupts runs that save without pause. `python -m tests.helpers.interruptions SIDE COUNT` tries many.

A run's weights always equal its step, so a mix of two saves would show.
"""

import collections
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path

import jax
import numpy as np
import torch
from flax import nnx

from jax_impl import training as jax_training
from torch_impl import training as torch_training

KINDS = ("SIGKILL", "Ctrl-C", "Ctrl-C twice", "second writer")
SHAPE = 256, 256


def new_learner(side):
    if side == "torch":
        training, parts = torch_training, (torch.nn.Flatten(), torch.nn.Identity())
        table = torch.nn.Embedding(*SHAPE)
    else:
        training, parts = jax_training, (nnx.Sequential(), nnx.Sequential())
        table = nnx.Embed(*SHAPE, embedding_init=lambda *_: np.zeros(SHAPE, "f4"), rngs=nnx.Rngs(0))
    model = training.VisionLanguageModel(*parts, table, frame_shape=(1, 1, 1))
    return training.Learner(model, model.configure_optimizer())


def save_next(learner, folder):
    learner.steps += 1
    table = learner.model.language_model
    if isinstance(table, nnx.Embed):
        table.embedding.set_value(jax.device_put(np.full(SHAPE, learner.steps, "f4")))
    else:
        table.weight.data.fill_(learner.steps)
    learner.save(folder)


def write(side, folder, saved, started):
    """After Ctrl-C, one more save must work. `saved` holds the last step whose save returned."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    learner = new_learner(side)
    try:
        learner.resume(folder)
        started.wait(120)
        while True:
            save_next(learner, folder)
            saved.value = learner.steps
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        save_next(learner, folder)
        saved.value = learner.steps
    except ValueError as error:
        if "another run is saving" not in str(error) and "is there already" not in str(error):
            raise


def assert_whole(side, folder, saved):
    """Every published checkpoint, and not only the newest."""
    published = sorted(folder.glob("step-*"))
    assert max((int(path.name[5:]) for path in published), default=0) >= saved
    for path in published:
        with tempfile.TemporaryDirectory() as alone, warnings.catch_warnings():
            warnings.filterwarnings("error", ".*damaged")
            (Path(alone) / path.name).symlink_to(path)
            learner = new_learner(side)
            assert learner.resume(alone)
        table = learner.model.language_model
        weights = table.embedding[...] if side == "jax" else table.weight.detach()
        assert learner.steps == int(path.name[5:])
        assert (weights == learner.steps).all()


def interrupt(side, count, folder):
    """Returns how often each kind was tried, and how often a save was left half written."""
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["jax_impl.training", "torch_impl.training"])
    tally = collections.Counter()
    for trial in range(count):
        kind = KINDS[trial % len(KINDS)]
        saved = [context.RawValue("q") for _ in range(1 + (kind == "second writer"))]
        started = context.Barrier(len(saved) + 1)
        writers = [context.Process(target=write, args=(side, folder, x, started)) for x in saved]
        try:
            for writer in writers:
                writer.start()
            started.wait(120)
            time.sleep(rng.uniform(0.05, 0.6))
            if kind.startswith("Ctrl-C"):
                os.kill(writers[0].pid, signal.SIGINT)
                if kind.endswith("twice"):
                    time.sleep(0.002)
                    os.kill(writers[0].pid, signal.SIGINT)
                writers[0].join(120)
                assert writers[0].exitcode == 0, f"trial {trial}, {kind}"
        finally:
            for writer in writers:
                writer.kill()
                writer.join()
        assert {writer.exitcode for writer in writers} <= {0, -signal.SIGKILL}
        tally.update([kind] + ["half written"] * any(folder.glob(".partial*")))
        assert_whole(side, folder, max(x.value for x in saved))
    return tally


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(interrupt(sys.argv[1], int(sys.argv[2]), Path(scratch)))
