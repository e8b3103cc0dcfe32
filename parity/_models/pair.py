"""Two modules as two sides with the same inputs: torch's weights and arguments, in torch's layout."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, get_args

import jax
import numpy as np
from torch import nn

from parity._backends import Narrowing, Side, make_side
from parity._core.arrays import FLOAT64, Array, has_fractions, norm, precision_of, to_numpy
from parity._core.inputs import Constant, Inputs, argument_names
from parity._core.isolation import preserve_rng
from parity._core.pytrees import OUTPUT, KeyPath, Labelled, map_leaves
from parity._core.runs import Run, SideError
from parity._core.tolerance import distance
from parity._models import Layout
from parity._models.flax_models import FlaxModel
from parity._models.names import NameIndex, Rename, owner, renamer
from parity._models.taps import Tap, is_floating
from parity._models.torch_model import TorchModel
from parity._models.weights import Link, link_weights, running_statistics, torch_names

_CHANNEL_LAYERS = ("Conv", "BatchNorm", "GroupNorm", "InstanceNorm", "Pool", "Upsample", "Shuffle")


class ModulePair:
    """Links the weights and settles the layout.

    The Flax side rearranges the weights inside its function, so its gradients come back in torch's
    layout and under torch's names.
    """

    def __init__(
        self,
        torch: TorchModel,
        flax: FlaxModel,
        args: tuple[Any, ...],
        layout: Layout,
        rename: Rename,
    ) -> None:
        if layout not in get_args(Layout):
            raise ValueError(f"layout is {layout!r}; choose from {get_args(Layout)}")
        self.torch, self.flax = torch, flax
        self._rename = renamer(rename, torch_names(torch.module))
        self._args = Labelled(zip(argument_names(torch.signature, len(args)), args, strict=True))
        self.moves_inputs = False
        self._moved_outputs: set[KeyPath] = set()
        self.links: list[Link] = []
        self._statistics: list[Link] = []

        options = {"same": [False], "channels_last": [True], "auto": [True, False]}[layout]
        if layout == "auto" and not _has_channels(torch.module):
            options = [False]
        may_move = any(options)
        with preserve_rng():
            # A linen module shows its layers, on whose settings the links depend, only by running.
            options = list(filter(self._runs_alone, options)) or options
            self.links = link_weights(torch.module, flax, self._rename)
            tracked = running_statistics(torch.module) if torch.module.training else {}
            self._statistics = [link for link in self.links if link.torch_name in tracked]
            self.inputs = self.inputs_with()
            if may_move:
                self._settle_layout(options)

    def inputs_with(self, *extra: Any) -> Inputs:
        module = self.torch.module
        linked = {link.torch_name for link in self.links}
        weights = Labelled(module.named_parameters())
        weights |= {
            name: Constant(buffer) for name, buffer in module.named_buffers() if name in linked
        }
        return Inputs.of((self._args, weights, *extra))

    def run_torch(self, args: Labelled, weights: Labelled, tap: Tap | None = None) -> Labelled:
        output, after = self.torch.run(weights, tuple(args.values()), tap)
        return Labelled(
            output=output, **{s.torch_name: after[s.torch_name].detach() for s in self._statistics}
        )

    def run_flax(self, args: Labelled, weights: Labelled, tap: Tap | None = None) -> Labelled:
        def move_in(_: KeyPath, leaf: Any) -> Any:
            moves = self.moves_inputs and is_floating(leaf) and leaf.ndim >= 3
            return jax.numpy.moveaxis(leaf, 1, -1) if moves else leaf

        def move_out(path: KeyPath, leaf: Any) -> Any:
            return jax.numpy.moveaxis(leaf, -1, 1) if path in self._moved_outputs else leaf

        arrays = {
            link.flax_name: link.arrangement.to_flax(weights[link.torch_name][link.rows])
            for link in self.links
        }
        output, after = self.flax.run(
            arrays, map_leaves(move_in, tuple(args.values()), OUTPUT), tap
        )
        statistics = {
            s.torch_name: s.arrangement.to_torch(after[s.flax_name]) for s in self._statistics
        }
        results = Labelled(output=output, **jax.lax.stop_gradient(statistics))
        return Labelled(map_leaves(move_out, results, OUTPUT))

    def sides(
        self, torch_fn: Callable[..., Any] | None = None, jax_fn: Callable[..., Any] | None = None
    ) -> tuple[Side, Side]:
        left = make_side(torch_fn or self.run_torch, "torch")
        right = make_side(jax_fn or self.run_flax, "jax")
        buffers = dict(self.torch.module.named_buffers())
        left.rounded_constants = _rounded(buffers, {link.torch_name for link in self.links})
        right.rounded_constants = _rounded(
            self.flax.arrays, {link.flax_name for link in self.links}
        )
        return left, right

    def layer_names(self) -> dict[str, str]:
        """From each Flax submodule that has a torch counterpart to that one's name."""
        index = NameIndex(self.flax.layers)
        modules = [name for name, _ in self.torch.module.named_modules() if name]
        names = {flax: name for name in modules if (flax := index.find(self._rename(name)))}
        # Layers whose weights pair up one to one are counterparts too, whatever they are called.
        owners = {(owner(link.torch_name), owner(link.flax_name)) for link in self.links}
        uses = Counter(name for name, _ in owners)
        taken = set(names.values())
        names |= {
            f: t
            for t, f in sorted(owners)
            if t and uses[t] == 1 and t not in taken and f not in names
        }
        return names | {"": ""}

    def _runs_alone(self, moves_inputs: bool) -> bool:
        self.moves_inputs = moves_inputs
        side = make_side(lambda args: self.run_flax(args, Labelled()), "jax")
        return _outputs(side, Inputs.of((self._args,))) is not None

    def _settle_layout(self, options: list[bool]) -> None:
        """Choose by shape and, where several layouts have the right shape, by a clearly better fit."""
        left, right = self.sides()
        expected = _outputs(left, self.inputs) or {}
        trials = []
        for moves_inputs in options:
            self.moves_inputs = moves_inputs
            results = _outputs(right, self.inputs) or {}
            moved, misfit = set(), 0.0
            for path, target in expected.items():
                result = results.get(path, np.empty(0))
                errors = {False: _misfit(result, target)}
                if result.ndim >= 3:
                    errors[True] = _misfit(np.moveaxis(result, -1, 1), target)
                # With a fault in the port neither fits well, and the outputs follow the inputs.
                choice = min(errors, key=lambda m: errors[m] * (1 if m == moves_inputs else 2))
                moved |= {path} if choice else set()
                misfit += errors[choice]
            trials.append((misfit * (1 if moves_inputs else 2), moves_inputs, moved))
        _, self.moves_inputs, self._moved_outputs = min(trials, key=lambda trial: trial[0])


def _has_channels(module: nn.Module) -> bool:
    kinds = {kind for layer in module.modules() for kind in type(layer).__mro__}
    names = [kind.__name__ for kind in kinds if kind.__module__.startswith("torch.")]
    return any(word in name for name in names for word in _CHANNEL_LAYERS)


def _outputs(side: Side, inputs: Inputs) -> dict[KeyPath, Array] | None:
    try:
        return Run(side, inputs.varying(()), seed=0).outputs
    except SideError:  # the comparison proper reports it
        return None


def _misfit(result: Array, target: Array) -> float:
    return norm(distance(result, target)) if result.shape == target.shape else np.inf


def _rounded(tables: Mapping[str, Any], shared: set[str]) -> list[Narrowing]:
    """Tables such as rotary frequencies, which each side has worked out for itself."""
    arrays = {
        name: to_numpy(table)
        for name, table in tables.items()
        if name not in shared and is_floating(table)
    }
    return [
        Narrowing(precision_of(array), name)
        for name, array in arrays.items()
        if has_fractions(array) and precision_of(array) != FLOAT64
    ]
