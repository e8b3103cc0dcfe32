"""Sends each launch of a Triton kernel to the interpreter, for the length of one pass."""

import inspect
import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import Autotuner, TensorWrapper
from triton.tools.tensor_descriptor import TensorDescriptor

from parity._backends.torch_widening import Widening
from parity._backends.triton_builder import FLOATS, Builder, Value, numpy_type
from parity._backends.triton_language import HOOKS, KERNELS, Language
from parity._backends.triton_memory import numpy_dtype
from parity._core.kernels import GRID, OutOfBoundsError, UninterpretableError, place_of
from parity._core.program import Frame
from parity._core.sources import location, user_frame
from parity._frameworks.torch_internals import is_in_backward, without_modes

_NAMES = {np.dtype(kind): name for name, kind in FLOATS.items()} | {np.dtype(bool): "int1"}


@contextmanager
def interpreting(host: Widening) -> Iterator[None]:
    """Another thread's launches are left alone, except those of the threads that autograd starts."""
    thread = threading.get_ident()

    def replace(stack: ExitStack, kind: type, replacement: Any) -> None:
        original = kind.run  # type: ignore[attr-defined]

        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            is_ours = threading.get_ident() == thread or is_in_backward()
            return (replacement if is_ours else original)(kernel, *args, **kwargs)

        stack.enter_context(patch.object(kind, "run", run))

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        if not warmup:
            with without_modes(), np.errstate(all="ignore"):
                _Launch(host, kernel).run(grid, args, kwargs)

    with ExitStack() as stack:
        for kind in KERNELS:
            replace(stack, kind, launch)
        replace(stack, Autotuner, _with_first_config)
        if not torch.cuda.is_available():  # wrappers call these whatever their inputs' device
            stack.enter_context(patch.object(torch.cuda, "device", nullcontext))
            stack.enter_context(patch.object(torch.cuda, "get_device_properties", _Properties))
        yield


class _Properties:
    """What a wrapper may know of the GPU that is not there."""

    multi_processor_count = 3  # so few that a persistent kernel must loop

    def __init__(self, device: Any = None) -> None: ...

    def __getattr__(self, name: str) -> Any:
        raise UninterpretableError(f"it reads the GPU's `{name}`{location()}")


def _with_first_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    """Timing an interpreter would tell nothing, and would stay in the tuner's cache."""
    named = dict(zip(tuner.arg_names, args, strict=False))
    with patch.object(tuner, "nargs", named, create=True):
        config = tuner.prune_configs(kwargs)[0] if len(tuner.configs) > 1 else tuner.configs[0]
    if config.pre_hook is not None:
        config.pre_hook({**named, **kwargs, **config.all_kwargs()})
    return tuner.fn.run(*args, **kwargs, **config.all_kwargs())


class _Launch:
    def __init__(self, host: Widening, kernel: Any) -> None:
        self._host, self._kernel = host, kernel
        caller = user_frame()
        self._caller = [Frame(caller.f_code.co_filename, caller.f_lineno, "")] if caller else []
        self._builder, self._program = Builder(host, self._stack), 0
        self._language = Language(self._builder)

    def run(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        signature, builder = inspect.signature(self._kernel.fn), self._builder
        own = {name: x for name, x in kwargs.items() if name in signature.parameters}
        (bound := signature.bind(*args, **own)).apply_defaults()
        for hook in self._kernel.pre_run_hooks:
            hook(*args, **kwargs)
        sizes = [*map(int, grid(kwargs | bound.arguments) if callable(grid) else grid), 1, 1][:3]
        builder.set_grid_dim(*sizes)
        with self._language.active():
            arguments = [
                x
                if "constexpr" in str(signature.parameters[name].annotation)
                else self._of(name, x)
                for name, x in bound.arguments.items()
            ]
            with self._host.recording_in(builder.memory):
                for self._program, ids in enumerate(itertools.product(*map(range, sizes))):
                    builder.set_grid_idx(*ids)
                    self._run_program(arguments)
        builder.memory.write_back()
        self._host.on_launch(self._kernel.fn.__name__, self._language.loops)

    def _run_program(self, arguments: list[Any]) -> None:
        try:
            self._language.call(self._kernel, *arguments)
        except OutOfBoundsError as error:
            error.is_in_backward = is_in_backward()
            raise
        except UninterpretableError as error:
            calls = inspect.getinnerframes(error.__traceback__, 0)  # type: ignore[arg-type]
            last = [call for call in calls if _is_own(call.frame)][-1]
            where = place_of(Frame(last.filename, last.lineno, ""))
            raise UninterpretableError(
                f"the kernel {last.function} cannot be interpreted, since {error} at {where}"
            ) from error

    def _of(self, name: str, argument: Any) -> Any:
        """An argument as the kernel sees it."""
        if isinstance(argument, tuple):
            items = [self._of(f"{name}[{at}]", item) for at, item in enumerate(argument)]
            return getattr(argument, "_make", tuple)(items)
        if isinstance(argument, TensorDescriptor):
            shape, strides = (self._of(name, tuple(x)) for x in (argument.shape, argument.strides))
            return self._language.make_tensor_descriptor(
                self._of(name, argument.base),
                list(shape),
                [*strides[:-1], tl.constexpr(1)],
                list(map(tl.constexpr, argument.block_shape)),
                argument.padding,
            )
        if isinstance(argument, TensorWrapper | torch.Tensor):
            base = argument if isinstance(argument, torch.Tensor) else argument.base
            tensor, written = self._host.memory_of(base)
            written = written if base is argument else argument.dtype
            element = written if isinstance(written, tl.dtype) else _triton_type(written)
            address = self._builder.memory.add(name, tensor, numpy_type(element).itemsize)
            pointer = triton.language.pointer_type(element)
            return tl.tensor(Value(np.array([address], np.uint64), pointer), pointer)
        return self._language.to_tensor(argument, False)

    def _stack(self) -> list[Frame]:
        """The launch, the program's number, and the kernel's own calls."""
        calls, frame = [], inspect.currentframe()
        while frame is not None and frame.f_code is not _Launch.run.__code__:
            if _is_own(frame):
                calls.append(Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        return [*self._caller, Frame("", self._program, GRID), *calls[::-1]]


def _is_own(frame: Any) -> bool:
    """Whether it runs a kernel's source, other than a function of Triton's such as `tl.sum`."""
    names = frame.f_globals
    return HOOKS in names and not names.get("__name__", "").startswith("triton.language")


def _triton_type(dtype: torch.dtype) -> Any:
    found = numpy_dtype(dtype)
    return tl.dtype(_NAMES.get(found, found.name))
