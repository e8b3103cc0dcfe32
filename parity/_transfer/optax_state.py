"""Reads, probes and writes the state of an optax transformation, an `nnx.Optimizer` or a `TrainState`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from parity._core.arrays import FLOAT64, Array, to_numpy
from parity._frameworks.jax_internals import widening
from parity._models.flax_models import is_variable, unboxed
from parity._models.model import Model
from parity._models.pytree_models import cast_and_shard_like, to_dotted_name
from parity._transfer.optimizer_state import SUPPORTED, Position, Trial
from parity._transfer.schedules import until_zero
from twinspec.optim import plain_name

# These fields hold no gradient history, so the target keeps its own values.
_KEPT_FIELDS = ("hyperparams", "notfinite_count", "last_finite", "total_notfinite", "found_nan")


class _Role(NamedTuple):
    """What a leaf of the state holds, and which parameters it belongs to."""

    kind: Literal["moment", "count", "steps", "kept"]
    names: tuple[str, ...] = ()
    order: int = 0  # of a moment: 0 for the first, 1 for the second


class OptaxState:
    """The `OptimizerState` of optax. Trials run under `jit` on broadcast scalars, to save memory."""

    is_endless = is_predictable = True
    lacks_scheduler = False
    longest_setting = 0

    def __init__(self, given: Any, model: Model, argument: str) -> None:
        self._given, self._model, self._argument = given, model, argument
        self._is_nnx, self._is_pair = (
            isinstance(given, nnx.Optimizer),
            isinstance(given, tuple | list),
        )
        self._tx, state = given if self._is_pair else (given.tx, given.opt_state)
        state = unboxed(state) if self._is_nnx else state
        self._names = {plain_name(n): n for n in model.arrays} | {n: n for n in model.arrays}
        self._leaves, self._structure = jax.tree.flatten(state)
        self._moment_trees: list[Any] = []
        self._roles = list(self._roles_in(state, "", "the state"))
        self._params = self._parameter_tree()
        self.name = "the optax optimizer"
        self.moments: dict[str, list[Any]] = {name: [] for name in self._names_in(self._params)}
        counts: dict[str, int] = {}
        steps, self.tolerance = [], 1e-6
        for (kind, names, order), leaf in zip(self._roles, self._leaves, strict=True):
            if kind == "moment":
                if len(self.moments[names[0]]) != order:
                    raise ValueError(
                        f"{argument} keeps two kinds of moment for {names[0]}; {SUPPORTED}"
                    )
                self.moments[names[0]].append(leaf)
            elif kind == "count":
                counts |= dict.fromkeys(names, int(leaf))
            elif kind == "steps":
                steps.append(int(leaf))
            elif jnp.issubdtype(leaf.dtype, jnp.floating) and not leaf.ndim and 0 < float(leaf) < 1:
                # A beta that is held in float32 leaves 1 - beta with fewer digits.
                rounding = float(jnp.finfo(leaf.dtype).eps) / (1 - float(leaf))
                self.tolerance = max(self.tolerance, rounding)
        self._is_scheduled = bool(steps)
        known = steps or (counts.values() if self._is_pair else [int(_step_of(given))])
        self.position = Position(max(known, default=None), counts)

    def curve(self, position: Position, steps: int, *, stops_at_end: bool) -> Array:
        """The size of one fixed update, in which only the schedules' counts advance."""
        if not self._is_scheduled:
            return np.ones(steps + 1)

        def ones_like(array: Any) -> jax.Array:
            return jnp.ones([1] * array.ndim)

        def size(step: jax.Array) -> jax.Array:
            ones = jax.tree.map(ones_like, self._params)
            leaves = [
                ones_like(leaf)
                if role.kind == "moment"
                else step.astype(leaf.dtype)
                if role.kind == "steps"
                else _counter(role, leaf, position)
                for role, leaf in zip(self._roles, self._leaves, strict=True)
            ]
            updates, _ = self._tx.update(ones, jax.tree.unflatten(self._structure, leaves), ones)
            return jnp.abs(jnp.array([x.sum() for x in jax.tree.leaves(updates)])).sum()

        with jax.enable_x64(True), widening(FLOAT64):
            at = np.arange(steps + 1) + (position.steps or 0)
            sizes = np.asarray(jax.lax.map(size, at, batch_size=4096))
        return until_zero(sizes) if stops_at_end else sizes

    def frozen(self, position: Position) -> set[str]:
        return set()

    def next_steps(self, trials: Sequence[Trial]) -> list[dict[str, list[float]]]:
        names, shapes = list(self.moments), [x.shape for x in jax.tree.leaves(self._params)]
        rows = {name: row for row, name in enumerate(names)}
        pairs = list(zip(self._roles, self._leaves, strict=True))
        moments = [(index, role) for index, (role, _) in enumerate(pairs) if role.kind == "moment"]

        def step(table: jax.Array, leaves: list[Any]) -> list[jax.Array]:
            weights, gradients = (
                jax.tree.unflatten(
                    jax.tree.structure(self._params),
                    [jnp.full(shape, table[row, column]) for row, shape in enumerate(shapes)],
                )
                for column in (0, 1)
            )
            for index, role in moments:
                row = rows[role.names[0]]
                leaves[index] = jnp.full(shapes[row], table[row, 2 + role.order])
            updates, state = self._tx.update(
                gradients, jax.tree.unflatten(self._structure, leaves), weights
            )
            after = jax.tree.leaves(state)
            found = [*jax.tree.leaves(updates), *(after[index] for index, _ in moments)]
            return [x[(0,) * x.ndim] if x.size else jnp.zeros(()) for x in found]

        owners = [*names, *(role.names[0] for _, role in moments)]
        results, compiled = [], jax.jit(step)
        with jax.enable_x64(True), widening(FLOAT64):
            for position, probe in trials:
                others = [
                    None if r.kind == "moment" else _counter(r, x, position) for r, x in pairs
                ]
                results.append({name: list[float]() for name in names})
                values = compiled(np.array([probe[name] for name in names]), others)
                for name, value in zip(owners, values, strict=True):
                    results[-1][name].append(float(value))
        return results

    def write(self, position: Position, moments: Mapping[str, Sequence[Array]]) -> Any:
        leaves = [
            cast_and_shard_like(leaf, _moment(moments[role.names[0]], role, leaf))
            if role.kind == "moment"
            else cast_and_shard_like(leaf, _counter(role, leaf, position))
            for role, leaf in zip(self._roles, self._leaves, strict=True)
        ]
        if self._is_pair:
            return self._tx, jax.tree.unflatten(self._structure, leaves)
        if not self._is_nnx:  # linen's `TrainState`
            step = self._given.step if position.steps is None else position.steps
            return self._given.replace(
                opt_state=jax.tree.unflatten(self._structure, leaves), step=step
            )
        boxes = jax.tree.leaves(self._given.opt_state, is_variable)
        variables = [box for box in boxes if jax.tree.leaves(box)]  # a masked one holds no array
        for variable, leaf in zip(variables, leaves, strict=True):
            variable.set_value(leaf)
        if position.steps is not None:
            self._given.step.set_value(cast_and_shard_like(self._given.step[...], position.steps))
        return self._given

    def _roles_in(self, node: Any, key: str, owner: str) -> Iterator[_Role]:
        """Yield the role of each leaf, in order. `key` is the node's name in its parent."""
        if isinstance(node, optax.ScaleByAdamState | optax.TraceState):
            self._moment_trees.append(node[-1])
            names = self._names_in(node[-1], key)
            is_adam = isinstance(node, optax.ScaleByAdamState)
            yield from [_Role("count", tuple(names))] if is_adam else []
            yield from (_Role("moment", (n,), order) for order in range(1 + is_adam) for n in names)
        elif key in _KEPT_FIELDS:
            yield from (_Role("kept") for _ in jax.tree.leaves(node))
        elif not jax.tree_util.all_leaves([node]):
            owner = type(node).__name__ if hasattr(node, "_fields") else owner
            for path, child in jax.tree.leaves_with_path(node, lambda x: x is not node):
                yield from self._roles_in(child, to_dotted_name(path), owner)
        elif key in ("count", "step") and not np.ndim(node):
            yield _Role("steps")
        else:
            raise ValueError(f"{self._argument} keeps {key!r} in a {owner}; {SUPPORTED}")

    def _names_in(self, tree: Any, key: str = "") -> list[str]:
        """Return the model's name for each leaf. A bare array, as in `slab_adamw`, is named by `key`."""
        names = []
        for path, leaf in jax.tree.leaves_with_path(tree):
            dotted_name = to_dotted_name(path)
            dotted_name = dotted_name if dotted_name or dotted_name in self._names else key
            name = self._names.get(dotted_name, self._names.get(plain_name(dotted_name)))
            if name is None or self._model.arrays[name].shape != leaf.shape:
                raise ValueError(
                    f"{self._argument} holds an array {dotted_name!r} of shape {list(leaf.shape)} that "
                    "is not its model's"
                )
            names.append(name)
        return names

    def _parameter_tree(self) -> Any:
        """Return the pytree of parameters that the state was initialized for."""
        if self._is_nnx:
            return unboxed(nnx.filter_state(self._model.parameter_trees()[-1], self._given.wrt))
        for tree in *self._model.parameter_trees(), *self._moment_trees:
            with suppress(Exception):  # a mask or label of another structure
                structure: Any = jax.tree.structure(jax.eval_shape(self._tx.init, tree))
                if structure == self._structure:
                    return tree
        raise ValueError(
            f"the state in {self._argument} is not what its init gives for the model's parameters; "
            "pass (tx, state), and the model as (apply, params) if params has a form of its own"
        )


def _step_of(holder: Any) -> Any:
    return holder.step[...] if isinstance(holder, nnx.Optimizer) else holder.step


def _moment(moments: Sequence[Array], role: _Role, leaf: jax.Array) -> Array:
    return moments[role.order] if moments else np.zeros(leaf.shape, leaf.dtype)


def _counter(role: _Role, leaf: jax.Array, position: Position) -> Array:
    """Return a leaf's value at `position`. A shared count is the largest, which the trials then check."""
    if role.kind == "count":
        return np.array(max((position.counts.get(n, 0) for n in role.names), default=0), leaf.dtype)
    if role.kind == "steps" and position.steps is not None:
        return np.array(position.steps, leaf.dtype)
    return to_numpy(leaf)
