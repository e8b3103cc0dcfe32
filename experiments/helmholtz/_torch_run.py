"""The training loop in torch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from experiments.helmholtz._problem import (
    DECAY,
    DECAY_STEPS,
    INPUT_GAIN,
    LBFGS_HISTORY,
    LEARNING_RATE,
    TERMS,
    Batches,
    Layers,
)
from torch_impl.balance import Balancer, BalanceReport

Network = Sequence[Sequence[Tensor]]

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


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
    (gradients,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    u_xx, u_yy = (
        torch.autograd.grad(gradients[:, axis].sum(), points, create_graph=True)[0][:, axis]
        for axis in (0, 1)
    )
    return (u_xx + u_yy + u - source).square().mean()


def _losses(network: Network, inside: Tensor, source: Tensor, edges: Tensor) -> dict[str, Tensor]:
    return {
        "residual": residual_loss(network, inside, source),
        "boundary": field(network, edges).square().mean(1).sum(),
    }


def _network(layers: Layers) -> Network:
    return [[torch.tensor(x, device=_DEVICE, requires_grad=True) for x in xs] for xs in layers]


def _layers(network: Network) -> Layers:
    return [(w.numpy(force=True), b.numpy(force=True)) for w, b in network]


def train(
    start: Layers, batches: Iterable[Batches], weighting: str, combiner: str, seed: int
) -> Iterator[tuple[BalanceReport, Layers, dict[str, Any]]]:
    """After each run of steps, yields its first step's report, the network and the balancer's state."""
    network = _network(start)
    params = [param for layer in network for param in layer]
    optimizer = torch.optim.Adam(params, LEARNING_RATE, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY ** (1 / DECAY_STEPS))
    balancer = Balancer(TERMS, weighting, combiner, seed)
    for steps, *arrays in batches:
        reports: list[BalanceReport] = []
        tensors = (torch.from_numpy(array).to(_DEVICE) for array in arrays)
        for step, *batch in zip(steps, *tensors, strict=True):
            losses = _losses(network, *batch)
            optimizer.zero_grad()
            reports.append(balancer.backward(losses, params, step=step, diagnostics=not reports))
            optimizer.step()
            scheduler.step()
        yield reports[0], _layers(network), balancer.state_dict()


def finish_with_lbfgs(
    start: Layers, batch: Batches, weighting: str, saved: Any, steps: int
) -> Layers:
    """L-BFGS on the weighted sum, with the loss weights frozen as Adam left them."""
    network, balancer = _network(start), Balancer(TERMS, weighting)
    balancer.load_state_dict(saved)
    params = [param for layer in network for param in layer]
    tensors = [torch.from_numpy(array).to(_DEVICE) for array in batch[1:]]
    optimizer = torch.optim.LBFGS(
        params,
        max_iter=steps,
        max_eval=2 * steps,
        history_size=LBFGS_HISTORY,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Any:
        optimizer.zero_grad()
        return balancer.backward(_losses(network, *tensors), params, step=0, update=False).total

    optimizer.step(closure)
    return _layers(network)
