"""Unrolls a jaxpr into a `Program`, through `jit`, `remat`, custom derivatives, loops and branches.

The body of a `shard_map` is unrolled once for each device.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from parity._backends.jax_meshes import COLLECTIVES, REDUCTIONS, Devices
from parity._backends.jax_primitives import kind_of, numpy_function, on_host
from parity._core.kernels import GRID
from parity._core.program import Frame, Kind, Node, Program, Source, UntraceableError
from parity._core.sources import extend_source
from parity._frameworks.jax_internals import frames_of, pallas_as_jaxpr

_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call"}
_LAUNCH = "pallas_call"  # marks the way to a kernel's outermost loop, which is over its grid

Value = Node | tuple[Node, ...]  # one node for all devices, or one for each


class Unroller:
    """Adds a jaxpr's steps to `program`. Only the conditions of loops and branches are evaluated.

    Args:
        given: For each input node, a function that returns its value.
    """

    def __init__(self, program: Program, given: Mapping[Node, Callable[[], Any]]) -> None:
        self._program, self._given = program, given
        self._x64 = jax.numpy.result_type(float) == np.float64
        self._known: dict[Node, Any] = {}
        self._producers: dict[Node, int] = {}
        self._equations: dict[int, tuple[Any, list[Frame]]] = {}
        self._devices = Devices((), ())

    def call(self, closed: Any, args: Sequence[Value], source: Source) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = [self._program.constant(on_host(x)) for x in getattr(closed, "consts", ())]
        nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

        def read(variable: Any) -> Value:
            if isinstance(variable, Literal):
                aval: Any = variable.aval
                return self._program.constant(on_host(variable.val, aval.dtype))
            return nodes[variable]

        for equation in jaxpr.eqns:
            if equation.outvars:
                here = extend_source(source, self._frames(equation))
                results = self._equation(equation, list(map(read, equation.invars)), here)
                nodes.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, args: list[Value], source: Source) -> Sequence[Value]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            body = params.get("jaxpr") or params.get("call_jaxpr")
            return self.call(body or next(jaxprs_in_params(params)), args, source)
        if name == "scan" and params["length"]:
            return self._scan(equation, args, source)
        if name == "while":
            return self._while(params, args, source)
        if name == "pallas_call":
            return self.call(pallas_as_jaxpr(equation), args, _in_loop(source, _LAUNCH, 0))
        if name == "cond":
            return self.call(params["branches"][int(self._value(args[0]))], args[1:], source)
        if name == "shard_map":
            return self._shard_map(equation, args, source)
        if name in COLLECTIVES:
            return [self._collective(equation, x, source) for x in args or [()]]
        shapes = [variable.aval.shape for variable in equation.outvars]
        compute = numpy_function(equation, self._x64)
        return self._add(name, kind_of(name), compute, args, shapes, source)

    def _add(
        self,
        name: str,
        kind: Kind,
        compute: Callable[..., Sequence[Any]],
        args: Sequence[Value],
        shapes: Sequence[tuple[int, ...]],
        source: Source,
    ) -> Sequence[Value]:
        add = partial(self._program.add, name, kind, compute, shapes=shapes, source=source)
        if not any(isinstance(arg, tuple) for arg in args):
            return add(args)  # type: ignore[arg-type]
        return list(zip(*map(add, zip(*map(self._on_each, args), strict=True)), strict=True))

    def _on_each(self, value: Value) -> tuple[Node, ...]:
        return value if isinstance(value, tuple) else (value,) * self._devices.total

    def _shape(self, value: Value) -> tuple[int, ...]:
        return self._program.shapes[self._on_each(value)[0]]

    def _shard_map(self, equation: Any, args: list[Value], source: Source) -> list[Value]:
        params, add, outer = equation.params, self._program.add, self._devices
        if outer.names:
            raise UntraceableError("it calls a shard_map inside another")
        devices = self._devices = Devices.of(params)
        for at, (spec, x) in enumerate(
            zip(params["in_specs"], params["jaxpr"].invars, strict=True)
        ):
            if (shape := x.aval.shape) != self._shape(args[at]):
                split, whole = partial(devices.shards, spec, shape), self._on_each(args[at])[:1]
                args[at] = add("split", "view", split, whole, [shape] * devices.total, Source())
        results = self.call(params["jaxpr"], args, source)
        for at, (spec, x) in enumerate(zip(params["out_specs"], equation.outvars, strict=True)):
            shards, shape = self._on_each(results[at]), x.aval.shape
            if shape != self._shape(shards):
                join = partial(devices.joined, spec, shape)
                shards = add("concatenate", "move", join, shards, [shape], Source())
            results[at] = shards[0]
        self._devices = outer
        return results

    def _collective(self, equation: Any, operand: Value, source: Source) -> Value:
        name, devices, shape = (
            equation.primitive.name,
            self._devices,
            equation.outvars[0].aval.shape,
        )
        if devices.total == 1 and operand != () and shape == self._shape(operand):
            return operand
        compute = partial(devices.collective, equation, self._x64)
        kind: Kind = "arithmetic" if name in REDUCTIONS else "move"
        shapes = [shape] * devices.total
        return self._program.add(name, kind, compute, self._on_each(operand), shapes, source)

    def _scan(self, equation: Any, args: list[Value], source: Source) -> list[Value]:
        params, add, shape = equation.params, self._add, self._shape
        body = params["jaxpr"]
        # A scanned array has one more axis outside the body than inside.
        fixed = sum(len(shape(x)) == a.ndim for x, a in zip(args, body.in_avals, strict=True))
        ends = zip(equation.outvars, body.out_avals, strict=True)
        carried = sum(variable.aval.ndim == aval.ndim for variable, aval in ends)
        consts, carry, stacks = args[: fixed - carried], args[fixed - carried : fixed], args[fixed:]
        rows = {}
        for index in range(params["length"])[:: -1 if params["reverse"] else 1]:
            take, inside = partial(_row, index), _in_loop(source, "scan", index)
            slices = [add("slice", "view", take, [x], [shape(x)[1:]], Source())[0] for x in stacks]
            results = self.call(body, [*consts, *carry, *slices], inside)
            carry, rows[index] = results[:carried], results[carried:]
        columns = zip(*(rows[index] for index in sorted(rows)), strict=True)
        return carry + [
            add("stack", "move", _stack, column, [variable.aval.shape], Source())[0]
            for column, variable in zip(columns, equation.outvars[carried:], strict=True)
        ]

    def _while(self, params: Mapping[str, Any], args: list[Value], source: Source) -> list[Value]:
        tested, used = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = args[used:]
        for index in itertools.count():
            inside = _in_loop(source, "while_loop", index)
            (continues,) = self.call(params["cond_jaxpr"], [*args[:tested], *carry], inside)
            if not self._value(continues):
                break
            carry = self.call(params["body_jaxpr"], [*args[tested:used], *carry], inside)
        return carry

    def _value(self, condition: Value) -> Any:
        first, *others = map(self._evaluated, set(self._on_each(condition)))
        if any(other != first for other in others):
            raise UntraceableError("its devices take different branches")
        return first

    def _evaluated(self, wanted: Node) -> Any:
        steps, known = self._program.steps, self._known
        for index in range(next(reversed(self._producers.values()), -1) + 1, len(steps)):
            self._producers.update(dict.fromkeys(steps[index].outputs, index))
        needed, pending = set(), [wanted]
        while pending:
            if (node := pending.pop()) in known:
                continue
            if node in self._program.constants:
                known[node] = self._program.constants[node]
            elif node in self._given:
                known[node] = self._given[node]()
            elif self._producers[node] not in needed:
                needed.add(self._producers[node])
                pending += steps[self._producers[node]].inputs
        for step in (steps[index] for index in sorted(needed)):
            results = step.compute(*(known[node] for node in step.inputs))
            known.update(zip(step.outputs, results, strict=True))
        return known[wanted]

    def _frames(self, equation: Any) -> list[Frame]:
        if id(equation) not in self._equations:
            frames = [Frame(f.file_name, f.line_num, f.function_name) for f in frames_of(equation)]
            self._equations[id(equation)] = equation, frames
        return self._equations[id(equation)][1]


def _in_loop(source: Source, loop: str, index: int) -> Source:
    if source.stack[-1:] == (Frame("", 0, _LAUNCH),):
        return source._replace(stack=(*source.stack[:-1], Frame("", index, GRID)))
    return source._replace(stack=(*source.stack, Frame("", index, loop)))


def _row(index: int, stacked: Any) -> list[Any]:
    return [stacked[index, ...]]


def _stack(*rows: Any) -> list[Any]:
    return [np.stack(rows) if isinstance(rows[0], np.ndarray) else jax.numpy.stack(rows)]
