"""Copies weights, and anything laid out as they are, from one model to another."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from parity._core.arrays import Array
from parity._models import Layout
from parity._models.model import Call, Model
from parity._models.names import Rename, renamer
from parity._pairing.by_execution import values_of
from parity._pairing.by_name import pair_by_name
from parity._pairing.direction import is_reversed, load_models, pair_models
from parity._pairing.links import Link, assemblies, taken_back


def copy_weights(
    source: Any,
    target: Any,
    *example_args: Any,
    rename: Rename = None,
    layout: Layout = "auto",
    torch_call: Callable[..., Any] | None = None,
    jax_call: Callable[..., Any] | None = None,
) -> Any:
    """Copy parameters and running statistics from one model to another, in any frameworks.

    A torch or nnx `target` is changed in place and returned, keeping its dtypes. Any other is
    returned anew, in the form in which it came. On an error nothing is changed.

    Args:
        source: A model, as `compare_modules` takes it.
        target: Another.
        example_args: With these, the weights are paired as in `compare_modules`, and a warning says
            if a fault in the port left some to be paired by order. Without, names alone pair them.
        rename: From torch's names to JAX's, in either direction of copying.
        layout: As in `compare_modules`.
        torch_call: As in `compare_modules`.
        jax_call: As in `compare_modules`.
    """
    transfer = plan_transfer(source, target, example_args, rename, layout, torch_call, jax_call)
    return transfer.target.assign(transfer.weights())


class Transfer(NamedTuple):
    """Which of the source's arrays fill which of the target's."""

    source: Model
    target: Model
    links: list[Link]

    def pairs(self) -> list[tuple[str, str]]:
        """A source's name and a target's, for each link."""
        names = [(link.left_name, link.right_name) for link in self.links]
        return [pair[::-1] for pair in names] if is_reversed(self.source, self.target) else names

    def weights(self) -> dict[str, Array]:
        return self.convert(
            lambda name: values_of(self.source, name), lambda name: values_of(self.target, name)
        )

    def convert(
        self, values: Callable[[str], Array], others: Callable[[str], Array]
    ) -> dict[str, Array]:
        """New arrays by the target's names.

        Args:
            values: The array for one of the source's names.
            others: That for one of the target's, of which the parts that no link fills are kept.
        """
        if is_reversed(self.source, self.target):
            return taken_back(self.links, others, values)
        state = {name: values(name) for link in self.links for name in link.sources}
        makers = assemblies(self.links, self.target.arrays)
        return {name: make(state).copy() for name, make in makers.items()}


def plan_transfer(
    source: Any,
    target: Any,
    example_args: tuple[Any, ...],
    rename: Rename,
    layout: Layout,
    torch_call: Call,
    jax_call: Call,
) -> Transfer:
    """The arguments are those of `copy_weights`."""
    original, port = load_models(
        [source, target], torch_call, jax_call, False, runs=bool(example_args)
    )
    if example_args:
        pairing = pair_models(original, port, example_args, layout, rename, copies=True).pairing
        if doubts := [*map(str, pairing.findings), *filter(None, [pairing.doubt, pairing.advice])]:
            warnings.warn(" ".join([*doubts, "Run compare_modules on the two."]), stacklevel=3)
        return Transfer(original, port, pairing.links)
    left, right = (port, original) if is_reversed(original, port) else (original, port)
    names = renamer(rename, [*left.aliases, *left.layers])
    links, problems = named = pair_by_name(left, right, names, is_checked=False)
    if problems:
        raise named.error("Pass example inputs, so that running the models can pair them")
    return Transfer(original, port, links)
