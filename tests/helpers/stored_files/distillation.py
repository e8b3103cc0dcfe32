"""Teacher caches, and a draft head."""

import numpy as np
import safetensors.numpy
import torch

from experiments.distill_draft._data import LONGEST_MATCH, Context, Corpus
from experiments.distill_draft._head import initial_state, load_head, save_head, teacher_of
from experiments.distill_draft._teacher import Answers
from experiments.distill_draft._torch_trainer import TorchHead, on_device
from tests.helpers.stored_files._common import by_name, wave
from torch_impl.distill import bucket_loss, teacher_top_k
from twinspec.distill import TeacherTopK
from twinspec.teacher_cache import TeacherCache, TeacherCacheWriter, TeacherInfo


def teacher_cache(path, write):
    if write:
        with TeacherCacheWriter(path, TeacherInfo(model="tiny", vocab_size=9, k=2)) as writer:
            writer.append([1, 2], TeacherTopK([[2, 7]] * 2, [[-1.0, -2.0]] * 2, [0.497] * 2))
    cache = TeacherCache(path)
    cache.verify()
    return cache[0]


def tempered_teacher_cache(path, write):
    if write:
        info = TeacherInfo(model="tiny", vocab_size=9, k=3, temperature=2.5)
        with TeacherCacheWriter(path, info) as writer:
            for tokens in [1, 2, 3, 4], [5, 6]:
                logits = 4 * torch.randn(len(tokens), info.vocab_size)
                writer.append(tokens, teacher_top_k(logits, info.k, info.temperature))
    cache = TeacherCache(path)
    cache.verify()
    batch, embedding = cache.batch([0, 1]), torch.tensor(wave(9, 4))
    return bucket_loss(
        embedding[batch.inputs],
        embedding,
        batch.teacher,
        mask=torch.tensor(batch.mask),
        temperature=cache.info.temperature,
    ).per_position


def chat_teacher_cache(path, write):
    if write:
        with TeacherCacheWriter(path, TeacherInfo(model="tiny", vocab_size=9, k=3)) as writer:
            for scored in [0, 1, 0, 1], None:
                writer.append([1, 2, 3, 4], teacher_top_k(4 * torch.randn(4, 9), 3), scored)
    return TeacherCache(path).batch([0, 1])


def write_draft_head(path, vocabulary, width):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(vocabulary, width)).astype(np.float32)
    hidden = rng.normal(1, 2, (1, 12, width)).astype(np.float32)
    top = TeacherTopK(*(x.numpy() for x in teacher_top_k(torch.tensor(hidden @ matrix.T), 3)[:3]))
    corpus = Corpus(np.array([[1, 2]]), Answers(top.ids[..., 0], hidden, top), np.array([12]))
    weights, frozen = initial_state(corpus, matrix, kept=6, rank=2, rng=rng)
    # Several matrices start at 0, which would hide the others.
    weights = {
        name: (x + rng.normal(0, 0.3, x.shape)).astype(x.dtype) for name, x in weights.items()
    }
    path.mkdir()
    safetensors.numpy.save_file({"head": matrix}, path / "teacher.safetensors")
    save_head(path / "head.safetensors", weights, frozen, "tiny")


def draft_head(path, write):
    vocabulary, width = 9, 4
    if write:
        write_draft_head(path, vocabulary, width)
    assert teacher_of(path / "head.safetensors") == "tiny"
    matrix = safetensors.numpy.load_file(path / "teacher.safetensors")["head"]
    head = TorchHead(*load_head(path / "head.safetensors", matrix))
    tokens = on_device(np.arange(vocabulary))
    context = Context(tokens, tokens.flip(0), tokens % (LONGEST_MATCH + 1))
    _, draft = head.advance(head.start(on_device(wave(vocabulary, width))), context)
    return head.logits(draft, context).cpu(), head.frozen.kept.cpu()


FORMATS = by_name(teacher_cache, tempered_teacher_cache, chat_teacher_cache, draft_head)
