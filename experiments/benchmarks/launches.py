"""Counts torch's operators on the accelerator path, where each is a kernel launch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode  # its documented import path

from experiments._run import RunFolder, print_table, run_script
from experiments.benchmarks._report import draw_bars
from experiments.benchmarks.slab_adamw import transformer_shapes
from torch_impl.balance import Balancer, LossTerm
from torch_impl.devices import accelerator_paths
from torch_impl.memory import NeuralMemory
from torch_impl.models import SlabVLM
from torch_impl.optim import SlabAdamW
from torch_impl.training import Learner


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Count the operators of a step, on a CPU's path and on an accelerator's. It runs on a CPU."""

    out: Path = Path("runs/benchmarks/launches")
    """Folder for the results."""
    seed: int = 0
    quick: bool = False
    """Small sizes, to see that it runs."""


def main(settings: Settings) -> None:
    folder, counts = RunFolder(settings.out, settings), {}
    torch.manual_seed(settings.seed)
    blocks, tokens, elements = (2, 256, 1 << 16) if settings.quick else (24, 4096, 1 << 26)
    cases = {
        f"statistics of {12 * blocks + 1} tensors": partial(statistics, blocks),
        f"finite check of {blocks} slabs": partial(finite_check, blocks),
        f"five gradients of {elements:,} elements": partial(balancing, elements),
        f"memory layer at {tokens} tokens": partial(memory_layer, tokens),
    }
    for name, count in cases.items():
        counts[name] = {"cpu": count()}
        with accelerator_paths():
            counts[name]["accelerator"] = count()
        folder.log(case=name, **counts[name])
    rows = [(name, *map(str, found.values())) for name, found in counts.items()]
    print_table("Operators, without views", ("", "CPU's path", "accelerator's"), rows)
    ratios = {f"{n} / CPU's path": x["accelerator"] / x["cpu"] for n, x in counts.items()}
    results = {"torch": {"counts": counts, "ratios": ratios}}
    folder.finish(results, draw_bars(results, "ratios"))


def statistics(blocks: int, dtype: torch.dtype = torch.float32) -> int:
    """A whole `step_with_stats`."""
    shapes = transformer_shapes(blocks, 16)
    params = {name: torch.randn(x, dtype=dtype, requires_grad=True) for name, x in shapes.items()}
    for param in params.values():
        param.grad = torch.ones_like(param)
    return launches(SlabAdamW(params).step_with_stats)


def finite_check(slabs: int) -> int:
    """All that a `Learner` does between the model's `on_after_backward` and the optimizer's step."""
    counter, marks = _Counter(), []

    class Marked(SlabVLM):
        def on_after_backward(self) -> None:
            marks.append(counter.count)

    model = Marked(vocabulary=8, width=8, heads=2, slabs=slabs)
    optimizer = model.configure_optimizer()
    optimizer.register_step_pre_hook(lambda *_: marks.append(counter.count))
    with counter:
        Learner(model, optimizer).step({"tokens": torch.tensor([[1, 2, 3]])})
    return marks[1] - marks[0]


def balancing(elements: int) -> int:
    """PCGrad's whole step on one parameter, which is mostly its Gram matrix."""
    param, names = torch.zeros(elements, requires_grad=True), list("abcde")
    balancer = Balancer([LossTerm(name) for name in names], combiner="pcgrad")
    losses = {name: param.sum() for name in names}
    return launches(partial(balancer.backward, losses, [param], step=0))


def memory_layer(tokens: int) -> int:
    """Forward and backward, in chunks of 64."""
    layer, x = NeuralMemory(8, hidden=32, chunk_size=64), torch.randn(2, tokens, 8)
    return launches(lambda: layer(x.requires_grad_())[0].square().mean().backward())


def launches(job: Callable[[], Any]) -> int:
    with _Counter() as counter:
        job()
    return int(counter.count)


class _Counter(TorchDispatchMode):
    """A view and an allocation launch nothing. A foreach operator counts once."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = 0

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (op.is_view or "empty" in op.__name__)
        return op(*args, **(kwargs or {}))


if __name__ == "__main__":
    run_script(Settings, main)
