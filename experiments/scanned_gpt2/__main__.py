"""Times `parity.compare_modules` on a pretrained GPT-2, and on narrow ones of several depths."""

import resource
import sys
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from matplotlib.figure import Figure
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import parity
from experiments._editing import Fault, edited
from experiments._run import RunFolder, print_table, run_script
from experiments.scanned_gpt2 import _port

_FAULT = Fault("Scanned", "epsilon", "_norm", "1e-5", "1e-6")
_SMALL = {"vocab_size": 100, "n_positions": 16, "n_embd": 32, "n_head": 4}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Check a scanned JAX port without names against transformers' GPT-2, with and without a fault."""

    out: Path = Path("runs/scanned_gpt2")
    """Folder for the results, with one HTML report for each comparison."""
    model: str = "distilbert/distilgpt2"
    """A GPT-2's name on the Hugging Face hub, or its folder."""
    prompt: str = "A port is right when its gradients agree with those of the original."
    """The text that the pretrained model is run on."""
    depths: tuple[int, ...] = (6, 60)
    """The numbers of layers at which a narrow GPT-2 with random weights is timed."""
    seed: int = 0
    quick: bool = False
    """Only a narrow GPT-2 of two layers."""


def main(settings: Settings) -> None:
    folder = RunFolder(settings.out, settings)
    wrong, line = edited(_port.__name__, _FAULT, settings.out / "sources")
    results: dict[str, Any] = {}

    def check(label: str, original: Any, tokens: Int[np.ndarray, "1 T"]) -> None:
        for kind, port in {"fault": wrong, "right": _port}.items():
            name, start = f"{label}, {kind}", time.perf_counter()
            report = _compare(original, port, tokens, settings.seed)
            results[name] = {
                "verdict": report.verdict,
                "is_placed": report.origin and line in report.origin.right.lines,
                "seconds": time.perf_counter() - start,
                "peak_gb": _peak_memory() / 1e9,
            }
            report.save_html(settings.out / f"{name.replace(', ', '-').replace(' ', '_')}.html")
            folder.log(case=name, **results[name])

    # The first comparison also pays for imports, which would distort the ratio between the depths.
    for depth in (2,) if settings.quick else (2, *settings.depths):
        check(f"{depth} layers", *_narrow(depth, settings.seed))
    if not settings.quick:
        tokens = AutoTokenizer.from_pretrained(settings.model)(settings.prompt).input_ids
        if not tokens:
            raise ValueError("--prompt is empty")
        check("pretrained", GPT2LMHeadModel.from_pretrained(settings.model), np.array([tokens]))

    rows = [
        (
            name,
            r["verdict"],
            str(r["is_placed"] or "-"),
            f"{r['seconds']:.1f}",
            f"{r['peak_gb']:.1f}",
        )
        for name, r in results.items()
    ]
    header = "case", "verdict", "located", "seconds", "peak GB so far"
    print_table("GPT-2 against a scanned port", header, rows)
    folder.finish(results, _draw(results))


def _compare(
    original: Any, port: ModuleType, tokens: Int[np.ndarray, "1 T"], seed: int
) -> parity.Report:
    return parity.compare_modules(
        original,
        (partial(port.logits, original.config.n_head), port.blank_params(original.config)),
        tokens,
        torch_call=lambda model, tokens: model(tokens, use_cache=False).logits,
        seed=seed,
    )


def _narrow(depth: int, seed: int) -> tuple[Any, Int[np.ndarray, "1 T"]]:
    torch.manual_seed(seed)
    sizes: Any = _SMALL | {"n_layer": depth}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    tokens = np.random.default_rng(seed).integers(config.vocab_size, size=(1, config.n_positions))
    return GPT2LMHeadModel(config), tokens


def _peak_memory() -> int:
    """Return the peak resident memory in bytes. macOS reports it in bytes, and Linux in KiB."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def _draw(results: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.barh(list(results), [result["seconds"] for result in results.values()])
    axes.invert_yaxis()
    axes.set(xlabel="seconds")
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
