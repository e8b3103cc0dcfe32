"""Whether a model can answer from a text that it no longer sees."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from torch_impl._modes import evaluating
from torch_impl.hf._examples import Example, collate_examples
from torch_impl.hf._memory import Memory
from torch_impl.hf._model import MemoryModel
from torch_impl.hf._passes import window_of
from torch_impl.memory import policy_loss
from twinspec.checks import check_integer
from twinspec.distill import NO_LABEL

_SOURCE_TOKENS_AT_ONCE = 2048

Choices = tuple[list[str], Tensor, Tensor]  # the actions, and each answer token's logits and NLLs


def evaluate_recall(
    model: MemoryModel,
    examples: Iterable[Example],
    *,
    each_store: bool = True,
    batch_size: int = 64,
) -> dict[str, Any]:
    """Write each source, and ask its questions with the correct, an empty and the next source's memory.

    Returns `result[measure][memory]`. The measures are "nll", the mean over answer tokens, and
    "exact_match", the share of examples whose every answer token is the likeliest. The memories are
    "correct", "empty" and "wrong". `result["stores"][name]` holds the same with the other stores empty.

    With `each_store` there are up to two more. `result["source_nll"]` is the NLL of the sources' own
    first 1,024 tokens, with an "empty" memory and under the written "adapter". `result["policy"]` is what
    `evaluate_policy` gives for the questions with the correct memory and with the wrong one.
    """
    check_integer("batch_size", batch_size, 1)
    groups = group_by_source(examples)
    alone = model.settings.stores if each_store else ()
    scores: dict[tuple[str, str], list[Tensor]] = defaultdict(list)
    choices: list[Choices] = []
    stride = max(
        1,
        min(batch_size, _SOURCE_TOKENS_AT_ONCE // (1 + max(len(x[0].source_ids) for x in groups))),
    )
    with torch.no_grad(), evaluating(model):
        for at in range(0, len(groups), stride):
            asked = groups[at : at + stride]
            written = collate_examples(
                [x[0] for x in (*asked, groups[(at + len(asked)) % len(groups)])]
            )
            memory = model.write(written["source_ids"], written["source_mask"])
            if "adapter" in alone:
                for kind, found in _source_scores(model, [x[0] for x in asked], memory).items():
                    scores["source", kind].append(found)
            questions = [(row, example) for row, group in enumerate(asked) for example in group]
            for start in range(0, len(questions), batch_size):
                rows, batch = zip(*questions[start : start + batch_size], strict=True)
                scores["", "empty"].append(_scores(model, batch))
                for kind, shift in ("correct", 0), ("wrong", 1):
                    held = memory.select(torch.tensor(rows) + shift)
                    if each_store and model.settings.recall == "meaning":
                        choices.append(_choices(model, batch, held))
                    for store in ("", *alone):
                        chosen = held.only(store) if store else held
                        scores[store, kind].append(_scores(model, batch, memory=chosen))

    def figures(store: str) -> dict[str, Any]:
        found = {
            x: _summarize(scores["" if x == "empty" else store, x])
            for x in ("correct", "empty", "wrong")
        }
        return {
            measure: {x: found[x][measure] for x in found} for measure in ("exact_match", "nll")
        }

    result = figures("") | {"stores": {store: figures(store) for store in alone}}
    if of_sources := {kind: x for (store, kind), x in scores.items() if store == "source"}:
        result["source_nll"] = {kind: _summarize(x)["nll"] for kind, x in of_sources.items()}
    return result | ({"policy": _summarize_policy(model, choices)} if choices else {})


def evaluate_policy(
    model: MemoryModel, examples: Iterable[Example], *, batch_size: int = 16
) -> dict[str, Any]:
    """How well the read policy chooses, when each example has the memory of its own source.

    Returns means over all answer tokens. "actions" holds how often each action is taken, "regret" the
    chosen action's NLL minus the best one's, and "fixed_regret" that of always taking one action.
    "temperature" is that of the policy's training.
    """
    check_integer("batch_size", batch_size, 1)
    if model.settings.recall != "meaning":
        raise ValueError('the model has no read policy; attach its memory with recall="meaning"')
    if not (examples := list(_answered(examples))):
        raise ValueError("examples is empty")
    with torch.no_grad(), evaluating(model):
        choices = [_choices(model, batch, None) for batch in _batches(examples, batch_size)]
    return _summarize_policy(model, choices)


def score_answers(
    model: Any, examples: Sequence[Example], *, batch_size: int = 8
) -> dict[str, float]:
    """The same two measures for any model, without a memory: for a baseline that sees the source."""
    check_integer("batch_size", batch_size, 1)
    with torch.no_grad(), evaluating(model):
        return _summarize([_scores(model, batch) for batch in _batches(examples, batch_size)])


def group_by_source(examples: Iterable[Example]) -> list[list[Example]]:
    groups: dict[tuple[int, ...], list[Example]] = defaultdict(list)
    for example in _answered(examples):
        groups[tuple(map(int, example.source_ids))].append(example)
    if len(groups) < 2:
        raise ValueError(
            "recall needs examples of two sources or more, so that each has a wrong memory"
        )
    return list(groups.values())


def _answered(examples: Iterable[Example]) -> Iterator[Example]:
    for index, example in enumerate(examples):
        if not isinstance(example, Example):
            raise TypeError(
                f"recall example {index} is a {type(example).__name__}; pass an Example"
            )
        if all(label == NO_LABEL for label in example.labels[1:]):
            raise ValueError(f"recall example {index} has no answer: its labels are all {NO_LABEL}")
        yield example


def _batches(examples: Sequence[Example], size: int) -> Iterator[list[Example]]:
    for at in range(0, len(examples), size):
        yield [examples[index] for index in range(len(examples))[at : at + size]]


def _source_scores(
    model: MemoryModel, examples: Sequence[Example], memory: Memory
) -> dict[str, Float[Tensor, "B 3"]]:
    length = window_of(model.config.get_text_config())
    texts = {row: x.source_ids[:length] for row, x in enumerate(examples) if len(x.source_ids) > 1}
    if not texts:
        return {}
    batch, adapter = (
        [Example(x, x) for x in texts.values()],
        memory.select(list(texts)).only("adapter"),
    )
    return {"empty": _scores(model, batch), "adapter": _scores(model, batch, memory=adapter)}


def _choices(model: MemoryModel, examples: Sequence[Example], memory: Memory | None) -> Choices:
    batch = {name: x.to(model.device) for name, x in collate_examples(examples).items()}
    ids, mask = batch.pop("source_ids"), batch.pop("source_mask")
    with model._connected(batch, memory, ids if memory is None else None, mask) as connection:
        model._run(batch | {"use_cache": False}, loss_only=True)
    found = connection.score(batch["labels"])
    return found.actions, found.logits, found.nll


def _summarize_policy(model: MemoryModel, choices: Sequence[Choices]) -> dict[str, Any]:
    (actions, *_), logits, nll = zip(*choices, strict=True)
    found = policy_loss(torch.cat(logits), torch.cat(nll))
    return {
        "actions": dict(zip(actions, found.shares.tolist(), strict=True)),
        "temperature": model.settings.policy_temperature,
        "regret": found.regret.item(),
        "fixed_regret": dict(zip(actions, found.fixed_regret.tolist(), strict=True)),
    }


def _scores(model: Any, examples: Sequence[Example], **inputs: Any) -> Float[Tensor, "B 3"]:
    """Each example's summed NLL, its number of answer tokens, and whether all were the likeliest."""
    batch = {name: x.to(model.device) for name, x in collate_examples(examples).items()}
    labels, *_ = (batch.pop(name) for name in ("labels", "source_ids", "source_mask"))
    places = (labels[:, 1:] != NO_LABEL).any(0).nonzero()[:, 0]
    logits = model(**batch, **inputs, logits_to_keep=places, use_cache=False).logits
    labels = labels[:, places + 1]
    logits = (logits if logits.shape[1] == len(places) else logits[:, places]).float()
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    exact = ((logits.argmax(-1) == labels) | (labels == NO_LABEL)).all(1)
    return torch.stack([losses.view_as(labels).sum(1), (labels != NO_LABEL).sum(1), exact], 1)


def _summarize(scores: list[Float[Tensor, "B 3"]]) -> dict[str, float]:
    nll, tokens, exact = torch.cat(scores).cpu().double().mean(0).tolist()
    return {"exact_match": exact, "nll": nll / tokens}
