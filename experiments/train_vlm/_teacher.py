"""Trains the teacher in torch, for either backend, and keeps what it predicts in a cache."""

import itertools
from pathlib import Path
from typing import Any

import torch

from experiments._run import progress
from experiments.train_vlm._data import LENGTH, WORDS, Example, examples, names_only, stacked
from experiments.train_vlm._settings import TEACHER, Settings, schedule
from torch_impl.distill import TeacherTopK
from torch_impl.models import SlabVLM
from torch_impl.training import Learner, SeededLoader, warmup_decay
from twinspec.files import read_json, write_json
from twinspec.teacher_cache import TeacherCache, TeacherCacheWriter, TeacherInfo

_K, _BATCH_SIZE, _LR = 4, 64, 0.002


def ensure_teacher(settings: Settings) -> dict[str, Any]:
    """Train it unless `out` has it, and return its size and accuracies.

    Call it on one process, before the process group is initialised.
    """
    record_path = settings.out / "teacher.json"
    identity = {"seed": settings.seed, "teacher_steps": settings.teacher_steps}
    if record_path.exists():
        record = read_json(record_path)
        for name, value in identity.items():
            if record.get(name) != value:
                raise ValueError(
                    f"{settings.out} is from other settings: {name} was {record.get(name)} and is "
                    f"now {value}. Repeat those, or use another folder"
                )
        return record
    rows, threads = examples("train"), torch.get_num_threads()
    torch.set_num_threads(1)  # as under torchrun, so that a seed's teacher has the same bits
    learner = _train(rows, settings)
    _cache(learner.model, rows, settings.out / "teacher", f"SlabVLM {identity}")
    torch.set_num_threads(threads)
    record = identity | {"parameters": learner.model.parameter_counts().total}
    for split in "validation", "test":
        record[split] = learner.evaluate(names_only(stacked(examples(split))))["accuracy"]
    write_json(record_path, record)
    return record


def examples_with_teacher(out: Path) -> list[Example]:
    """The training examples, each with the teacher's prediction from each position."""
    rows = examples("train")
    teacher = (
        TeacherCache(out / "teacher", vocab_size=len(WORDS))
        .batch(range(len(rows)), length=LENGTH)
        .teacher
    )
    fields: dict[str, Any] = {f"teacher_{name}": x for name, x in teacher._asdict().items()}
    return [row | {key: x[index] for key, x in fields.items()} for index, row in enumerate(rows)]


def _train(rows: list[Example], settings: Settings) -> Learner:
    torch.manual_seed(settings.seed + 1)
    model = SlabVLM(**TEACHER)
    optimizer = model.configure_optimizer(_LR)
    learner = Learner(model, optimizer, warmup_decay(optimizer, **schedule(settings.teacher_steps)))
    batches = itertools.chain.from_iterable(
        itertools.repeat(SeededLoader(rows, _BATCH_SIZE, seed=settings.seed + 1))
    )
    for _ in progress(range(settings.teacher_steps), "teacher"):
        learner.step(next(batches))
    return learner


@torch.no_grad()
def _cache(model: Any, rows: list[Example], folder: Path, name: str) -> None:
    # A cache's row t is the distribution of token t, and nothing predicts the first.
    logp, ids = model.decode(stacked(rows)).logits.log_softmax(-1).roll(1, 1).topk(_K)
    tail = (1 - logp.exp().sum(-1)).clamp(min=0)
    present = torch.arange(LENGTH) > 0
    with TeacherCacheWriter(folder, TeacherInfo(model=name, vocab_size=len(WORDS), k=_K)) as writer:
        for row, *parts in zip(rows, ids.numpy(), logp.numpy(), tail.numpy(), strict=True):
            if not writer.skip_stored(row["tokens"]):
                writer.append(row["tokens"], TeacherTopK[Any]._make([*parts, present.numpy()]))
