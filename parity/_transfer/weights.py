"""Copies weights, or any arrays in the weights' layout, from one model to another."""

from collections.abc import Callable
from typing import Any, NamedTuple

from parity._core.arrays import Array
from parity._isolation import isolated
from parity._models import Layout, captures_of
from parity._models.model import Call, Model
from parity._models.names import Rename, renamer
from parity._pairing.by_name import join_names
from parity._pairing.converter import Converter
from parity._pairing.links import Link, assemblies, invert_links
from parity._pairing.matching import (
    Convert,
    by_framework,
    is_reversed,
    load_models,
    named_pairing,
    pair_models,
    partial_provenance,
)


def copy_weights(
    source: Any,
    target: Any,
    *example_args: Any,
    rename: Rename = None,
    layout: Layout = "auto",
    torch_call: Callable[..., Any] | None = None,
    jax_call: Callable[..., Any] | None = None,
    partial_weights: Convert | None = None,
) -> Any:
    """Copy parameters and running statistics from one model to another, in either framework.

    Each array is converted to the target's layout and dtype. Without `example_args`, weights are
    paired by name. With them, both models are also run, as in `compare_modules`, which pairs
    weights that are renamed, transposed, stacked, split or fused. A pairing that a fault in the
    port leaves uncertain is refused.

    Args:
        source: The model to read: a torch, nnx or Equinox module; a linen module, bound or as
            `(module, variables)`; or `(apply, params)`, which is called as `apply(params, *args)`.
        target: The model to write, of any of these kinds.
        *example_args: Inputs to run both models on, in the source's layout.
        rename: Maps torch's names to JAX's, whichever model is the source; within one framework,
            the source's names to the target's. A dict replaces whole dotted segments, and a
            function gets each full name.
        layout: With `"channels_last"`, floating inputs and outputs of three or more axes have their
            channels last in JAX and on axis 1 in torch. `"same"` moves no axis, and `"auto"`
            detects which applies.
        torch_call: Runs a torch model as `torch_call(module, *args)`, for example to pass keywords
            or to select one output.
        jax_call: Runs a JAX model as `jax_call(module, *args)`.
        partial_weights: A function from the source's state dict, as NumPy arrays, to a dict with some
            of the target's arrays by their dotted names. The others are paired as usual.

    Returns:
        The target with the source's weights. A torch or nnx module is changed in place. Any other
        target is left unchanged, and a new one of the same form is returned.

    Raises:
        TypeError: If `source` or `target` is not a model.
        ValueError: If the weights cannot be paired. The message lists those that are left over, and
            the target is unchanged.

    Examples:
        torch stores a linear layer's weight as `[out, in]`, and Flax as `[in, out]`:

        >>> import torch
        >>> from flax import nnx
        >>> from parity import copy_weights
        >>> model = torch.nn.Linear(3, 2)
        >>> model.weight.data = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        >>> port = copy_weights(model, nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> port.kernel[...].tolist()
        [[1.0, 4.0], [2.0, 5.0], [3.0, 6.0]]
    """
    options = rename, layout, torch_call, jax_call, partial_weights
    transfer = plan_transfer(source, target, example_args, *options)
    return transfer.target.assign(transfer.weights())


class Transfer(NamedTuple):
    """Which of the source's arrays fill which of the target's. `given` gives some weights instead."""

    source: Model
    target: Model
    links: list[Link]
    given: Converter | None = None

    def pairs(self) -> list[tuple[str, str]]:
        """Return the source's name and the target's name for each link."""
        names = [(link.left_name, link.right_name) for link in self.links]
        return [pair[::-1] for pair in names] if is_reversed(self.source, self.target) else names

    def weights(self) -> dict[str, Array]:
        linked = self.convert(self.source.values, self.target.values)
        return linked | (self.given.converted({}) if self.given else {})

    def convert(
        self, source_values: Callable[[str], Array], target_values: Callable[[str], Array]
    ) -> dict[str, Array]:
        """Return new arrays in the target's layout, by the target's names.

        Args:
            source_values: Returns the array for one of the source's names.
            target_values: Returns the array for one of the target's names. Elements that no link
                fills keep these values.
        """
        if is_reversed(self.source, self.target):
            return invert_links(self.links, target_values, source_values)
        state = {name: source_values(name) for link in self.links for name in link.sources}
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
    partial_weights: Convert | None = None,
) -> Transfer:
    """Pair the two models' weights. The arguments are those of `copy_weights`."""
    models = [source, target]
    calls = by_framework(models, torch_call, jax_call)
    if example_args:
        with isolated(
            torch_call, jax_call, *captures_of(*models), args=example_args, models=models
        ):
            original, port = load_models(models, calls, False)
            pair = pair_models(
                original, port, example_args, layout, rename, partial_weights=partial_weights
            )
        pairing = pair.pairing
        doubts = [*map(str, pairing.findings), *filter(None, [pairing.doubt])]
        if pairing.uncertain:
            listed = join_names(list(pairing.uncertain), 4)
            doubts.append(f"The values differ in the block of {listed}, so nothing confirms those.")
        if doubts or pairing.is_partial:
            raise ValueError(
                "nothing was copied, since the pairing is in doubt. Fix what compare_modules finds, or "
                "pair by name alone, with rename= and no example inputs. "
                + " ".join(doubts or pairing.notes)
            )
        return Transfer(original, port, pairing.links, pair.converter)
    original, port = load_models(models, calls, False, runs=False)
    left, right = (port, original) if is_reversed(original, port) else (original, port)
    names = renamer(rename, [*left.aliases, *left.layers])
    given = partial_provenance(original, port, partial_weights)
    links, problems = named = named_pairing(left, right, names, given, is_checked=False)
    if problems:
        raise named.error("Pass example inputs, so that running the models can pair them")
    return Transfer(original, port, links, given.converter if given else None)
