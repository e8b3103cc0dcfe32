"""One run of a side as a flat list of operations on NumPy arrays, which can be replayed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from parity._core.pytrees import KeyPath

MAX_STEPS = 300_000

Node = int  # one array of a program

# A "view" changes only the layout, and a "move" selects or gathers elements. A "cut" stops the
# gradient. An "extra" is an intermediate value of a fused operator, which no later step uses.
Kind = Literal["arithmetic", "view", "move", "cut", "extra"]
LOOKUPS = ("embedding", "gather", "index", "index_select")
# The operations that choose by value, as a router does, and which of their results is the choice.
_CHOICES = {"topk": 1, "top_k": 1, "sort": 1, "max": 1, "min": 1, "argmax": 0, "nonzero": 0}


class Frame(NamedTuple):
    """A source line. A loop's frame has no file, and has its iteration as the line number."""

    file: str
    line: int
    function: str


class Source(NamedTuple):
    """Where an operation comes from.

    Attributes:
        stack: The model's own calls and loops, outermost first.
        layer: The innermost line of a built-in layer, for a model that has no code of its own.
        function: The framework's function that was called, such as "gelu"; or "".
        scope: What the `scope` argument of `Side.program` returned, such as the running module.
    """

    stack: tuple[Frame, ...] = ()
    layer: Frame | None = None
    function: str = ""
    scope: Any = None

    @property
    def line(self) -> Frame | None:
        return next((frame for frame in reversed(self.stack) if frame.file), self.layer)


class Step(NamedTuple):
    """`literals` are the numbers among its arguments that are no nodes. `compute` takes others by keyword."""

    name: str
    kind: Kind
    compute: Callable[..., Sequence[Any]]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    source: Source
    literals: tuple[float, ...] = ()


class UntraceableError(Exception):
    """A side's operations cannot be recorded. The message says why."""


@dataclass
class Program:
    """The operations of one run. Loops are unrolled, and only the branches that were taken appear.

    Attributes:
        shapes: The shape of each node.
        cotangents: The nodes of the upstream gradients, by output.
        partial_accesses: The stacks of a kernel's loads and stores that do not cover their argument.
    """

    steps: list[Step] = field(default_factory=list)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    constants: dict[Node, Any] = field(default_factory=dict)
    inputs: dict[KeyPath, Node] = field(default_factory=dict)
    cotangents: dict[KeyPath, Node] = field(default_factory=dict)
    outputs: dict[KeyPath, Node] = field(default_factory=dict)
    gradients: dict[KeyPath, Node] = field(default_factory=dict)
    partial_accesses: list[list[Frame]] = field(default_factory=list)

    def node(self, shape: Iterable[int]) -> Node:
        self.shapes.append(tuple(shape))
        return len(self.shapes) - 1

    def constant(self, value: Any) -> Node:
        self.constants[node := self.node(getattr(value, "shape", ()))] = value
        return node

    def add(
        self,
        name: str,
        kind: Kind,
        compute: Callable[..., Sequence[Any]],
        inputs: Iterable[Node],
        shapes: Iterable[Iterable[int]],
        source: Source,
        literals: tuple[float, ...] = (),
    ) -> tuple[Node, ...]:
        if len(self.steps) >= MAX_STEPS:
            raise UntraceableError(
                f"it runs more than {MAX_STEPS:,} operations; use a smaller input"
            )
        outputs = tuple(map(self.node, shapes))
        self.steps.append(Step(name, kind, compute, tuple(inputs), outputs, source, literals))
        return outputs

    def feed(
        self, array: Callable[[KeyPath], Any], cotangents: Mapping[KeyPath, Any]
    ) -> dict[Node, Callable[[], Any]]:
        """Build the argument of `run` from a function that makes each input."""
        inputs = {node: partial(array, path) for path, node in self.inputs.items()}
        return inputs | {node: cotangents[path].copy for path, node in self.cotangents.items()}

    def descendants(self, roots: Iterable[Node]) -> set[Node]:
        """The roots, and every node that depends on one."""
        found = set(roots)
        for step in self.steps:
            if not found.isdisjoint(step.inputs):
                found.update(step.outputs)
        return found

    def ancestors(self, results: Iterable[Node]) -> set[Node]:
        """The results, and every node that one depends on."""
        found = set(results)
        for step in reversed(self.steps):
            if not found.isdisjoint(step.outputs):
                found.update(step.inputs)
        return found

    def choices(self, weights: Iterable[Node]) -> set[Node]:
        """The indices that are chosen by values which depend on these weights, and are then used."""
        learned, used = self.descendants(weights), {n for step in self.steps for n in step.inputs}
        steps = (step for step in self.steps if step.name in _CHOICES)
        return {n for step in steps for n in step.outputs[_CHOICES[step.name] :]} & learned & used

    def run(self, given: Mapping[Node, Callable[[], Any]]) -> Iterator[tuple[Node, Any]]:
        """Yield each step's results. An input is made at its first use, and freed after its last."""
        last_use = {node: step for step in self.steps for node in step.inputs}
        values = dict(self.constants)
        for step in self.steps:
            values |= {node: given[node]() for node in step.inputs if node not in values}
            results = step.compute(*(values[node] for node in step.inputs))
            for node in step.inputs:
                if last_use[node] is step:
                    values.pop(node, None)
            for node, value in zip(step.outputs, results, strict=True):
                if node in last_use:
                    values[node] = value
                yield node, value
