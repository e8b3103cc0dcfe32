"""Changes to a model that last for one call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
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


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _local(hook: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda _, *values: hook(*values) if threading.get_ident() == thread else None
