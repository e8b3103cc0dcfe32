"""Checks, before any training, that a dataset, a teacher and a student fit together."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torch_impl.hf._distillation.batches import (
    TEACHER_KEYS,
    PromptLength,
    example_tokens,
    first_examples,
    leaf_datasets,
)
from torch_impl.hf._distillation.headless import LiveTeacher
from twinspec.checks import check_integer, check_number
from twinspec.teacher_cache import CachedSequence, TeacherCache

_EXAMPLES_READ, _EXAMPLES_RUN, _TOKENS_RUN = 1000, 4, 128
_NEED_LOGITS = ("compute_loss_func", "compute_metrics", "preprocess_logits_for_metrics")


def check_options(options: Mapping[str, Any], collator: Any, prompt_length: PromptLength) -> None:
    if unsupported := [name for name in _NEED_LOGITS if options.get(name) is not None]:
        raise ValueError(f"{unsupported[0]} needs the student's logits, which are never built")
    if prompt_length is not None and collator is not None:
        raise ValueError(
            "prompt_length and data_collator are both given; set the labels in data_collator instead"
        )
    if prompt_length is not None and not callable(prompt_length):
        check_integer("prompt_length", prompt_length)


def check_on_policy(share: float, max_new_tokens: int | None, teacher: Any) -> None:
    check_number("on_policy", share)
    if share > 1:
        raise ValueError(f"on_policy is {share}; it is a share of the steps, from 0 to 1")
    if share and teacher is None:
        raise ValueError(
            "on_policy needs a live teacher, since no cache holds the student's answers"
        )
    if max_new_tokens is not None:
        check_integer("max_new_tokens", max_new_tokens, 1)


def check_teacher_type(teacher: Any) -> None:
    if isinstance(teacher, TeacherCache):
        raise TypeError(
            "teacher is a TeacherCache; pass it as train_dataset, and leave teacher out"
        )
    if not (teacher is None or isinstance(teacher, torch.nn.Module)):
        raise TypeError(f"teacher is a {type(teacher).__name__}; load it with AutoModelForCausalLM")


def warn_if_k_differs(datasets: Iterable[Any], k: int) -> None:
    if cached := {cache.info.k for dataset in datasets for cache in caches_in(dataset)} - {k}:
        warnings.warn(
            f"k={k} applies only to a live teacher. All {max(cached)} tokens of the cache are used.",
            stacklevel=3,
        )


def resolve_temperature(datasets: Iterable[Any], temperature: float | None) -> float:
    """Returns the given temperature, or else that of the first cache, or else 1."""
    caches = [cache for dataset in datasets for cache in caches_in(dataset)]
    return temperature if temperature is not None else caches[0].info.temperature if caches else 1.0


def check_cached(dataset: Any, vocabulary: int, temperature: float, *, is_explicit: bool) -> None:
    """Checks a dataset of cached sequences. `is_explicit` says that the user set `temperature`."""
    for example in first_examples(dataset, 1):
        if example_tokens(example) is not None and not _is_cached(example):
            raise no_teacher_error()
    if not is_explicit and any(
        not isinstance(part, TeacherCache) for part in leaf_datasets(dataset)
    ):
        raise ValueError(
            "the dataset is not a TeacherCache, nor a Subset or ConcatDataset of one. If it holds a "
            "cache's sequences, pass temperature=cache.info.temperature; else pass a teacher"
        )
    for cache in caches_in(dataset):
        if cache.info.temperature != temperature:
            raise ValueError(
                f"{cache.folder} was made at temperature {cache.info.temperature:g}, but training "
                f"is at {temperature:g}. A cache's temperature cannot be changed; pass "
                f"temperature={cache.info.temperature:g}, or cache the teacher again"
            )
        if cache.info.vocab_size > vocabulary and (highest := cache.highest_id()) >= vocabulary:
            raise ValueError(
                f"{cache.folder} holds the id {highest}, outside the student's vocabulary of "
                f"{vocabulary}; the student must share the teacher's tokenizer"
            )


def check_live(dataset: Any, teacher: LiveTeacher, vocabulary: int) -> None:
    """Checks that a dataset, a live teacher and the student's vocabulary fit together."""
    if any(map(_is_cached, first_examples(dataset, 1))):
        raise ValueError("the dataset is a teacher cache, and teacher is given too; pass only one")
    if teacher.vocabulary == vocabulary:
        return
    texts = [
        x for x in map(example_tokens, first_examples(dataset, _EXAMPLES_READ)) if x is not None
    ]
    check_tokens(max((int(x.max()) for x in texts), default=0), teacher.vocabulary, vocabulary)
    for tokens in texts[: _EXAMPLES_RUN if teacher.vocabulary > vocabulary else 0]:
        inputs = tokens[None, :_TOKENS_RUN]
        ids = teacher({"input_ids": inputs}, torch.ones_like(inputs[:, 1:], dtype=torch.bool)).ids
        if (ids >= vocabulary).any():
            raise ValueError(
                f"the teacher's top-k tokens include the id {int(ids.max())}, outside the "
                f"student's vocabulary of {vocabulary}; the two must share a tokenizer"
            )


def check_tokens(highest: int, teacher: int, student: int) -> None:
    if highest >= min(teacher, student):
        whose = "student" if highest >= student else "teacher"
        raise ValueError(
            f"the data holds the token {highest}, outside the {whose}'s vocabulary of "
            f"{student if highest >= student else teacher}; the two must share a tokenizer"
        )


def no_teacher_error() -> ValueError:
    return ValueError(
        "there is no teacher; pass a model as teacher, or a TeacherCache as the dataset"
    )


def caches_in(dataset: Any) -> list[TeacherCache]:
    return [part for part in leaf_datasets(dataset) if isinstance(part, TeacherCache)]


def _is_cached(example: Any) -> bool:
    is_row = isinstance(example, Mapping) and example.keys() >= set(TEACHER_KEYS)
    return is_row or isinstance(example, CachedSequence)
