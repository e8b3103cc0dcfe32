"""Two models with their weights paired: a frozen result, from which every comparison starts."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from parity._core.accept import Accept
from parity._core.arrays import Array, is_constant
from parity._core.comparison import Comparison, compare_sides
from parity._core.inputs import Constant, Inputs
from parity._core.pytrees import KeyPath, NamedChildren
from parity._core.side import Side
from parity._models.model import Model
from parity._models.names import NameIndex, parent_name
from parity._pairing.audit import Audit, audit
from parity._pairing.buffers import paired_buffers
from parity._pairing.channels import Channels
from parity._pairing.converter import Converter
from parity._pairing.links import Link, assemblies, invert_links
from parity._pairing.pairing import Pairing
from parity._pairing.provenance import Provenance
from parity._pairing.wiring import REMAINDER, UNLINKED, Wiring, is_weight


@dataclass(frozen=True)
class Pair:
    """Across frameworks, torch is on the left, whichever model is the original.

    Attributes:
        own_left: The left model with the weights that it was given with.
        owner: The model whose weights both sides use. With "both", each keeps its own.
        converter: What filled the port, if the user gave one.
        given: The user's converter, if it is for only some arrays. `converter` then adds the others.
        earlier: The wiring and sides of the pair that this one was derived from, whose traces are reused.
        variation: Arrays that take the place of those in `args`.
    """

    own_left: Model
    right: Model
    args: NamedChildren
    rename: Callable[[str], str]
    owner: Literal["left", "right", "both"]
    is_reversed: bool
    converter: Converter | None
    seed: int
    accept: Accept
    pairing: Pairing
    channels: Channels
    earlier: tuple[Wiring, tuple[Side, Side]] | None = None
    variation: Mapping[KeyPath, Array] = field(default_factory=dict)
    given: Provenance | None = None

    @cached_property
    def left(self) -> Model:
        if self.owner != "right":
            return self.own_left
        filled = invert_links(self.pairing.links, self.own_left.values, self.right.values)
        return self.own_left.with_arrays(filled)

    @property
    def copies(self) -> bool:
        return self.owner != "both"

    @property
    def is_paired_by_name(self) -> bool:
        return all(link.paired_by == "name" for link in self.pairing.links)

    @cached_property
    def audit(self) -> Audit:
        """How the right model's weights differ from the left's, if each keeps its own."""
        links, computed = self.pairing.links, self.pairing.computed
        if self.copies:
            return Audit(links)
        explained = set[str]().union(*computed.values()) if self.is_reversed else computed
        return audit(self.left, self.right, links, self.right.arrays if self.given else explained)

    @property
    def links(self) -> list[Link]:
        """The links that the right side uses."""
        return self.audit.links

    @cached_property
    def unlinked(self) -> list[str]:
        others = {link.right_name for link in self.links} | self.right.non_persistent
        return [] if self.copies else [name for name in self.right.arrays if name not in others]

    @cached_property
    def wiring(self) -> Wiring:
        left, right = self.left, self.right
        return Wiring(
            left,
            right,
            self.links,
            self.unlinked,
            ([*self._remainders], []) if self.is_reversed else ([], [*self._remainders]),
            self._tables,
            paired_buffers(left, right, self.links, self.rename) if left.train else [],
            self.channels,
            self.layer_names() if left.exposes_layers and right.exposes_layers else None,
        )

    @cached_property
    def sides(self) -> tuple[Side, Side]:
        is_same = self.earlier and self.earlier[0] == self.wiring
        return self.earlier[1] if self.earlier and is_same else self.wiring.sides()

    @cached_property
    def inputs(self) -> Inputs:
        return self.inputs_with()

    @cached_property
    def outputs(self) -> Comparison:
        """The comparison of the forward pass, whose runs hold the layers' activations too."""
        sides = self.sides
        return compare_sides(
            *sides, self.inputs, seed=self.seed, accept=self.accept, gradients=False
        )

    def inputs_with(self, *extra: object) -> Inputs:
        left = self.left
        varied = set(left.parameters) - set(self.audit.unchecked)
        given = {*left.parameters, *left.statistics} - self._tables
        given |= {name for link in self.links for name in link.sources}
        weights = NamedChildren(
            {n: x if n in varied else Constant(x) for n, x in left.arrays.items() if n in given}
        )
        weights |= {UNLINKED + name: Constant(self.right.values(name)) for name in self.unlinked}
        weights |= {REMAINDER + name: Constant(rest) for name, rest in self._remainders.items()}
        inputs = replace(Inputs.of((self.args, weights, *extra)), has_weights=True)
        return inputs.updated(self.variation)

    def with_inputs(self, arrays: Mapping[KeyPath, Array], accept: Accept) -> "Pair":
        """The same pair on other arguments. It keeps all that it knows of the weights."""
        pair, options = copy.copy(self), {"ignore": accept.ignore, "only_at": accept.only_at}
        vars(pair).pop("outputs", None)
        vars(pair).update(
            variation=arrays,
            accept=accept,
            inputs=self.inputs.updated(arrays),
            sides=tuple(replace(side, **options) for side in self.sides),
        )
        return pair

    def arguments(self) -> tuple[object, ...]:
        """The arguments as a caller would pass them, in the original's layout."""
        paths = [path for path in self.inputs.stored if not is_weight(path)]
        args = tuple(self.inputs.as_passed(paths)[0].values())
        return self.channels.moved(args) if self.is_reversed else args

    def with_weights(self, arrays: Mapping[str, Array]) -> "Pair":
        """The same pair with other values in the left model or, for a converter, in the original."""
        pair = replace(self, earlier=(self.wiring, self.sides))
        if self.converter:
            converter = replace(
                self.converter, original=self.converter.original.with_arrays(arrays)
            )
            left, right = [converter.original, converter.filled_port()][
                :: -1 if self.is_reversed else 1
            ]
            return replace(pair, own_left=left, right=right, converter=converter)
        left = self.left.with_arrays(arrays)
        if self.copies:
            return replace(pair, own_left=left, owner="left")
        state = {name: left.values(name) for link in self.links for name in link.sources}
        filled = {n: make(state) for n, make in assemblies(self.links, self.right.arrays).items()}
        return replace(pair, own_left=left, right=self.right.with_arrays(filled))

    def frozen(self) -> set[str]:
        """Return the left model's names for the parameters that either model does not train."""
        theirs = {link.left_name for link in self.links if link.right_name in self.right.frozen}
        return theirs.union(self.left.frozen)

    def layer_names(self) -> dict[str, str]:
        """Map each right submodule that has a counterpart on the left to that counterpart's name."""
        index = NameIndex(self.right.layers)
        ours = [name for name in self.left.layers if name] if self.is_paired_by_name else []
        # If `rename` drops a wrapper's name, the outer module is the counterpart.
        names = {theirs: name for name in ours[::-1] if (theirs := index.find(self.rename(name)))}
        # Layers whose weights pair up one to one are counterparts too, whatever they are called.
        owners = {(parent_name(k.left_name), parent_name(k.right_name)) for k in self.pairing.links}
        uses = Counter(name for name, _ in owners)
        taken = set(names.values())
        names |= {
            theirs: name
            for name, theirs in sorted(owners)
            if name and uses[name] == 1 and name not in taken and theirs not in names
        }
        return names | {"": ""}

    @cached_property
    def _tables(self) -> set[str]:
        lone = set(self.left.frozen) & set(self.audit.unchecked)
        return {name for name in lone if not is_constant(self.left.values(name))}

    @cached_property
    def _remainders(self) -> dict[str, Array]:
        if self.converter is None or not (names := self.pairing.computed):
            return {}
        port = self.left if self.is_reversed else self.right
        inputs = {*port.parameters, *port.statistics} if self.is_reversed else self.unlinked
        return self.converter.remainders({n: port.values(n) for n in names if n in inputs})
