"""Kills each writer of models and memories at random. `python -m tests.helpers.killed_writers COUNT`.

Every number that a writer saves equals the number of that save, so a mix of two would show.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests.helpers.tiny_models import base_model, opened, tokens
from torch_impl import memory, training
from torch_impl.hf import Memory, MemoryModel


class Pretrained:
    def __init__(self):
        self.model = opened(base_model().requires_grad_(False))

    def save(self, folder, number):
        for param in self.model.stores.parameters():
            param.data.fill_(number)
        self.model.save_pretrained(folder)

    def load(self, folder):
        return list(MemoryModel.from_pretrained(base_model(), folder).stores.parameters())


class Written:
    def __init__(self):
        with torch.no_grad():
            self.memory = opened(base_model()).write(tokens(1, 5))

    def save(self, folder, number):
        for array in self.floats(self.memory):
            array.fill_(number)
        self.memory.save(folder / "memory")

    def load(self, folder):
        return self.floats(Memory.load(folder / "memory"))

    def floats(self, written):
        return [x for x in written.stores["slots"].values() if x.is_floating_point()]


class State:
    def save(self, folder, number):
        state = memory.init_state([torch.full((1, 64, 64), float(number))])
        memory.save_state(folder / "state", state)

    def load(self, folder):
        return memory.load_state(folder / "state").weights


class SameStep:
    """`interruptions` has the checkpoints of rising steps, on both sides."""

    def __init__(self):
        parts = torch.nn.Flatten(), torch.nn.Identity(), torch.nn.Embedding(8, 8)
        model = training.VisionLanguageModel(*parts, frame_shape=(1, 1, 1))
        self.learner = training.Learner(model, model.configure_optimizer())

    def save(self, folder, number):
        if self.learner.last_checkpoint is None:
            self.learner.resume(folder)
        self.learner.model.language_model.weight.data.fill_(number)
        self.learner.save(folder)

    def load(self, folder):
        learner = SameStep().learner
        assert learner.resume(folder)
        return list(learner.model.parameters())


WRITERS = Pretrained, Written, State, SameStep


def write(kind, folder, saved, started):
    """`saved` is the number of the last save that returned."""
    torch.set_num_threads(1)
    writer = kind()
    while True:
        writer.save(folder, saved.value + 1)
        saved.value += 1
        started.release()


def kill(kind, count, folder):
    """Returns how many kills left a temporary file."""
    context, rng, littered = multiprocessing.get_context("forkserver"), random.Random(0), 0
    context.set_forkserver_preload(["torch_impl.hf", "torch_impl.training", "peft"])
    saved, reader, left = context.RawValue("q"), kind(), set()
    for _ in range(count):
        started = context.Semaphore(0)
        writer = context.Process(target=write, args=(kind, folder, saved, started))
        try:
            writer.start()
            assert started.acquire(timeout=120)
            time.sleep(rng.uniform(0, 0.05))
        finally:
            writer.kill()
            writer.join()
        (number,) = torch.cat([x.flatten() for x in reader.load(folder)]).unique().tolist()
        assert number in (saved.value, saved.value + 1)
        earlier, left = left, set(folder.glob(".partial*"))
        assert not earlier & left
        littered += bool(left)
    reader.save(folder, 0)
    assert not [*folder.glob(".partial*"), *folder.glob("*.replaced")]
    return littered


if __name__ == "__main__":
    for kind in WRITERS:
        with tempfile.TemporaryDirectory() as scratch:
            littered = kill(kind, int(sys.argv[1]), Path(scratch))
            print(f"{kind.__name__}: nothing lost; {littered} kills left a temporary file")
