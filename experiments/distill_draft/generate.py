"""Answers one prompt with a saved draft head."""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.text import Text

from experiments._run import require_positive, run_script
from experiments.distill_draft._decoding import Decoder
from experiments.distill_draft._head import load_head, teacher_of
from experiments.distill_draft._teacher import end_tokens, load_teacher
from experiments.distill_draft._torch_trainer import TorchHead
from twinspec.checks import check_number


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Generate by speculative decoding, with a head that `distill_draft` has saved."""

    prompt: str
    head: Path = Path("runs/distill_draft/head.safetensors")
    model: str | None = None
    """The teacher. By default, the one that the head was trained for."""
    tokens: int = 128
    """The most tokens to generate."""
    draft_tokens: int = 3
    """How many tokens are drafted for each pass of the teacher."""
    temperature: float = 0.0
    """The sampling temperature. 0 decodes greedily."""
    seed: int = 0


def main(settings: Settings) -> None:
    require_positive(settings, "tokens", "draft_tokens")
    check_number("--temperature", settings.temperature)
    if not settings.prompt:
        raise ValueError("--prompt is empty")
    trained_for = teacher_of(settings.head)
    model, tokenizer = load_teacher(settings.model or trained_for)
    matrix = model.get_output_embeddings().weight.numpy(force=True)
    decoder = Decoder(
        model,
        TorchHead(*load_head(settings.head, matrix)),
        settings.draft_tokens,
        end_tokens(model),
        settings.temperature,
        torch.Generator().manual_seed(settings.seed),
    )
    if tokenizer.chat_template:
        turn = {"role": "user", "content": settings.prompt}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer(settings.prompt).input_ids
    context = getattr(model.config, "max_position_embeddings", None)
    if context and len(prompt) + settings.tokens > context:
        raise ValueError(f"--prompt and --tokens exceed the model's context of {context}")
    passes: list[None] = []
    model.base_model.register_forward_pre_hook(lambda *_: passes.append(None))
    tokens = decoder(prompt, settings.tokens)
    Console(soft_wrap=True).print(Text(tokenizer.decode(tokens, skip_special_tokens=True)))
    print(f"{len(tokens)} tokens in {len(passes)} passes of the teacher", file=sys.stderr)


if __name__ == "__main__":
    run_script(Settings, main)
