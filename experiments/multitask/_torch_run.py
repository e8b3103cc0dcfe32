"""The training loop in torch."""

import time

import torch
import torch.nn.functional as F
from torch import Tensor

from experiments.multitask._problem import HEADS, LEARNING_RATE, Method, Pairs, Weights
from torch_impl.balance import Balancer, LossTerm


def train(start: Weights, batches: Pairs, method: Method, seed: int) -> tuple[Weights, float]:
    """The weights, and the seconds that a step took."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [
        [torch.tensor(x, device=device, requires_grad=True) for x in layer]
        for layer in (*start["trunk"], *(start[name] for name in HEADS))
    ]
    trunk, heads = layers[: -len(HEADS)], dict(zip(HEADS, layers[-len(HEADS) :], strict=True))
    params, shared = ([x for layer in part for x in layer] for part in (layers, trunk))
    optimizer = torch.optim.Adam(params, LEARNING_RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches.left))
    balancer = Balancer(map(LossTerm, method.tasks), method.weighting, method.combiner, seed)
    tensors = [torch.from_numpy(array).to(device) for array in batches]
    start_time = time.perf_counter()
    for step, (pixels, left, right) in enumerate(zip(*tensors, strict=True)):
        hidden, targets = pixels, {"left": left, "right": right, "reconstruction": pixels}
        for matrix, bias in trunk:
            hidden = torch.addmm(bias, hidden, matrix).relu()
        losses = {name: _loss(heads[name], hidden, targets[name]) for name in method.tasks}
        optimizer.zero_grad()
        if (method.weighting, method.combiner) == ("fixed", "sum"):
            # The baseline uses no balancer.
            torch.autograd.backward(list(losses.values()))
        elif method.at_features:
            balancer.backward(losses, params, step=step, features=hidden)
        else:
            balancer.backward(losses, params, step=step, shared=shared)
        optimizer.step()
        scheduler.step()
    trained = [[x.numpy(force=True) for x in layer] for layer in layers]
    seconds = (time.perf_counter() - start_time) / len(batches.left)
    by_head = dict(zip(HEADS, trained[len(trunk) :], strict=True))
    return {"trunk": trained[: len(trunk)]} | by_head, seconds


def _loss(head: list[Tensor], hidden: Tensor, target: Tensor) -> Tensor:
    output = torch.addmm(head[1], hidden, head[0])
    return F.mse_loss(output, target) if target.ndim > 1 else F.cross_entropy(output, target)
