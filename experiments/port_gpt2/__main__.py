"""Runs `parity.compare_modules` on the correct port, and on one port for each mistake."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx
from jaxtyping import Int
from matplotlib.figure import Figure
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import parity
from experiments._run import RunFolder, print_table, progress, run_script
from experiments.port_gpt2._model import Gpt2, Mistake

# Each mistake, and the submodule of its block that is at fault.
_FAULTY_SUBMODULES: dict[Mistake, str] = {
    "epsilon": "ln_1",
    "gelu": "mlp.act",
    "scale": "attn",
    "transpose": "attn.c_proj",
    "stop_gradient": "ln_2",
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Check a Flax port of GPT-2 against transformers' model, with and without mistakes."""

    out: Path = Path("runs/port_gpt2")
    """Folder for the results, with one HTML report for each port."""
    model: str = "distilbert/distilgpt2"
    """A GPT-2's name on the Hugging Face hub, or its folder."""
    prompt: str = "A port is right when its gradients agree with those of the original."
    """The text that both models are run on."""
    block: int = 2
    """The block in which the mistakes are made, counted from 0."""
    seed: int = 0
    quick: bool = False
    """A tiny GPT-2 of two blocks with random weights, in under a minute."""


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(settings, block=min(settings.block, 1))
        jax.config.update("jax_disable_most_optimizations", True)  # compiling is most of the work
    original, tokens = _tiny(settings.seed) if settings.quick else _pretrained(settings)
    if not 0 <= settings.block < original.config.n_layer:
        raise ValueError(f"--block is {settings.block}; the model has {original.config.n_layer}")
    folder = RunFolder(settings.out, settings)
    reports: dict[str, parity.Report] = {}
    results: dict[str, Any] = {}
    for mistake in progress([None, *_FAULTY_SUBMODULES], "Comparing"):
        name, start = mistake or "none", time.perf_counter()
        port = Gpt2(original.config, {settings.block: mistake} if mistake else {}, nnx.Rngs(0))
        reports[name] = report = parity.compare_modules(
            original,
            port,
            tokens,
            torch_call=lambda model, tokens: model(tokens, use_cache=False).logits,
            rename={"transformer": ""},
            seed=settings.seed,
        )
        report.save_html(settings.out / f"{name}.html")
        results[name] = {
            "verdict": report.verdict,
            "judged_at": report.judged_at,
            "first_divergence": report.first_divergence,
            "expected": mistake and f"transformer.h.{settings.block}.{_FAULTY_SUBMODULES[mistake]}",
            "tensors": len(report.measurements),
            "largest_error": max((m.error for m in report.measurements), default=None),
            "hint": " ".join(report.hints),
            "seconds": time.perf_counter() - start,
        }
        folder.log(mistake=name, **results[name])

    columns = ("verdict", "first_divergence", "expected", "hint")
    rows = [(name, *(result[key] or "-" for key in columns)) for name, result in results.items()]
    print_table("GPT-2 in Flax against transformers", ("mistake", *columns), rows)
    folder.finish(results, _draw(reports))


def _tiny(seed: int) -> tuple[Any, Int[np.ndarray, "1 T"]]:
    torch.manual_seed(seed)
    sizes: Any = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, initializer_range=0.2, bos_token_id=0, eos_token_id=0)
    tokens = np.random.default_rng(seed).integers(config.vocab_size, size=(1, config.n_positions))
    return GPT2LMHeadModel(config), tokens


def _pretrained(settings: Settings) -> tuple[Any, Int[np.ndarray, "1 T"]]:
    tokens = AutoTokenizer.from_pretrained(settings.model)(settings.prompt).input_ids
    if not tokens:
        raise ValueError("--prompt is empty")
    return GPT2LMHeadModel.from_pretrained(settings.model), np.array([tokens])


def _draw(reports: dict[str, parity.Report]) -> Figure:
    figure = Figure(figsize=(10, 4), layout="constrained")
    axes = figure.subplots()
    for name, report in reports.items():
        backward = any(layer.kind == "gradient" for layer in report.layers)
        layers = report.layers[::-1] if backward else report.layers
        label = f"{name} (backward pass)" if backward else name
        depths = np.linspace(0, 1, len(layers))
        axes.semilogy(depths, [max(layer.excess, 1e-4) for layer in layers], ".-", label=label)
    axes.axhline(1, color="black", linestyle="--", linewidth=1)
    axes.set(
        xlabel="submodules, from the embedding to the logits", ylabel="error / tolerance", xticks=[]
    )
    figure.legend(title="mistake", loc="outside right upper")
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
