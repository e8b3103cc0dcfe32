"""Making a batch's examples, each under its own seed, and stacking them."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

BatchIndices = list[tuple[int, int]]  # the index and the seed of each example in a batch


def make_batch(dataset: Any, collate: Callable[[list[Any]], Any], indices: BatchIndices) -> Any:
    examples = []
    with _global_generators() as seeders:
        for index, seed in indices:
            for seeder in seeders:
                seeder(seed)
            examples.append(dataset[index])
        return collate(examples)


def stack_examples(stack: Callable[[list[Any]], Any], examples: list[Any]) -> Any:
    """`stack` takes each leaf's numbers or arrays. Text, and a leaf that may be None, stay a list."""
    first = examples[0]
    if any(example is None for example in examples) or isinstance(first, str | bytes):
        return examples
    if isinstance(first, Mapping):
        if different := [example for example in examples if example.keys() != first.keys()]:
            raise ValueError(
                f"one example has the keys {list(first)}, and another {list(different[0])}"
            )
        return {key: stack_examples(stack, [example[key] for example in examples]) for key in first}
    if isinstance(first, list | tuple):
        if len(lengths := {len(example) for example in examples}) > 1:
            raise ValueError(
                f"the examples hold lists of the lengths {sorted(lengths)}; pass a collate"
            )
        fields = [stack_examples(stack, list(column)) for column in zip(*examples, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else fields
    if len(shapes := {tuple(np.shape(example)) for example in examples}) > 1:
        raise ValueError(
            f"the examples hold arrays of the shapes {sorted(map(list, shapes))}; "
            "pass a collate that pads them"
        )
    return stack(examples)


@contextlib.contextmanager
def _global_generators() -> Iterator[list[Callable[[int], object]]]:
    """Functions that seed the generators that datasets draw from. Their states are restored after."""
    generators: list[Any] = [
        (random.getstate, random.setstate, random.seed),
        (np.random.get_state, np.random.set_state, np.random.seed),
    ]
    if torch := sys.modules.get("torch"):  # JAX programs use its transforms too
        generators.append(
            (torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed)
        )
    with contextlib.ExitStack() as stack:
        for get_state, set_state, _ in generators:
            stack.callback(set_state, get_state())
        yield [seed for *_, seed in generators]
