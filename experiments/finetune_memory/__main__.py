"""Fine-tunes on a JSON Lines file, and tests recall on its last lines."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import peft
import torch
import transformers
from matplotlib.figure import Figure
from torch.utils.data import Subset
from transformers.trainer_utils import get_last_checkpoint

from experiments._run import RunFolder, print_table, require_positive, run_script
from experiments._trainer import print_recall, train
from experiments.finetune_memory._sample import write_sample
from torch_impl.hf import ChatDataset, MemoryCallback, attach_memory


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Fine-tune a language or vision-language model with LoRA and the memory's joint loss."""

    out: Path = Path("runs/finetune_memory")
    """Folder for the results, the checkpoints and the trained weights."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    data: Path | None = None
    """JSON Lines with messages, or prompt and completion; and optionally images and memory.
    By default a generated sample."""
    held_out: int = 32
    """How many of the last lines are tested and not trained on; at most a fifth of them."""
    stores: tuple[str, ...] = ("neural", "slots", "adapter")
    recall: Literal["phrase", "meaning"] = "phrase"
    steps: int = 60
    batch_size: int = 4
    accumulate: int = 1
    """Gradient accumulation steps."""
    lr: float = 0.002
    lora_rank: int = 8
    max_length: int = 1024
    """A conversation with more tokens is an error."""
    save_every: int = 50
    stop_at: int | None = None
    """Save and stop after this step."""
    resume: bool = False
    """Resume from the last checkpoint in the folder."""
    rest_ratio: float = 0.0
    """Sleep for this fraction of each step's time."""
    seed: int = 0
    quick: bool = False
    """Two steps, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "batch_size", "accumulate", "lr", "lora_rank", "save_every")
        if self.held_out < 0:
            raise ValueError(f"--held-out is {self.held_out}; it must be 0 or more")


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(
            settings,
            steps=2,
            batch_size=min(settings.batch_size, 2),
            held_out=min(settings.held_out, 2),
        )
    folder = RunFolder(settings.out, settings)
    checkpoint = get_last_checkpoint(settings.out) if settings.resume else None
    if settings.resume and checkpoint is None:
        raise ValueError(f"--resume was given, but {settings.out} holds no checkpoint")
    config = transformers.AutoConfig.from_pretrained(settings.model)
    has_vision = hasattr(config, "vision_config")
    examples = _load_dataset(settings, has_vision)
    split = len(examples) - min(settings.held_out, len(examples) // 5)
    held_out = [examples[index] for index in range(split, len(examples))]
    can_test_recall = len({tuple(example.source_ids) for example in held_out}) > 1
    callback = MemoryCallback(
        held_out if can_test_recall else None,
        stop_at=settings.stop_at,
        rest_ratio=settings.rest_ratio,
    )
    trainer = train(
        _build_model(settings, has_vision),
        Subset(examples, range(split)),
        folder,
        callback,
        checkpoint,
        max_steps=settings.steps,
        per_device_train_batch_size=settings.batch_size,
        per_device_eval_batch_size=settings.batch_size,
        gradient_accumulation_steps=settings.accumulate,
        learning_rate=settings.lr,
        save_steps=settings.save_every,
        save_total_limit=2,
        seed=settings.seed,
    )
    loss = trainer.evaluate(held_out)["eval_loss"] if held_out else None  # type: ignore[arg-type]
    results: dict[str, Any] = callback.progress | {"held_out_loss": loss}
    losses = results["losses"] | {"held-out joint": math.nan if loss is None else loss}
    print_table(
        f"Losses at step {results['step']}", list(losses), [[f"{x:.4f}" for x in losses.values()]]
    )
    if can_test_recall:
        print_recall(results["recall"])
    folder.finish(results, _plot(folder))


def _load_dataset(settings: Settings, has_vision: bool) -> ChatDataset:
    loader: Any = transformers.AutoProcessor if has_vision else transformers.AutoTokenizer
    processor = loader.from_pretrained(settings.model)
    if hasattr(getattr(processor, "image_processor", None), "do_image_splitting"):
        processor.image_processor.do_image_splitting = False  # one tile, not up to 17
        if settings.quick:  # a sixteenth of the tile, since its encoder would take most of the time
            processor.image_processor.max_image_size["longest_edge"] //= 4
            processor.image_seq_len //= 16
    path = settings.data or write_sample(
        settings.out, 12 if settings.quick else 272, has_vision, settings.seed
    )
    return ChatDataset(path, processor, max_length=settings.max_length)


def _build_model(settings: Settings, has_vision: bool) -> Any:
    loader = (
        transformers.AutoModelForImageTextToText
        if has_vision
        else transformers.AutoModelForCausalLM
    )
    base = loader.from_pretrained(settings.model, dtype=torch.float32)
    language = set(base.get_decoder().modules())
    linear = torch.nn.Linear, transformers.pytorch_utils.Conv1D
    targets = {
        name: x for name, x in base.named_modules() if x in language and isinstance(x, linear)
    }
    transposed = not any(isinstance(x, torch.nn.Linear) for x in targets.values())
    torch.manual_seed(settings.seed)
    lora = peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_rank,
        target_modules=list(targets),
        fan_in_fan_out=transposed,
    )
    adapted = peft.get_peft_model(base, lora)
    return attach_memory(adapted, settings.stores, seed=settings.seed, recall=settings.recall)


def _plot(folder: RunFolder) -> Figure:
    records = folder.records()
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for name in [name for name in records[0] if name != "step"]:
        axes.semilogy([x["step"] for x in records], [x[name] for x in records], label=name)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
