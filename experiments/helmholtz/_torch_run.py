"""The training loop in torch."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from experiments.helmholtz._problem import (
    DECAY,
    DECAY_STEPS,
    INPUT_GAIN,
    RATE,
    TERMS,
    Batches,
    Layers,
)
from torch_impl.balance import Balancer, BalanceReport

Network = Sequence[Sequence[Tensor]]


def field(network: Network, points: Float[Tensor, "*n 2"]) -> Float[Tensor, "*n"]:
    hidden = INPUT_GAIN * points.reshape(-1, 2)
    for weight, bias in network[:-1]:
        hidden = torch.addmm(bias, hidden, weight).tanh()
    return torch.addmm(network[-1][1], hidden, network[-1][0]).reshape(points.shape[:-1])


def residual_loss(
    network: Network, points: Float[Tensor, "n 2"], source: Float[Tensor, "n"]
) -> Float[Tensor, ""]:
    points = points.detach().requires_grad_()
    u = field(network, points)
    (slopes,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    u_xx, u_yy = (
        torch.autograd.grad(slopes[:, axis].sum(), points, create_graph=True)[0][:, axis]
        for axis in (0, 1)
    )
    return (u_xx + u_yy + u - source).square().mean()


def train(
    start: Layers, batches: Iterable[Batches], weighting: str, combiner: str, seed: int
) -> Iterator[tuple[BalanceReport, Layers]]:
    """After each run of steps, yields its first step's report and the network."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = [
        [torch.tensor(x, device=device, requires_grad=True) for x in layer] for layer in start
    ]
    params = [param for layer in network for param in layer]
    optimizer = torch.optim.Adam(params, RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY ** (1 / DECAY_STEPS))
    balancer = Balancer(TERMS, weighting, combiner, seed)
    for steps, *arrays in batches:
        reports: list[BalanceReport] = []
        tensors = (torch.from_numpy(array).to(device) for array in arrays)
        for step, inside, source, edges in zip(steps, *tensors, strict=True):
            losses = {
                "residual": residual_loss(network, inside, source),
                "boundary": field(network, edges).square().mean(1).sum(),
            }
            optimizer.zero_grad()
            reports.append(balancer.backward(losses, params, step=step, diagnostics=not reports))
            optimizer.step()
            scheduler.step()
        yield reports[0], [(w.numpy(force=True), b.numpy(force=True)) for w, b in network]
