"""Temporary forward hooks."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn


class Hooks(ExitStack):
    """A context manager for hooks that fire only in this thread, and are removed on exit."""

    def before(self, module: nn.Module, hook: Callable[[Any, dict[str, Any]], Any]) -> None:
        """Adds a forward pre-hook. `hook(args, kwargs)` may return a replacement for that pair."""
        self.enter_context(
            module.register_forward_pre_hook(_in_this_thread(hook), with_kwargs=True)
        )

    def after(self, module: nn.Module, hook: Callable[[Any, Any], Any]) -> None:
        """Adds a forward hook. `hook(args, output)` may return a replacement for the output."""
        self.enter_context(module.register_forward_hook(_in_this_thread(hook)))

    def disable_checkpointing(self, layer: Any) -> None:
        """Lasts until exit. A checkpointed layer would be recomputed after its hooks are gone."""
        if getattr(layer, "gradient_checkpointing", False):
            self.callback(setattr, layer, "gradient_checkpointing", True)
            layer.gradient_checkpointing = False


def _in_this_thread(hook: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda _, *values: hook(*values) if threading.get_ident() == thread else None
