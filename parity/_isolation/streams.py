"""Undoes the draws that checked code makes from the global random generators.

Restoring a generator would make another thread repeat its own draws. So if there are other threads, this
one gets private generators for NumPy and Python, and torch's is restored only if no other has used it.
"""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np

from parity._frameworks import is_imported


@dataclass
class _TorchStream:
    latest: list[bytes]  # its state when the checked code last returned
    is_used: bool = False  # by the checked code
    is_shared: bool = False  # with another thread


_TORCH: ContextVar[_TorchStream | None] = ContextVar("torch_stream", default=None)


@contextmanager
def restored_streams() -> Iterator[None]:
    """Restore every global generator afterwards, whoever has drawn from it."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        for generator in _torch_generators():
            stack.callback(generator.set_state, generator.get_state())
        yield


@contextmanager
def private_streams() -> Iterator[None]:
    if _TORCH.get():  # inside another check
        yield
        return
    if threading.active_count() == 1:
        with restored_streams():
            yield
        return
    in_python, in_numpy = random.Random(), np.random.RandomState()
    in_python.setstate(random.getstate())
    in_numpy.set_state(np.random.get_state())  # noqa: NPY002
    saved = [(generator, generator.get_state()) for generator in _torch_generators()]
    token = _TORCH.set(stream := _TorchStream(_torch_state()))
    try:
        with _redirected(random, in_python), _redirected(np.random, in_numpy):
            yield
    finally:
        _TORCH.reset(token)
        if stream.is_used and not stream.is_shared and _torch_state() == stream.latest:
            for generator, state in saved:
                generator.set_state(state)


@contextmanager
def running_checked_code(*, watches: bool = False) -> Iterator[None]:
    """Mark code that may draw from torch's generators. With `watches`, find out whether it does."""
    if (stream := _TORCH.get()) is None or not stream.latest:
        yield
        return
    stream.is_shared |= _torch_state() != stream.latest
    with ExitStack() as stack:
        stack.callback(lambda: setattr(stream, "latest", _torch_state()))
        if watches:
            stack.enter_context(_watching(stream))
        yield


@contextmanager
def _watching(stream: _TorchStream) -> Iterator[None]:
    import torch

    from parity._frameworks.torch_internals import TorchDispatchMode

    class Watcher(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            may_draw = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
            before = _torch_state() if may_draw else None
            result = op(*args, **kwargs or {})
            stream.is_used |= may_draw and _torch_state() != before
            return result

    with torch.compiler.set_stance("force_eager"), Watcher():  # type: ignore[no-untyped-call]
        yield


def _redirected(module: Any, private: Any) -> Any:
    """Patch a module of random functions, so that this thread's calls go to `private`."""
    thread = threading.get_ident()

    def redirect(shared: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *a, **k: (own if threading.get_ident() == thread else shared)(*a, **k)

    names = [name for name in module.__all__ if hasattr(private, name)]
    own: Any = {name: redirect(getattr(module, name), getattr(private, name)) for name in names}
    return patch.multiple(module, **own)


def _torch_generators() -> list[Any]:
    if not is_imported("torch"):
        return []
    import torch

    return [torch.default_generator, *torch.cuda.default_generators]


def _torch_state() -> list[bytes]:
    return [generator.get_state().numpy().tobytes() for generator in _torch_generators()]
