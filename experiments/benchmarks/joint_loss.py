"""Times a LoRA step with and without the memory's joint loss."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import peft
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from experiments._run import RunFolder, run_script
from experiments.benchmarks._measure import Job, ratio, time_interleaved
from experiments.benchmarks._report import BenchmarkSettings, draw_bars, record
from torch_impl.hf import attach_memory

# The shape of SmolLM2-135M. Random weights take the same time as its own.
_FULL = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
}
_QUICK = _FULL | {
    "vocab_size": 64,
    "hidden_size": 18,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
}


@dataclass(frozen=True, kw_only=True)
class Settings(BenchmarkSettings):
    """Time forward, backward and AdamW on one row, of which the first half is the prompt."""

    out: Path = Path("runs/benchmarks/joint_loss")
    """Folder for the results."""
    backend: Literal["torch"] = "torch"
    tokens: int = 512
    rounds: int = 9
    """How often each contender is timed."""


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(settings, tokens=min(settings.tokens, 16))
    elif settings.large:
        settings = replace(settings, tokens=max(settings.tokens, 4096))
    sizes: dict[str, Any] = _QUICK if settings.quick else _FULL
    folder = RunFolder(settings.out, settings)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(settings.seed)
    base = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, tie_word_embeddings=True))
    adapters = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"])
    lora = peft.get_peft_model(base.to(device), adapters).train()
    ids = torch.randint(sizes["vocab_size"], (1, settings.tokens), device=device)
    prompt = settings.tokens // 2
    labels = torch.cat([torch.full_like(ids[:, :prompt], -100), ids[:, prompt:]], 1)
    batch = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": labels,
        "use_cache": False,
    }
    writing = batch | {"source_ids": ids[:, :prompt]}
    jobs = {
        "LoRA": _step(lora, batch),
        "joint loss": _step(attach_memory(lora, recall="phrase"), batch),
        "and the prompt written to neural": _step(
            attach_memory(lora, ["neural"], recall="phrase"), writing
        ),
        "and the prompt written to all stores": _step(
            attach_memory(lora, recall="phrase"), writing
        ),
    }
    seconds = time_interleaved(jobs, settings.rounds)
    ratios = {f"{name} / LoRA": ratio(seconds, name, "LoRA") for name in list(jobs)[1:]}
    results = {"torch": record(folder, "torch", seconds, ratios)}
    folder.finish({"sizes": sizes} | results, draw_bars(results, "ratios"))


def _step(model: Any, batch: dict[str, Any]) -> Job:
    optimizer = torch.optim.AdamW(
        [x for x in model.parameters() if x.requires_grad], lr=1e-5, fused=True
    )

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


if __name__ == "__main__":
    run_script(Settings, main)
