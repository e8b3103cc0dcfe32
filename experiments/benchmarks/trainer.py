"""Times a whole step of `DistillationTrainer`, beside TRL's two trainers and a dense loss."""

import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

from experiments._run import RunFolder, run_script
from experiments.benchmarks._measure import ratio, time_interleaved, torch_peak_bytes
from experiments.benchmarks._report import BenchmarkSettings, Seconds, draw_bars, record
from torch_impl.hf import DistillationTrainer, cache_teacher

_K = 20


class Sizes(NamedTuple):
    """The teacher has twice the student's layers, and one and a half times its width."""

    vocabulary: int
    rows: int = 4
    length: int = 256
    width: int = 512
    layers: int = 4


@dataclass(frozen=True, kw_only=True)
class Settings(BenchmarkSettings):
    """Time `train()` for one step of the forward KL: loading, both models, clipping and AdamW."""

    out: Path = Path("runs/benchmarks/trainer")
    """Folder for the results."""
    backend: Literal["torch"] = "torch"
    vocabulary: int = 49152
    small_vocabulary: int = 2048
    """For the case in which the head hardly counts."""
    rounds: int = 5
    """How often each contender is timed."""


def main(settings: Settings) -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    folder, ratios = RunFolder(settings.out, settings), {}
    seconds: Seconds = {}
    peaks: dict[str, int] = {}
    cases = {"": settings.vocabulary, "small vocabulary, ": settings.small_vocabulary}
    for case, vocabulary in cases.items():
        sizes = Sizes(vocabulary, 8, 1024, 768) if settings.large else Sizes(vocabulary)
        sizes = Sizes(64, 2, 8, 16, 1) if settings.quick else sizes
        with tempfile.TemporaryDirectory() as scratch:
            trainers = make_trainers(sizes, Path(scratch), settings.seed)
            trainers |= make_on_policy_trainers(sizes, Path(scratch), settings.seed)
            jobs = {
                case + name: x.train
                for name, x in trainers.items()
                if not (case and "cache" in name)
            }
            seconds |= time_interleaved(jobs, settings.rounds)
            peaks |= {name: torch_peak_bytes(job) for name, job in jobs.items()}
        for ours in (name for name in jobs if name.endswith("ours")):
            for peer in (x for x in jobs if x != ours and x.startswith(ours.removesuffix("ours"))):
                label = f"{ours} / {peer.rpartition(', ')[2]}"
                ratios[f"time, {label}"] = ratio(seconds, ours, peer)
                ratios[f"memory, {label}"] = peaks[ours] / peaks[peer]
    results = {"torch": record(folder, "torch", seconds, ratios, peaks)}
    folder.finish(results, draw_bars(results, "ratios"))


def make_trainers(sizes: Sizes, scratch: Path, seed: int, k: int = _K) -> dict[str, Any]:
    """All train one student with one optimizer, on the same batch."""
    teacher, tokens, arguments, common = _setting(sizes, scratch, seed)
    cache = cache_teacher(teacher, tokens, scratch / "cache", k=k)
    stock: dict[str, Any] = common | {"args": _on_one_gpu(TrainingArguments(**arguments))}
    rows = [{"input_ids": row} for row in tokens]
    names = "input_ids", "ids", "logp", "tail_mass"
    cached = [dict(zip(names, (x.tokens, *x.teacher), strict=False)) for x in cache]
    trainers = {
        "live, ours": DistillationTrainer(**stock, train_dataset=rows, teacher=teacher, k=k),
        "live, dense": _Dense(teacher, **stock, train_dataset=rows),
        **_trl_trainers(teacher, tokens, arguments, common),
        "cache, ours": DistillationTrainer(**stock, train_dataset=cache),
        "cache, dense": _Dense(None, **stock, train_dataset=cached),
    }
    for trainer in trainers.values():
        trainer.remove_callback(PrinterCallback)
    return trainers


def make_on_policy_trainers(sizes: Sizes, scratch: Path, seed: int, k: int = _K) -> dict[str, Any]:
    """Each samples the second half of every row in its own way, and then is handed the same tokens."""
    import datasets
    from trl.experimental import gkd
    from trl.trainer import distillation_config, distillation_trainer

    teacher, tokens, arguments, common = _setting(sizes, scratch, seed)
    student, half = common["model"], sizes.length // 2
    prompts, sample = tokens[:, :half], student.generate

    def generate(*args: Any, **options: Any) -> Any:
        output, same = sample(*args, **options), tokens.to(student.device)
        return same if isinstance(output, Tensor) else replace(output, sequences=same)

    def collate(_: Any) -> dict[str, Tensor]:
        batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
        return batch | {"prompts": prompts, "prompt_attention_mask": torch.ones_like(prompts)}

    student.generate = generate
    for config in student.generation_config, teacher.generation_config:
        config.eos_token_id = 0  # which `tokens` lacks
    student.config.eos_token_id = teacher.config.eos_token_id = 0
    texts = [" ".join(map(str, row)) for row in prompts.tolist()]
    shared = common | {"teacher_model": teacher, "processing_class": _tokenizer(sizes.vocabulary)}
    shared["train_dataset"] = datasets.Dataset.from_dict({"prompt": texts})
    forward_kl: dict[str, Any] = arguments | {"beta": 0.0, "temperature": 1.0}
    plain = distillation_config.DistillationConfig(
        **forward_kl,
        shuffle_dataset=False,
        max_completion_length=half,
        generation_kwargs={"use_cache": True},
    )
    trainers = {
        "on policy, ours": DistillationTrainer(
            **common,
            args=_on_one_gpu(TrainingArguments(**arguments)),
            train_dataset=[{"input_ids": row} for row in prompts],
            teacher=teacher,
            k=k,
            on_policy=1.0,
            max_new_tokens=half,
        ),
        "on policy, TRL's DistillationTrainer": distillation_trainer.DistillationTrainer(
            **shared, args=_on_one_gpu(plain)
        ),
        "on policy, TRL's GKDTrainer": gkd.GKDTrainer(
            **shared,
            args=_on_one_gpu(gkd.GKDConfig(**forward_kl, lmbda=1.0, max_new_tokens=half)),
            data_collator=collate,
        ),
    }
    for trainer in trainers.values():
        trainer.remove_callback(PrinterCallback)
    return trainers


def _setting(sizes: Sizes, scratch: Path, seed: int) -> tuple[Any, Tensor, dict[str, Any], Any]:
    """Returns the teacher, the tokens, the training arguments, and the student with its optimizer."""
    torch.manual_seed(seed)
    student = _model(sizes, sizes.width, sizes.layers)
    teacher = _model(sizes, 3 * sizes.width // 2, 2 * sizes.layers).eval()
    teacher.to("cuda" if torch.cuda.is_available() else "cpu")
    tokens = torch.randint(1, sizes.vocabulary, (sizes.rows, sizes.length))
    arguments: dict[str, Any] = {
        "output_dir": str(scratch),
        "max_steps": 1,
        "per_device_train_batch_size": sizes.rows,
        "train_sampling_strategy": "sequential",
        "use_cpu": not torch.cuda.is_available(),
        "bf16": False,
        "gradient_checkpointing": False,
        "remove_unused_columns": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    optimizer = torch.optim.AdamW(student.parameters(), lr=1e-12, fused=True)
    return teacher, tokens, arguments, {"model": student, "optimizers": (optimizer, None)}


def _tokenizer(vocabulary: int) -> Any:
    """Reads token ids that are written out, with spaces between them."""
    core = Tokenizer(models.WordLevel({str(token): token for token in range(vocabulary)}, "0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="0", eos_token="0", split_special_tokens=True
    )


def _on_one_gpu(args: Any) -> Any:
    """With several GPUs the Trainer would use `DataParallel`, and has no public way to turn that off."""
    args._n_gpu = min(args.n_gpu, 1)
    return args


class _Dense(Trainer):
    """The usual recipe: all the student's logits, and autograd."""

    def __init__(self, teacher: Any, **options: Any) -> None:
        super().__init__(**options)
        self._teacher = teacher

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        tokens = inputs["input_ids"][:, :-1]
        log_q = model(tokens, use_cache=False).logits.log_softmax(-1)
        if self._teacher is None:
            top, logp = log_q.gather(-1, inputs["ids"][:, 1:].long()), inputs["logp"][:, 1:]
            tail, left = inputs["tail_mass"][:, 1:], (1 - top.exp().sum(-1)).clamp(min=1e-12)
            terms = (logp.exp() * (logp - top)).sum(-1) + torch.xlogy(tail, tail / left)
            return torch.mean(terms)
        with torch.no_grad():
            log_p = self._teacher(tokens, use_cache=False).logits.log_softmax(-1)
        total = torch.nn.functional.kl_div(log_q, log_p, reduction="sum", log_target=True)
        return torch.div(total, tokens.numel())


def _trl_trainers(
    teacher: Any, tokens: Tensor, arguments: dict[str, Any], common: dict[str, Any]
) -> dict[str, Any]:
    import datasets
    from trl.experimental import gkd
    from trl.trainer import distillation_config, distillation_trainer

    class OnFixedText(distillation_trainer.DistillationTrainer):
        """It would sample its own text from the student. Here that is given to it for nothing."""

        def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
            given = tokens.to(self.args.device)
            parts = {"prompt": given[:, :1], "completion": given[:, 1:]}
            batch = {f"{name}_ids": ids for name, ids in parts.items()}
            batch |= {f"{name}_mask": torch.ones_like(ids) for name, ids in parts.items()}
            return batch | {"num_items_in_batch": batch["completion_mask"].sum()}

    def collate(_: Any) -> dict[str, Tensor]:
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}

    tokenizer = _tokenizer(teacher.config.vocab_size)
    shared: dict[str, Any] = common | {"teacher_model": teacher, "processing_class": tokenizer}
    shared["train_dataset"] = datasets.Dataset.from_dict({"prompt": ["1"] * len(tokens)})
    forward_kl: dict[str, Any] = arguments | {"beta": 0.0, "temperature": 1.0}
    return {
        "live, TRL's DistillationTrainer": OnFixedText(
            **shared, args=_on_one_gpu(distillation_config.DistillationConfig(**forward_kl))
        ),
        "live, TRL's GKDTrainer": gkd.GKDTrainer(
            **shared,
            args=_on_one_gpu(gkd.GKDConfig(**forward_kl, lmbda=0.0)),
            data_collator=collate,
        ),
    }


def _model(sizes: Sizes, width: int, layers: int) -> Any:
    options: dict[str, Any] = {
        "vocab_size": sizes.vocabulary,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": max(2, width // 64),
        "tie_word_embeddings": True,
        "use_cache": False,
    }
    return AutoModelForCausalLM.from_config(LlamaConfig(**options))


if __name__ == "__main__":
    run_script(Settings, main)
