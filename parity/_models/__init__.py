"""Wraps the models of each framework as functions of their weights."""

from typing import Any, Literal

from parity._core.side import Framework
from parity._models.model import Call, Model

Layout = Literal["auto", "same", "channels_last"]


def framework_of(model: Any) -> Framework | None:
    """A model's framework, or None for anything that is not a model. It imports no framework."""
    kind = _kind_of(model)
    return None if kind is None else "torch" if kind == "torch" else "jax"


def captures_of(*models: Any) -> list[Any]:
    """The functions of `(apply, params)` pairs, which may close over state. A module is copied."""
    return [model[0] for model in models if _kind_of(model) == "function"]


def load_model(
    model: Any, call: Call = None, train: bool | None = False, *, runs: bool = True
) -> Model:
    """Wrap a model. With `runs=False` its arrays are only read and assigned, and may be sharded."""
    kind = _kind_of(model)
    if kind == "torch":
        from parity._models.torch_model import TorchModel

        return TorchModel(model, call, train, runs=runs)
    if kind == "flax":
        from parity._models.flax_models import load_flax

        return load_flax(model, call, train)
    if kind is None:
        raise TypeError(
            f"a {type(model).__name__} is not a model; pass a torch, nnx or Equinox module, a linen "
            "module with its variables, or (apply, params), which is called as apply(params, *args)"
        )
    from parity._models.pytree_models import EquinoxModel, PytreeModel

    if kind == "equinox":
        return EquinoxModel(model, call, train)
    return PytreeModel(model[0], model[1], call, train)


def _kind_of(model: Any) -> Literal["torch", "flax", "equinox", "function"] | None:
    is_pair = isinstance(model, tuple | list) and len(model) == 2
    kinds = type(model[0] if is_pair else model).__mro__
    bases = {f"{kind.__module__.split('.')[0]}.{kind.__name__}" for kind in kinds}
    if "flax.Module" in bases:
        return "flax"
    if "torch.Module" in bases:
        return None if is_pair else "torch"
    if is_pair:
        return "function" if callable(model[0]) else None
    return "equinox" if "equinox.Module" in bases else None
