"""Runs the source of a `triton.jit` function as Python, with the meaning that the compiler gives it."""

import ast
import builtins
import functools
import inspect
import operator
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any
from unittest.mock import patch

import numpy as np
import scipy.special
import triton
import triton.language as tl

from parity._backends.triton_builder import Builder, Value
from parity._core.kernels import UninterpretableError
from parity._core.sources import location
from parity._frameworks.triton_internals import (
    SEMANTIC,
    InterpretedFunction,
    TritonSemantic,
    language_run_by,
)

KERNELS = (triton.JITFunction, InterpretedFunction)
HOOKS = "__language__"  # the global name under which a rewritten function finds its `Language`

_REDUCTIONS: dict[str, np.ufunc] = {
    "_sum_combine": np.add,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
}
# The functions of libdevice that NumPy or SciPy has under another name, or not at all.
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "fma": lambda x, y, z: x * y + z,
    "nearbyint": np.rint,
    "llrint": np.rint,
    "lgamma": scipy.special.gammaln,
    "tgamma": scipy.special.gamma,
    "normcdf": scipy.special.ndtr,
    "div": np.divide,
    "rcp": np.reciprocal,
    "mul": np.multiply,
}


class Language(TritonSemantic):  # type: ignore[misc]
    """What the functions and operators in a kernel mean, for one launch.

    Attributes:
        loops: The most iterations of each loop, by its `location`.
    """

    builder: Builder

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.loops = Counter[str]()
        self._functions: dict[Any, Callable[..., Any]] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        own: Any = {"reduce": self._reduce, "associative_scan": self._scan}
        # `x.sum()` and the like are kernels' functions, which Python does not bind to `x`.
        methods: Any = {
            name: self._method(functools.partial(self.call, member))
            for name, member in vars(tl.tensor).items()
            if isinstance(member, KERNELS)
        }
        with ExitStack() as stack:
            stack.enter_context(language_run_by(self))
            # Triton's own interpreter would take our pointers for real addresses, and crash.
            if not isinstance(tl.full([1], 0, tl.int32).handle, Value):
                raise UninterpretableError(
                    f"Triton {triton.__version__} lacks the interpreter's hook"
                )
            stack.enter_context(patch.multiple(tl, **own))
            stack.enter_context(patch.multiple(tl.core, **own))
            methods["T"] = property(lambda x: tl.permute(x, (1, 0)))
            methods["__index__"] = lambda x: int(x.handle.data.item())  # 3.6's fails on a new NumPy
            stack.enter_context(patch.multiple(tl.tensor, **methods))
            for kind in KERNELS:
                stack.enter_context(patch.object(kind, "__call__", self._method(self.call)))
            yield

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Every call in a kernel's source goes through here."""
        if isinstance(fn, KERNELS):
            return self._function(fn.fn)(*args, **kwargs)
        if str(getattr(fn, "__module__", "")).endswith("libdevice"):
            return self._libdevice(fn.__name__, args)
        if fn in (builtins.min, builtins.max) and any(isinstance(x, tl.tensor) for x in args):
            pick = tl.minimum if fn is builtins.min else tl.maximum
            return functools.reduce(pick, args)
        if isinstance(fn, FunctionType) and tl.core.is_builtin(fn):  # it was imported by name
            kwargs[SEMANTIC] = self
        if isinstance(result := fn(*args, **kwargs), range):
            self.loops |= Counter({location(): len(result)})
        return result

    def logical(self, is_and: bool, left: Any, right: Callable[[], Any]) -> Any:
        """`and` or `or`, which work on each element of a tensor."""
        if not isinstance(left, tl.tensor):
            return right() if bool(left) == is_and else left
        combine = self.logical_and if is_and else self.logical_or
        return combine(left, self.to_tensor(right()))

    def atomic_max(self, pointers: Any, values: Any, mask: Any, *_: Any) -> Any:
        return self._atomic_extreme(np.maximum, pointers, values, mask)

    def atomic_min(self, pointers: Any, values: Any, mask: Any, *_: Any) -> Any:
        return self._atomic_extreme(np.minimum, pointers, values, mask)

    def _atomic_extreme(self, combine: np.ufunc, *operands: Any) -> Any:
        """Triton does this on a float's bits, which a widened one does not have."""
        operands = self.atom_red_typechecking_impl(*operands, combine.__name__[:3])
        found = self.builder.atomic(combine, *(x.handle for x in operands))
        return tl.tensor(found, operands[1].type)

    def _function(self, fn: Any) -> Callable[..., Any]:
        if fn not in self._functions:
            cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
            names = fn.__globals__ | {name: cell.cell_contents for name, cell in cells}
            self._functions[fn] = FunctionType(
                _rewritten(fn.__code__), names | {HOOKS: self}, argdefs=fn.__defaults__
            )
        return self._functions[fn]

    @staticmethod
    def _method(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: function(*args, **kwargs)

    def _libdevice(self, name: str, args: Sequence[Any]) -> Any:
        plain = name.removeprefix("fast_").removesuffix("f" * name.startswith("fast_"))
        plain = plain.removesuffix("_rn")
        known = _LIBDEVICE.get(plain) or getattr(np, plain, getattr(scipy.special, plain, None))
        if not (plain in _LIBDEVICE or isinstance(known, np.ufunc)):
            raise UninterpretableError(f"it calls libdevice's {name}")
        operands = self.broadcast_tensors(*map(self.to_tensor, args)) if args[1:] else args
        first = self.to_tensor(operands[0])
        handles = [first.handle, *(x.handle for x in operands[1:])]
        found = self.builder.apply(name, "arithmetic", known, handles, first.dtype)  # type: ignore[arg-type]
        return self._tensor(found, first.shape)

    def _reduce(self, xs: Any, axis: Any, combine_fn: Any, keep_dims: Any = False, **_: Any) -> Any:
        if not isinstance(xs, tuple):
            return self._reduce((xs,), axis, combine_fn, keep_dims)[0]
        shape, axis = xs[0].handle.data.shape, getattr(axis, "value", axis)
        if not xs[0].type.is_block():
            return xs
        if axis is None:
            flat = tuple(self._viewed(x, np.ravel) for x in xs)
            found = self._reduce(flat, 0, combine_fn)
            return [self.splat(x, [1] * len(shape)) for x in found] if keep_dims else found
        if ufunc := _REDUCTIONS.get(combine_fn.fn.__name__):
            whole = functools.partial(ufunc.reduce, axis=axis, keepdims=True)
            name, kind = ("sum", "arithmetic") if ufunc is np.add else (ufunc.__name__[1:], "move")
            total = self.builder.apply(name, kind, whole, [xs[0].handle], xs[0].dtype)  # type: ignore[arg-type]
            xs = (self._tensor(total, total.data.shape),)
        while (size := xs[0].handle.data.shape[axis]) > 1:  # a block's sizes are powers of 2
            halves = [self._taken(xs, np.arange(start, size, 2), axis) for start in (0, 1)]
            xs = self._combined(combine_fn, *halves)
        if keep_dims:
            return xs
        if len(shape) == 1:
            return tuple(tl.tensor(x.handle, x.dtype) for x in xs)
        return tuple(self._viewed(x, operator.methodcaller("squeeze", axis)) for x in xs)

    def _scan(self, xs: Any, axis: Any, combine_fn: Any, reverse: Any = False, **_: Any) -> Any:
        """Each step combines an element with the one at twice the distance (Hillis and Steele)."""
        if not isinstance(xs, tuple):
            return self._scan((xs,), axis, combine_fn, reverse)[0]
        axis, shape = getattr(axis, "value", axis), xs[0].handle.data.shape
        index = np.arange(shape[axis])
        order = index[::-1] if reverse else index
        xs = self._taken(xs, order, axis)
        for distance in 1 << np.arange(len(index).bit_length() - 1):
            earlier = self._taken(xs, np.maximum(index - distance, 0), axis)
            is_done = np.expand_dims(
                index < distance, tuple(range(1, len(shape) - axis % len(shape)))
            )
            keep = functools.partial(np.where, is_done)
            pairs = zip(xs, self._combined(combine_fn, earlier, xs), strict=True)
            handles = [
                self.builder.apply("scan", "move", keep, [a.handle, b.handle], a.dtype)
                for a, b in pairs
            ]
            xs = tuple(self._tensor(handle, shape) for handle in handles)
        return self._taken(xs, order, axis)

    def _combined(
        self, combine_fn: Any, left: Sequence[Any], right: Sequence[Any]
    ) -> tuple[Any, ...]:
        found = self.call(combine_fn, *left, *right)
        return tuple(found) if isinstance(found, tuple | list) else (found,)

    def _taken(self, xs: Sequence[Any], index: Any, axis: int) -> tuple[Any, ...]:
        return tuple(self._viewed(x, operator.methodcaller("take", index, axis)) for x in xs)

    def _viewed(self, x: Any, function: Callable[..., Any]) -> Any:
        handle = self.builder.view("slice", function, x.handle)
        return self._tensor(handle, handle.data.shape)

    def _tensor(self, handle: Any, shape: Sequence[int]) -> Any:
        return self.wrap_tensor(handle, handle.dtype, list(shape))


@functools.lru_cache(1024)
def _rewritten(code: CodeType) -> CodeType:
    lines, first = inspect.getsourcelines(code)
    tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)
    function: Any = tree.body[0]
    function.decorator_list = []
    module = compile(ast.fix_missing_locations(_Rewriter().visit(tree)), code.co_filename, "exec")
    return next(constant for constant in module.co_consts if isinstance(constant, CodeType))


class _Rewriter(ast.NodeTransformer):
    """Sends calls and `and` and `or` to the `Language`, and makes every variable a tensor."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return _hook("call", node, node.func, *node.args, keywords=node.keywords)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        is_and, result = ast.Constant(isinstance(node.op, ast.And)), node.values[0]
        for value in node.values[1:]:
            later = ast.Lambda(ast.arguments([], [], None, [], [], None, []), value)
            result = _hook("logical", node, is_and, result, later)
        return result

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _hook("to_tensor", node, node.value, ast.Constant(False))
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        is_static = "static_range" in ast.unparse(node.iter)
        if isinstance(node.target, ast.Name) and not is_static:
            counter = ast.Assign([node.target], ast.Name(node.target.id, ast.Load()))
            node.body.insert(0, ast.copy_location(counter, node.target))
        return self.generic_visit(node)


def _hook(
    name: str, at: ast.AST, *args: ast.expr, keywords: Sequence[ast.keyword] = ()
) -> ast.Call:
    method = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    call = ast.copy_location(ast.Call(method, list(args), list(keywords)), at)
    # Python gives a method call the line on which its name ends.
    method.lineno = method.end_lineno = call.lineno
    method.col_offset = method.end_col_offset = 0
    return call
