"""The interface that the harness needs from a framework."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from parity._core.accept import aligned, is_ignored
from parity._core.arrays import Array, Precision, is_array, is_float8, is_inexact, to_numpy
from parity._core.inputs import Inputs, Sparsity
from parity._core.program import Program, UntraceableError
from parity._core.pytrees import LAYERS, OUTPUT, KeyPath, leaves
from parity._core.rounding import RoundedConstant, Rounding

Framework = Literal["torch", "jax", "numpy"]

# Given the floating outputs, one set of cotangents for each backward pass.
Cotangents = Callable[[Mapping[KeyPath, Array]], list[dict[KeyPath, Array]]]


class Mode(NamedTuple):
    """How a side's code is altered for one evaluation. By default it runs unchanged."""

    widen: Precision | None = None  # every narrower floating dtype becomes this one
    perturb: Callable[[Array], Array] | None = None  # applied to each constant
    is_own_call: bool = False  # nothing is compiled that the code does not compile itself
    widens_float8: bool = False  # by default a cast to 8 bits is the function's purpose
    keeps: Callable[[str], bool] | None = None  # whether a line still rounds to 16 bits, if widened


UNCHANGED = Mode()  # test for it with `is`, since NumPy's float64 equals None
OWN_CALL = Mode(is_own_call=True)


class Evaluation(NamedTuple):
    """Outputs, and each variable's gradients with one leading row for each cotangent.

    Complex gradients follow torch's convention: the direction of steepest ascent.
    """

    outputs: dict[KeyPath, Array]
    gradients: dict[KeyPath, Array]


@dataclass
class Inspection:
    """What the operations of a forward and a backward pass reveal about their precision.

    Attributes:
        is_narrow: Whether something has a lower precision than the inputs, so widening may matter.
        roundings: The operations that round to such a precision.
        constants: The constants that were rounded beforehand.
        opaque: A description of a part that cannot be inspected, such as a callback, or "".
        widening_error: Why the code could not be widened, or "".
        lacks_hook: Whether this version of the framework cannot widen any function.
        failed: Whether the inspection raised, perhaps because the code does.
        is_compiled: Whether part is compiled. That part runs eagerly when inspected or widened.
        iterates: Whether a loop runs until a condition on floating values is met.
        non_differentiable: The outputs that the code marks as non-differentiable.
        detached: The floating outputs from which no gradient flows, marked or not.
        kernels: The names of the kernels that were interpreted.
        loops: The most iterations of each loop in a Triton kernel, by its location.
        exports_memory: Whether it hands a tensor's address to code that cannot know the dtype.
        has_own_backward: Whether part of its backward pass is written by hand.
        written: The inputs that its forward pass changes.
        overwritten: Describes the inputs and upstream gradients that its backward pass changes.
        evaluation: The results, if the inspection had to run the code.
    """

    is_narrow: bool = False
    roundings: list[Rounding] = field(default_factory=list)
    constants: list[RoundedConstant] = field(default_factory=list)
    opaque: str = ""
    widening_error: str = ""
    lacks_hook: bool = False
    failed: bool = False
    is_compiled: bool = False
    iterates: bool = False
    non_differentiable: frozenset[KeyPath] = frozenset()
    detached: frozenset[KeyPath] = frozenset()
    kernels: dict[str, None] = field(default_factory=dict)
    loops: Counter[str] = field(default_factory=Counter)
    exports_memory: bool = False
    has_own_backward: bool = False
    written: list[KeyPath] = field(default_factory=list)
    overwritten: list[str] = field(default_factory=list)
    evaluation: Evaluation | None = None


@dataclass
class Side(ABC):
    """One function in one framework.

    Attributes:
        ignore: The names of outputs to drop.
        only_at: Where the outputs count. They are 0 elsewhere, and get no cotangent there.
        non_differentiable: The outputs that get no cotangent.
        tables: The constants that the function may use, by name.
        contiguous: Whether to make every input and upstream gradient contiguous.
        may_widen: If False, the code always runs as it is written.
        widens_float8: Whether 8-bit floats count as a loss of precision, and not as its purpose.
        has_backward: If False, no backward pass is run.
        has_run: Whether the function has run in its usual dtypes, which fills any cache in it.
        records: Whether `fn(..., records=True)` returns its layers' activations too, under `LAYERS`.
        output_names: The names of all outputs so far, including the dropped ones.
        output_dtypes: The name of each output's dtype in the first run.
    """

    framework: ClassVar[Framework]

    fn: Callable[..., Any]
    name: str
    ignore: Sequence[str] = ()
    only_at: Array | None = None
    non_differentiable: frozenset[KeyPath] = frozenset()
    tables: Mapping[str, Any] = field(default_factory=dict)
    contiguous: bool = False
    may_widen: bool = True
    widens_float8: bool = False
    has_backward: bool = True
    has_run: bool = False
    records: bool = False
    output_names: dict[str, None] = field(default_factory=dict)
    output_dtypes: dict[KeyPath, str] = field(default_factory=dict)

    @abstractmethod
    def evaluate(
        self, inputs: Inputs, cotangents: Cotangents | None = None, mode: Mode = UNCHANGED
    ) -> Evaluation:
        """Call the function once, with the framework's defaults set to suit the inputs' dtypes."""

    @abstractmethod
    def inspect(self, inputs: Inputs, cotangents: Cotangents | None, mode: Mode) -> Inspection:
        """Inspect every operation that `evaluate` would run with these arguments."""

    def warm_up(self, inputs: Inputs, cotangents: Cotangents | None = None) -> Evaluation | None:
        """Let the function fill any cache in its usual dtypes. It raises if the function does.

        Returns the results, if it has to compute any.
        """
        return self.evaluate(inputs, cotangents)

    def program(
        self,
        inputs: Inputs,
        mode: Mode,
        cotangents: Mapping[KeyPath, Array] | None = None,
        scope: Callable[[], Any] = lambda: None,
    ) -> Program:
        """The operations of a forward pass and, given `cotangents`, of a backward pass too.

        Where the framework runs them one by one, each is labelled with what `scope` then returns.
        """
        raise UntraceableError(f"{self.framework} code cannot be traced")

    def masked(self, output: Array) -> Array:
        mask = None if self.only_at is None else aligned(self.only_at, output.shape)
        return output if mask is None else np.where(mask, output, np.zeros((), output.dtype))

    def reads_out_of_bounds(self, inputs: Inputs, mode: Mode) -> bool:
        """Whether it indexes past an array's end, in a framework that does not raise for that."""
        return False

    def accelerator(self) -> str:
        """The name of the device that it runs on, or "" for a CPU."""
        return ""

    def on_device_and_host(self) -> tuple["Side", "Side"] | None:
        """If float64 forces it off its device: itself, unchanged, on the device and on the CPU."""
        return None

    def eager(self) -> "Side":
        """The same side, with compiled code run eagerly."""
        return self

    def for_float64(self) -> "Side | None":
        """If it takes another path for float64 inputs than the one that was judged: that path."""
        return None

    def with_compiled_kernels(self) -> "Side | None":
        """The same side with its kernels compiled, if its device can run them."""
        return None

    def _sparse(self, array: Any, layout: Sparsity) -> Any:
        """An input that was given as a sparse tensor. Only its stored elements can vary."""
        return array * layout.mask

    def _results(
        self,
        fn: Callable[..., Any],
        inputs: Inputs,
        arrays: Mapping[KeyPath, Any],
        *,
        layers: bool = False,
    ) -> dict[KeyPath, Any]:
        """Call `fn` on `arrays`. With `layers`, a pass without gradients records the activations."""
        options = {"records": True} if layers and self.records and not inputs.variables else {}
        sparse = {
            path: self._sparse(arrays[path], layout)
            for path, layout in inputs.sparsity.items()
            if layout.mask.shape == inputs.stored[path].shape
        }
        found = leaves(fn(*inputs.arguments({**arrays, **sparse}), **options), OUTPUT)
        self.output_names.update(dict.fromkeys(p.name for p in found if not is_layer(p)))
        kept = {path: x for path, x in found.items() if not is_ignored(path.name, self.ignore)}
        if not self.has_run:
            typed = {path: str(x.dtype) for path, x in kept.items() if hasattr(x, "dtype")}
            self.output_dtypes = {path: name.removeprefix("torch.") for path, name in typed.items()}
        return kept


class DifferentiableSide(Side):
    @abstractmethod
    def pullback(
        self, inputs: Inputs, arrays: Mapping[KeyPath, Any], cotangent: Mapping[KeyPath, Any]
    ) -> dict[KeyPath, Any]:
        """The variables' gradients, as differentiable arrays of the framework."""

    @abstractmethod
    def pushforward(
        self, inputs: Inputs, tangents: Mapping[KeyPath, Array], mode: Mode
    ) -> dict[KeyPath, Array]:
        """The floating outputs' tangents, by forward-mode differentiation."""

    def _draw(
        self, outputs: Mapping[KeyPath, Array], cotangents: Cotangents
    ) -> list[dict[KeyPath, Array]]:
        return cotangents(differentiable(outputs, self))


def is_layer(path: KeyPath) -> bool:
    return path.keys[:1] == (LAYERS,)


def differentiable(outputs: Mapping[KeyPath, Array], side: Side) -> dict[KeyPath, Array]:
    return {p: a for p, a in outputs.items() if is_inexact(a) and p not in side.non_differentiable}


def export_outputs(outputs: Mapping[KeyPath, Any]) -> dict[KeyPath, Array]:
    for path, leaf in outputs.items():
        if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
            raise TypeError(
                f"{path.name} is a {type(leaf).__name__}; return arrays or numbers, "
                "in tuples, lists, dicts, dataclasses or registered pytrees"
            )
    arrays = {path: to_numpy(leaf) for path, leaf in outputs.items()}
    return {p: x.astype(np.float32) if is_float8(x.dtype) else x for p, x in arrays.items()}


def stack_passes(passes: list[dict[KeyPath, Array]]) -> dict[KeyPath, Array]:
    if len(passes) == 1:  # the case of a large model, where a copy is expensive
        return {path: gradient[None] for path, gradient in passes[0].items()}
    return {path: np.stack([one.pop(path) for one in passes]) for path in list(passes[0])}
