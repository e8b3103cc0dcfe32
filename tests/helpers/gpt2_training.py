"""transformers' GPT-2 and a scanned port, with decay groups, clipping, a schedule and accumulation."""

from functools import partial

import jax
import numpy as np
import optax
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import parity
from experiments.scanned_gpt2._port import blank_params, logits

SIZES = {"vocab_size": 23, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
CONFIG = GPT2Config(**SIZES, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
RATE, DECAY, WARMUP, MAX_NORM = 3e-3, 0.1, 5, 0.5


def torch_loop(model, batches):
    groups = [
        {"params": [x for x in model.parameters() if x.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, DECAY), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, RATE)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / WARMUP))
    for batch in batches:
        optimizer.zero_grad()
        for part in batch.chunk(2):
            (model(part, labels=part).loss / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        schedule.step()
        yield model


def is_matrix(path, x):
    return x.ndim == 2 + (path[0].key == "stack")


def jax_loop(port, batches, decays=is_matrix):
    apply, params = port
    tx = optax.adamw(
        lambda n: RATE * jax.numpy.minimum(1, (n + 1) / WARMUP),
        weight_decay=DECAY,
        mask=jax.tree.map_with_path(decays, params),
    )

    def loss(params, tokens):
        scores = apply(params, tokens)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(scores, tokens[:, 1:]).mean()

    @jax.jit
    def step(params, state, tokens):
        gradients = jax.grad(loss)(params, tokens)
        share = jax.numpy.minimum(1, MAX_NORM / (optax.tree.norm(gradients) + 1e-6))
        updates, state = tx.update(optax.tree.scale(share, gradients), state, params)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for tokens in batches:
        params, state = step(params, state, tokens)
        yield apply, params


def problem(seed, steps):
    torch.manual_seed(seed)
    batches = list(np.random.default_rng(seed).integers(23, size=(steps, 4, 8)))
    return GPT2LMHeadModel(CONFIG), (partial(logits, 2), blank_params(CONFIG)), batches


def compare(seed, steps, **options):
    original, port, batches = problem(seed, steps)
    return parity.compare_training(
        original,
        port,
        batches[0],
        loops=(torch_loop, partial(jax_loop, **options)),
        batches=batches,
        torch_call=lambda model, tokens: model(tokens).logits,
    )
