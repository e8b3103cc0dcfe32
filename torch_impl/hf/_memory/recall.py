"""Measures how well a model answers from a text that is not in its context."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from torch_impl._modes import evaluating
from torch_impl.hf._examples import Example, as_example, collate_examples
from torch_impl.hf._layout import input_device
from torch_impl.hf._memory.contents import Memory
from torch_impl.hf._memory.model import MemoryModel
from torch_impl.hf._memory.passes import window_length
from torch_impl.memory import policy_loss
from twinspec.checks import check_integer
from twinspec.distill import NO_LABEL

_MAX_SOURCE_TOKENS_PER_WRITE = 2048

# The actions' names, and at each answer token the policy's logits and the NLL under each action.
Choices = tuple[list[str], Tensor, Tensor]


def evaluate_recall(
    model: MemoryModel,
    examples: Iterable[Example],
    *,
    each_store: bool = True,
    batch_size: int = 64,
) -> dict[str, Any]:
    """Score the answers with the correct memory, an empty memory and a wrong memory.

    Examples are grouped by their source, and each source is written to a memory. The wrong memory is
    that of the next source. Answers are scored with teacher forcing, in evaluation mode:

        nll         = mean over all answer tokens of -log p(token)
        exact_match = fraction of examples in which every answer token is the argmax

    Args:
        model: A model with a memory.
        examples: Examples from two or more sources, each with at least one label.
        each_store: Also score each store alone, and compute "source_nll" and "policy".
        batch_size: The most examples in one forward pass.

    Returns:
        A nested dictionary of floats, with these keys:

        - "nll" and "exact_match": each has a value for "correct", "empty" and "wrong".
        - "stores": the same two for each store alone, by its name. It is empty without `each_store`.
        - "source_nll", with `each_store` and an adapter: the NLL of the first window of each source
          (up to 1,024 tokens), with an "empty" memory and with the written "adapter".
        - "policy", with `each_store` and `recall="meaning"`: the metrics of `evaluate_policy`, over
          each example with both its correct and its wrong memory.

    Raises:
        ValueError: If there are fewer than two sources, or an example has no label.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from torch_impl.hf import Example, attach_memory, evaluate_recall
        >>> base = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2))
        >>> examples = [Example.answering([n, 1], [n + 20], [n, 1, n + 20]) for n in range(3, 7)]
        >>> result = evaluate_recall(attach_memory(base), examples)
        >>> list(result)
        ['exact_match', 'nll', 'stores', 'source_nll', 'policy']
        >>> nll = result["nll"]
        >>> nll["correct"] == nll["empty"] == nll["wrong"]  # an untrained memory has no effect
        True
    """
    check_integer("batch_size", batch_size, 1)
    groups = group_by_source(examples)
    single_stores = model.settings.stores if each_store else ()
    # Keyed by store and kind of memory. The store "" stands for all stores together.
    scores: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    choices: list[Choices] = []
    longest = max(len(x[0].source_ids) for x in groups)
    sources_per_write = max(1, min(batch_size, _MAX_SOURCE_TOKENS_PER_WRITE // (1 + longest)))
    with torch.no_grad(), evaluating(model):
        for first in range(0, len(groups), sources_per_write):
            chunk = groups[first : first + sources_per_write]
            # One more source is written, as the wrong memory of the chunk's last one.
            written = collate_examples(
                [x[0] for x in (*chunk, groups[(first + len(chunk)) % len(groups)])]
            )
            memory = model.write(written["source_ids"], written["source_mask"])
            if "adapter" in single_stores:
                for kind, values in _source_scores(model, [x[0] for x in chunk], memory).items():
                    scores["source", kind].append(values)
            questions = [(row, example) for row, group in enumerate(chunk) for example in group]
            for start in range(0, len(questions), batch_size):
                rows, batch = zip(*questions[start : start + batch_size], strict=True)
                scores["", "empty"].append(_scores(model, batch))
                for kind, shift in ("correct", 0), ("wrong", 1):
                    stored = memory.select(torch.tensor(rows) + shift)
                    if each_store and model.settings.recall == "meaning":
                        choices.append(_choices(model, batch, stored))
                    for store in ("", *single_stores):
                        chosen = stored.only(store) if store else stored
                        scores[store, kind].append(_scores(model, batch, memory=chosen))

    def metrics(store: str) -> dict[str, Any]:
        summary = {
            x: _summarize(scores["" if x == "empty" else store, x])
            for x in ("correct", "empty", "wrong")
        }
        return {
            metric: {x: summary[x][metric] for x in summary} for metric in ("exact_match", "nll")
        }

    result = metrics("") | {"stores": {store: metrics(store) for store in single_stores}}
    if source_scores := {kind: x for (store, kind), x in scores.items() if store == "source"}:
        result["source_nll"] = {kind: _summarize(x)["nll"] for kind, x in source_scores.items()}
    return result | ({"policy": _summarize_policy(model, choices)} if choices else {})


def evaluate_policy(
    model: MemoryModel, examples: Iterable[Example], *, batch_size: int = 16
) -> dict[str, Any]:
    """Measure how well the read policy chooses, giving each example the memory of its own source.

    At each answer token the policy takes one action: "none", the name of one store, or "all" if
    there are several stores. With means over all answer tokens, and without `read_cost`:

        regret          = mean(nll[chosen action] - min(nll))
        fixed_regret[a] = mean(nll[a] - min(nll))

    Args:
        model: A model with `recall="meaning"`.
        examples: Examples with at least one label each. To test whether the policy can decline to
            read, include some whose source does not hold the answer.
        batch_size: The most examples in one forward pass.

    Returns:
        A dictionary with "regret"; "fixed_regret", by action; "actions", the fraction of tokens at
        which each action is taken; and "temperature", the model's `policy_temperature`.

    Raises:
        ValueError: If the model has no read policy, there is no example, or one has no label.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from torch_impl.hf import Example, attach_memory, evaluate_policy
        >>> base = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2))
        >>> model = attach_memory(base)
        >>> result = evaluate_policy(model, [Example.answering([7, 1], [27], [7, 1, 27])])
        >>> result["actions"]  # an untrained policy reads all stores
        {'none': 0.0, 'neural': 0.0, 'slots': 0.0, 'adapter': 0.0, 'all': 1.0}
    """
    check_integer("batch_size", batch_size, 1)
    if model.settings.recall != "meaning":
        raise ValueError('the model has no read policy; attach its memory with recall="meaning"')
    if not (examples := list(_checked_examples(examples))):
        raise ValueError("examples is empty")
    with torch.no_grad(), evaluating(model):
        choices = [_choices(model, batch, None) for batch in _batches(examples, batch_size)]
    return _summarize_policy(model, choices)


def score_answers(
    model: Any, examples: Sequence[Example], *, batch_size: int = 8
) -> dict[str, float]:
    """Score a model's answers without a memory, as a baseline for `evaluate_recall`.

    `source_ids` is ignored. For a baseline that sees the source, put the source into the prompt.

    Args:
        model: Any causal model of `transformers`. It runs in evaluation mode.
        examples: Examples with at least one label each.
        batch_size: The most examples in one forward pass.

    Returns:
        A dictionary with "nll", the mean over all answer tokens, and "exact_match", the fraction of
        examples in which every answer token is the argmax.

    Raises:
        ValueError: If there is no example, or one has no label.

    Examples:
        A model whose logits are all 0 has an NLL of `log(50)`:

        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from torch_impl.hf import Example, score_answers
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
        >>> _ = model.lm_head.weight.data.zero_()
        >>> round(score_answers(model, [Example.answering([7, 1], [27, 2])])["nll"], 3)
        3.912
    """
    check_integer("batch_size", batch_size, 1)
    if not (examples := list(_checked_examples(map(as_example, examples)))):
        raise ValueError("examples is empty")
    with torch.no_grad(), evaluating(model):
        return _summarize([_scores(model, batch) for batch in _batches(examples, batch_size)])


def group_by_source(examples: Iterable[Example]) -> list[list[Example]]:
    groups: dict[tuple[int, ...], list[Example]] = defaultdict(list)
    for example in _checked_examples(examples):
        groups[tuple(map(int, example.source_ids))].append(example)
    if len(groups) < 2:
        raise ValueError(
            "recall needs examples of two sources or more, so that each has a wrong memory"
        )
    return list(groups.values())


def _checked_examples(examples: Iterable[Example]) -> Iterator[Example]:
    for index, example in enumerate(examples):
        if not isinstance(example, Example):
            raise TypeError(
                f"recall example {index} is a {type(example).__name__}; pass an Example"
            )
        if all(label == NO_LABEL for label in example.labels[1:]):
            raise ValueError(f"recall example {index} has no answer: its labels are all {NO_LABEL}")
        yield example


def _batches(examples: list[Example], size: int) -> Iterator[list[Example]]:
    for start in range(0, len(examples), size):
        yield examples[start : start + size]


def _source_scores(
    model: MemoryModel, examples: Sequence[Example], memory: Memory
) -> dict[str, Float[Tensor, "B 3"]]:
    length = window_length(model.config.get_text_config())
    texts = {row: x.source_ids[:length] for row, x in enumerate(examples) if len(x.source_ids) > 1}
    if not texts:
        return {}
    batch = [Example(x, x) for x in texts.values()]
    adapter = memory.select(list(texts)).only("adapter")
    return {"empty": _scores(model, batch), "adapter": _scores(model, batch, memory=adapter)}


def _choices(model: MemoryModel, examples: Sequence[Example], memory: Memory | None) -> Choices:
    batch = {name: x.to(input_device(model)) for name, x in collate_examples(examples).items()}
    ids, mask = batch.pop("source_ids"), batch.pop("source_mask")
    with model._connected(batch, memory, ids if memory is None else None, mask) as connection:
        model._run(batch | {"use_cache": False}, loss_only=True)
    scores = connection.score(batch["labels"])
    return scores.actions, scores.preferences, scores.nll


def _summarize_policy(model: MemoryModel, choices: Sequence[Choices]) -> dict[str, Any]:
    (actions, *_), logits, nll = zip(*choices, strict=True)
    summary = policy_loss(torch.cat(logits), torch.cat(nll))
    return {
        "actions": dict(zip(actions, summary.shares.tolist(), strict=True)),
        "temperature": model.settings.policy_temperature,
        "regret": summary.regret.item(),
        "fixed_regret": dict(zip(actions, summary.fixed_regret.tolist(), strict=True)),
    }


def _scores(model: Any, examples: Sequence[Example], **inputs: Any) -> Float[Tensor, "B 3"]:
    """Returns each example's summed NLL, its number of answer tokens, and its exact match."""
    batch = {name: x.to(input_device(model)) for name, x in collate_examples(examples).items()}
    labels, *_ = (batch.pop(name) for name in ("labels", "source_ids", "source_mask"))
    positions = (labels[:, 1:] != NO_LABEL).any(0).nonzero()[:, 0]
    logits = model(**batch, **inputs, logits_to_keep=positions, use_cache=False).logits
    labels = labels[:, positions + 1]
    logits = (logits if logits.shape[1] == len(positions) else logits[:, positions]).float()
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    exact = ((logits.argmax(-1) == labels) | (labels == NO_LABEL)).all(1)
    return torch.stack([losses.view_as(labels).sum(1), (labels != NO_LABEL).sum(1), exact], 1)


def _summarize(scores: list[Float[Tensor, "B 3"]]) -> dict[str, float]:
    nll, tokens, exact = torch.cat(scores).cpu().double().mean(0).tolist()
    return {"exact_match": exact, "nll": nll / tokens}
