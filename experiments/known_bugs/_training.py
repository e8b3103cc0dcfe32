"""Bugs in accumulation, schedules, clipping, weight decay and initial weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
import torch
from torch import Tensor, nn

import parity
from experiments.known_bugs import _loops
from experiments.known_bugs._bug import Bug, Params, Trial, on_models, params_of
from experiments.known_bugs._layers import WIDTH, features
from experiments.known_bugs._loops import MAX_NORM, STEPS, Batch, against_plain_loop

PARTS, DEPTH, ADAM_RATE, DECAY, SPREAD = 2, 2, 1e-3, 0.1, 0.02


def _accumulating(
    model: nn.Module,
    batches: list[Batch],
    *,
    averages_means: bool = False,
    schedules_parts: bool = False,
    clips_parts: bool = False,
) -> Iterator[nn.Module]:
    optimizer, schedule = _loops.optimizer_for(model)
    for input_ids, labels in batches:
        optimizer.zero_grad()
        for index, part in enumerate(zip(input_ids.chunk(PARTS), labels.chunk(PARTS), strict=True)):
            is_last = index == PARTS - 1
            total = PARTS * _loops.count(part[1]) if averages_means else _loops.count(labels)
            (_loops.summed_loss(model, *part) / total).backward()
            if is_last or clips_parts:
                nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
            if is_last:
                optimizer.step()
            if is_last or schedules_parts:
                schedule.step()
        yield model


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.proj = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.proj(self.norm(x).tanh()))


def _blocks() -> nn.Module:
    return nn.Sequential(*(Block() for _ in range(DEPTH)))


def _scanned(params: Params, x: jax.Array) -> jax.Array:
    def block(x: jax.Array, own: Params) -> tuple[jax.Array, None]:
        normed = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
        hidden = jnp.tanh(normed * own["norm.weight"] + own["norm.bias"])
        return x + hidden @ own["proj.weight"].T + own["proj.bias"], None

    return jax.lax.scan(block, x, params)[0]


def _torch_decay(model: nn.Module, batches: list[Tensor]) -> Iterator[nn.Module]:
    groups = [{"params": p, "weight_decay": DECAY * (p.ndim > 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, ADAM_RATE)
    for x in batches:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        yield model


def _optax_decay(vector_axes: int, port: Any, batches: list[jax.Array]) -> Iterator[Any]:
    apply, params = port
    mask = {name: value.ndim > vector_axes for name, value in params.items()}
    optimizer = optax.adamw(ADAM_RATE, weight_decay=DECAY, mask=mask)

    @jax.jit
    def step(params: Params, state: Any, x: jax.Array) -> Any:
        gradients = jax.grad(lambda params: jnp.square(apply(params, x)).mean())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for x in batches:
        params, state = step(params, state, x)
        yield apply, params


def _stacked_decay(faulty: bool) -> Trial:
    original = _blocks()
    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *map(params_of, original.children()))
    loops = _torch_decay, partial(_optax_decay, 1 if faulty else 2)
    options = {"loops": loops, "batches": [features() for _ in range(STEPS)]}
    return on_models(parity.compare_training, original, (_scanned, stacked), features(), **options)


def _initialized(matches_whole_name: bool) -> nn.Module:
    model = _blocks()
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            ends_block = (name if matches_whole_name else name.partition(".")[2]) == "proj.weight"
            nn.init.normal_(weight, std=SPREAD / (2 * DEPTH) ** 0.5 if ends_block else SPREAD)
    return model


def _unscaled_residual(faulty: bool) -> Trial:
    models = _initialized(False), _initialized(faulty)
    return on_models(parity.compare_initialization, *models, features())


BUGS = (
    Bug(
        "accumulation averages the parts' means",
        "https://github.com/huggingface/transformers/issues/24725",
        lambda faulty: against_plain_loop(partial(_accumulating, averages_means=faulty)),
    ),
    Bug(
        "the schedule advances on every micro-batch",
        "https://github.com/starVLA/starVLA/pull/210",
        lambda faulty: against_plain_loop(partial(_accumulating, schedules_parts=faulty)),
    ),
    Bug(
        "clipping follows every micro-batch",
        "https://github.com/huggingface/transformers/issues/1563",
        lambda faulty: against_plain_loop(partial(_accumulating, clips_parts=faulty)),
    ),
    Bug(
        "stacked norms are decayed as matrices",
        "https://github.com/salesforce/jaxformer/issues/28",
        _stacked_decay,
    ),
    Bug(
        "residual projections start without their scaling",
        "https://github.com/huggingface/transformers/pull/47459",
        _unscaled_residual,
    ),
)
