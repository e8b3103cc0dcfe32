"""The flags, and the recipe that both backends follow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from experiments._run import require_positive
from experiments.train_vlm._data import WORDS
from torch_impl import balance as torch_balance

STUDENT: dict[str, Any] = {
    "vocabulary": len(WORDS),
    "width": 48,
    "memory": True,
    "memory_chunk": 32,
}
STUDENT |= {"z_weight": 1e-4, "lr_scales": {"vision_encoder": 2.0}}
TEACHER: dict[str, Any] = {"vocabulary": len(WORDS), "width": 96, "slabs": 3, "vision_width": 128}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Train SlabVLM to describe handwritten digits. Run it again to resume from --out."""

    out: Path = Path("runs/train_vlm")
    """Folder for the results, the teacher and the checkpoints. All ranks must see it."""
    backend: Literal["torch", "jax"] = "torch"
    steps: int = 800
    stop_at: int | None = None
    """Save and stop after this step. Run it again to continue, with either backend."""
    teacher_steps: int = 800
    batch_size: int = 64
    """Of the whole batch, over all ranks and micro-batches."""
    micro_batches: int = 1
    lr: float = 0.004
    weighting: str = "relobralo_style"
    combiner: str = "protect_main"
    split: Literal["validation", "test"] = "test"
    """Which held-out images to report on. Choose settings on validation."""
    save_every: int = 100
    replicate: int | None = None
    """By default, what the other degrees leave of the world size."""
    shard: int = 1
    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    cpu_devices: int | None = None
    """For JAX: present the CPU as this many devices in each process."""
    coordinator: str | None = None
    """For JAX with several processes: host:port of the first."""
    processes: int = 1
    """With --coordinator, how many there are."""
    process: int = 0
    """With --coordinator, which one this is."""
    seed: int = 0
    quick: bool = False
    """30 steps, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(
            self, "steps", "teacher_steps", "batch_size", "micro_batches", "lr", "save_every"
        )
        require_positive(self, "shard", "tensor", "context", "pipeline", "processes")
        if self.stop_at is not None:
            require_positive(self, "stop_at")
        if self.backend == "torch" and (self.coordinator or self.cpu_devices):
            raise ValueError(
                "--coordinator and --cpu-devices are for --backend jax; use torchrun for torch"
            )
        if (self.processes > 1 or self.process) and not self.coordinator:
            raise ValueError("--processes and --process need --coordinator")
        self.balancer(torch_balance)  # a mistyped name fails before any training

    @property
    def fixed(self) -> dict[str, Any]:
        """What a resumed run must repeat."""
        names = "steps", "teacher_steps", "batch_size", "lr", "weighting", "combiner", "seed"
        return {name: getattr(self, name) for name in names}

    def degrees(self, devices: int) -> dict[str, int]:
        others = {name: getattr(self, name) for name in ("shard", "tensor", "context", "pipeline")}
        rest = max(1, devices // (self.shard * self.tensor * self.context * self.pipeline))
        return others | {"replicate": rest if self.replicate is None else self.replicate}

    def balancer(self, balance: Any) -> Any:
        """`balance` is either side's package."""
        term = balance.LossTerm
        terms = [
            term("tokens", main=True),
            term("distill", weight=0.5),
            term("memory", weight=0.05),
        ]
        return balance.Balancer(terms, self.weighting, self.combiner, seed=self.seed)


def schedule(steps: int) -> dict[str, Any]:
    return {"steps": steps, "warmup": steps // 10, "floor": 0.02}
