"""Records a model in float64, for the search to run one operation at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from parity._core.arrays import FLOAT64, Array
from parity._core.blocks import Blocks
from parity._core.errors import SideError
from parity._core.inputs import Inputs
from parity._core.program import Node, Program, UntraceableError
from parity._core.pytrees import NamedChildren
from parity._core.side import UNCHANGED, Mode
from parity._models.model import Model
from parity._pairing.wiring import is_weight

Prepare = Callable[[tuple[Any, ...]], tuple[Any, ...]]


class Traced(NamedTuple):
    """`routes` are the choices that the run made, in a framework where they may decide its shapes."""

    program: Program
    arguments: dict[Node, Array]
    weights: dict[Node, str]
    blocks: Blocks
    routes: dict[Node, Array]


def traced(
    model: Model, args: NamedChildren, prepare: Prepare, arrays: Mapping[str, Array]
) -> Traced:
    def call(args: NamedChildren, weights: NamedChildren) -> Any:
        return model.run(weights, prepare(tuple(args.values())))[0]

    side = model.side(call)
    inputs = Inputs.of((args, NamedChildren(arrays))).varying(()).at(FLOAT64)
    try:
        program = side.program(inputs, Mode(widen=FLOAT64))
    except Exception as error:
        try:
            program = side.program(inputs, UNCHANGED)
        except Exception:  # unchanged code may only lack float64, so the first error says more
            reason = SideError(side, error).summary
            raise UntraceableError(f"{side.name} raised {reason}") from error
    nodes = program.inputs.items()
    arguments = {node: inputs.array(path) for path, node in nodes if not is_weight(path)}
    weights = {node: path.name for path, node in nodes if is_weight(path)}
    routes = {}
    if model.framework == "torch" and (choices := program.choices(weights)):
        given = {node: partial(inputs.array, path) for path, node in nodes}
        routes = {node: np.array(x) for node, x in program.run(given) if node in choices}
    return Traced(program, arguments, weights, Blocks(program, arguments, weights), routes)
