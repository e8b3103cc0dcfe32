"""Every private API of Triton that the harness uses. Each has a test of its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    InterpretedFunction,
    InterpreterBuilder,
    InterpreterOptions,
    TensorHandle,
)

__all__ = [
    "InterpretedFunction",
    "InterpreterBuilder",
    "InterpreterOptions",
    "TensorHandle",
    "TritonSemantic",
]

SEMANTIC = "_semantic"  # the keyword by which a built-in function gets the object that runs it


@contextmanager
def language_run_by(semantic: Any) -> Iterator[None]:
    """Let `triton.language`'s functions and a tensor's operators run at once, through `semantic`."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(interpreter, "interpreter_semantic", semantic))
        # Triton 3.6 makes a new one for each function.
        stack.enter_context(patch.object(interpreter, "TritonSemantic", lambda _: semantic))
        # Its own interpreter also leaves them in place after a kernel, bound to its own arithmetic.
        for owner in tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base:
            for name, member in list(vars(owner).items()):
                if builtin := _wrapped_builtin(member):
                    stack.enter_context(patch.object(owner, name, builtin))
        kernel = SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        stack.callback(interpreter._patch_lang(kernel).restore)
        yield


def _wrapped_builtin(member: Any) -> Any:
    is_wrapper = isinstance(member, FunctionType) and member.__module__ == interpreter.__name__
    return is_wrapper and (member.__kwdefaults__ or {}).get("member")
