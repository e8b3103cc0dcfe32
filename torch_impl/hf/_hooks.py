"""Changes to a model that last for one call."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn


class Hooks(ExitStack):
    """Hooks that fire in this thread alone, and are removed when the block ends."""

    def before(self, module: nn.Module, hook: Callable[[Any, dict[str, Any]], Any]) -> None:
        """`hook(args, kwargs)` may return another such pair."""
        self.enter_context(module.register_forward_pre_hook(_local(hook), with_kwargs=True))

    def after(self, module: nn.Module, hook: Callable[[Any, Any], Any]) -> None:
        """`hook(args, output)` may return another output."""
        self.enter_context(module.register_forward_hook(_local(hook)))

    def keep_activations(self, layer: Any) -> None:
        """A checkpointed layer would be recomputed after its hooks are gone."""
        if getattr(layer, "gradient_checkpointing", False):
            self.callback(setattr, layer, "gradient_checkpointing", True)
            layer.gradient_checkpointing = False


def _local(hook: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda _, *values: hook(*values) if threading.get_ident() == thread else None
