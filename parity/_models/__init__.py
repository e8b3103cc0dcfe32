"""Models of each framework as functions of their weights, and the pairing of those weights."""

from typing import Any, Literal

from parity._core.side import Framework
from parity._models.model import Call, Model

Layout = Literal["auto", "same", "channels_last"]


def framework_of(model: Any) -> Framework | None:
    """None for anything but a model. Imports no framework."""
    module = model[0] if isinstance(model, tuple | list) and model else model
    bases = {f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in type(module).__mro__}
    if "torch.Module" in bases and module is model:
        return "torch"
    return "jax" if "flax.Module" in bases else None


def load_model(model: Any, call: Call = None, train: bool | None = False) -> Model:
    framework = framework_of(model)
    if framework == "torch":
        from parity._models.torch_model import TorchModel

        return TorchModel(model, call, train)
    if framework == "jax":
        from parity._models.flax_models import load_flax

        return load_flax(model, call, train)
    raise TypeError(
        f"a {type(model).__name__} is no model; pass a torch.nn.Module, an nnx.Module, or a linen "
        "module with its variables, as module.bind(variables) or (module, variables)"
    )
