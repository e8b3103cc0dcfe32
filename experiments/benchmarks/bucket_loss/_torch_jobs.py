"""The torch contenders. Each job is one forward and backward pass, by default with a frozen head."""

import importlib.util
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from experiments.benchmarks._measure import Job, torch_peak_bytes
from experiments.benchmarks.bucket_loss._problem import Batch, Weights
from torch_impl.distill import MarkovBias, TeacherTopK, bucket_loss

peak_bytes = torch_peak_bytes


def make_jobs(
    weights: Weights, batches: Mapping[str, Batch], dtype: str = "float32"
) -> dict[str, Job]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    weights = Weights(
        *(torch.as_tensor(array).to(device, getattr(torch, dtype)) for array in weights)
    )
    batches = {
        name: Batch(*(torch.as_tensor(array, device=device) for array in batch))
        for name, batch in batches.items()
    }
    batches = {
        name: x._replace(hidden=x.hidden.to(weights.head.dtype)) for name, x in batches.items()
    }
    for trained in (weights.embed, weights.proj, *(batch.hidden for batch in batches.values())):
        trained.requires_grad_()
    batch = batches["bucket"]

    jobs: dict[str, Job] = {
        f"floor, {chunks} chunks": partial(_floor, weights, batch, chunks) for chunks in (1, 2, 4)
    }
    jobs |= {name: partial(_bucket, weights, variant) for name, variant in batches.items()}
    jobs["dense"] = partial(_dense, weights, batch)
    jobs["labels only"] = partial(_labels_only, weights, batch)
    if hasattr(functional, "linear_cross_entropy"):  # not in torch 2.11
        options = torch.nn.LinearCrossEntropyOptions
        half = math.ceil(len(batch.hidden) / 2)
        for name, option in {
            "auto": options(),
            "2 chunks": options(batch_chunk_size=half, chunking_method=None),
        }.items():
            jobs[f"linear_cross_entropy, {name}"] = partial(_peer, weights, batch, option)
    return jobs | (_gpu_jobs(weights, batch) if device == "cuda" else {})


def _gpu_jobs(weights: Weights, batch: Batch) -> dict[str, Job]:
    short = Batch(*(x[: len(x) // 16] for x in batch))  # for which the launches count most
    jobs: dict[str, Job] = {
        f"floor, {chunks} chunks, head last": partial(
            _floor, weights, batch, chunks, head_last=True
        )
        for chunks in (1, 2, 4)
    }
    jobs["torch's operators"] = partial(_bucket, weights, batch, backend="torch")
    jobs["a sixteenth"] = partial(_bucket, weights, short)
    jobs["a sixteenth's floor"] = partial(_floor, weights, short, 1, head_last=True)
    if importlib.util.find_spec("liger_kernel"):
        trained = weights._replace(head=weights.head.detach().requires_grad_())
        jobs["labels only, trained head"] = partial(_labels_only, trained, batch)
        for budget in 1, 8, 16:  # 1 is its default, and 16 gives its logits the bytes of ours
            jobs[f"Liger, frozen head, budget {budget}"] = partial(_liger, weights, batch, budget)
            jobs[f"Liger, trained head, budget {budget}"] = partial(_liger, trained, batch, budget)
    return jobs


def _bucket(weights: Weights, batch: Batch, **options: Any) -> Any:
    teacher = TeacherTopK(batch.ids, batch.logp, batch.tail_mass)
    markov = MarkovBias(weights.embed, weights.proj, batch.previous)
    loss = bucket_loss(
        batch.hidden, weights.head, teacher, markov=markov, mask=batch.mask, **options
    ).loss
    return loss, torch.autograd.grad(loss, (batch.hidden, weights.embed, weights.proj))


def _dense(weights: Weights, batch: Batch) -> Any:
    rows = functional.embedding(batch.previous, weights.embed)
    logits = torch.addmm(batch.hidden @ weights.head.T, rows, weights.proj.T)
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    del logits
    top = log_q.gather(-1, batch.ids)
    tail = log_q.scatter(-1, batch.ids, -math.inf).logsumexp(-1)
    del log_q
    top_terms = (batch.logp.exp() * (batch.logp - top)).sum(-1)
    loss = (top_terms + batch.tail_mass * (batch.tail_mass.log() - tail)).mean()
    return loss, torch.autograd.grad(loss, (batch.hidden, weights.embed, weights.proj))


@torch.no_grad()
def _floor(weights: Weights, batch: Batch, chunks: int, head_last: bool = False) -> Any:
    """The five matrix products, into one reused buffer of aligned rows, with nothing in between."""
    pieces = list(zip(batch.hidden.chunk(chunks), batch.previous.chunk(chunks), strict=True))
    vocabulary = len(weights.head)
    aligned = vocabulary + -vocabulary % 16
    buffer = batch.hidden.new_empty(len(pieces[0][0]), aligned)[:, :vocabulary]
    d_proj, d_features = torch.empty_like(weights.proj), []
    for index, (hidden, previous) in enumerate(pieces):
        rows = weights.embed[previous]
        products = (hidden, weights.head.T), (rows, weights.proj.T)
        first, second = products[::-1] if head_last else products
        logits = torch.mm(*first, out=buffer[: len(hidden)]).addmm_(*second)
        d_features += [logits @ weights.head, logits @ weights.proj]
        d_proj.addmm_(logits.T, rows, beta=min(index, 1))
    return d_features, d_proj


def _labels_only(weights: Weights, batch: Batch) -> Any:
    inputs = batch.hidden, weights.head
    loss = bucket_loss(*inputs, None, labels=batch.labels).loss
    return loss, torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])


def _peer(weights: Weights, batch: Batch, options: Any) -> Any:
    loss = functional.linear_cross_entropy(
        batch.hidden, weights.head, batch.labels, options=options
    )
    return loss, torch.autograd.grad(loss, batch.hidden)


def _liger(weights: Weights, batch: Batch, budget: int) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    inputs = batch.hidden, weights.head
    loss = liger_fused_linear_cross_entropy(*inputs, batch.labels, chunk_mem_const=budget)
    return loss, torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])
