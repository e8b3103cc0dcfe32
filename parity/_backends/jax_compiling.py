"""One trace of a JAX function, compiled once and then run on any weights and cotangents.

Called eagerly, JAX compiles every operation apart, which is several times slower. XLA is kept from dropping
any rounding, so the results are those of the eager call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import numpy as np

from parity._backends.jaxprs import (
    constants_in,
    equations,
    longest_chain,
    map_constants,
    with_barriers,
)
from parity._core.arrays import Array
from parity._core.inputs import Inputs
from parity._core.pytrees import KeyPath
from parity._frameworks.jax_internals import compiler_options, without_dead_code

# Optimising an operation takes about as long as running it unoptimised on this many elements, a few times.
_WORTH_OPTIMISING = 1 << 16
# Compiling a fused chain of 3,000 operations takes minutes, or overflows the compiler's stack.
_MAX_CHAIN = 1000


@dataclass
class Traced:
    """A function of some inputs and cotangents, which returns the outputs and then the gradients.

    Attributes:
        arguments: The inputs that it takes.
        fixed: The other inputs, which were constants while it was traced.
        cotangents: The type of each cotangent that it takes after those, by output.
    """

    closed: Any
    arguments: list[KeyPath]
    fixed: dict[KeyPath, Array]
    cotangents: dict[KeyPath, jax.ShapeDtypeStruct]
    outputs: dict[KeyPath, jax.ShapeDtypeStruct]
    variables: tuple[KeyPath, ...]
    _executables: dict[bytes, Any] = field(default_factory=dict)

    def __call__(
        self, args: Sequence[Any], perturb: Callable[[Array], Array] | None = None
    ) -> list[jax.Array]:
        closed = map_constants(self.closed, perturb) if perturb else self.closed
        if not self._is_compilable:
            return list(jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *args))
        # The outermost constants are arguments. Changing any other takes a compilation.
        is_changed = closed.jaxpr is not self.closed.jaxpr
        key = b"".join(x.tobytes() for x in constants_in(closed.jaxpr)) if is_changed else b""
        if key not in self._executables:
            jaxpr = with_barriers(closed.jaxpr)
            run = jax.jit(lambda consts, args: jax.core.eval_jaxpr(jaxpr, consts, *args))
            sizes = [getattr(v.aval, "size", 0) for e in equations(closed.jaxpr) for v in e.outvars]
            # The upper quartile passes over the weights, whose products are library calls in any case.
            optimises = bool(np.quantile([0, *sizes], 0.75) > _WORTH_OPTIMISING)
            options = compiler_options(optimises=optimises)
            self._executables[key] = run.lower(closed.consts, args).compile(options)
        return list(self._executables[key](closed.consts, args))

    def has_constants(self, inputs: Inputs) -> bool:
        return all(np.array_equal(x, inputs.stored[path]) for path, x in self.fixed.items())

    @cached_property
    def _is_compilable(self) -> bool:
        return longest_chain(self.closed.jaxpr) <= _MAX_CHAIN

    @cached_property
    def has_own_jit(self) -> bool:
        """Whether it calls `jit` itself, so that XLA's optimisations are part of how it rounds."""
        calls = (e.params["jaxpr"] for e in self.closed.jaxpr.eqns if e.primitive.name == "jit")
        files = (str(call.jaxpr.debug_info.func_filename) for call in calls)
        return any(not file.startswith(jax.__path__[0]) for file in files)

    def is_same_as(self, other: "Traced") -> bool:
        """Whether two traces of one function agree, as they do unless it keeps state or draws noise."""

        def contents(traced: Traced) -> list[Any]:
            jaxpr, consts = without_dead_code(traced.closed)
            names = [equation.primitive.name for equation in equations(jaxpr)]
            return [np.array(names), *constants_in(jaxpr, consts, floating=False)]

        ours, theirs = contents(self), contents(other)
        return len(ours) == len(theirs) and all(
            a.tobytes() == b.tobytes() for a, b in zip(ours, theirs, strict=True)
        )
