"""A private copy of a torch module, as a function of its weights."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor, nn

from parity._backends.torch_side import CURRENT_PASS
from parity._backends.torch_tensors import sharded_like, to_torch, writable
from parity._core.arrays import to_numpy
from parity._core.conventions import INPUTS_FIRST_LAYERS, KV_CACHE, RUNNING_STATISTICS
from parity._core.pytrees import OUTPUT, KeyPath, leaves, map_leaves
from parity._frameworks.torch_internals import is_compiled_in_place, is_under_functorch, swapped
from parity._isolation.devices import device_for, keeps_devices
from parity._models.interceptors import Interceptor
from parity._models.model import Call, InputAxis, Model, deterministic_dropout
from parity._models.names import join, parent_name

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_WITH_DROPOUT = (nn.MultiheadAttention, nn.RNNBase)
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_OUTPUTS_FIRST = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, *_RECURRENT)


class TorchModel(Model):
    framework = "torch"

    def __init__(self, module: nn.Module, call: Call, train: bool | None, *, runs: bool) -> None:
        super().__init__(call, train)
        # Every run substitutes its own tensors, so the copy can share these.
        shared = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
        shared |= _computed_members(module)
        if runs and any(hasattr(tensor, "placements") for tensor in module.parameters()):
            raise ValueError(
                "the model is sharded. Pass the whole model to `compare_training`, and shard the copy "
                "that its loop receives"
            )
        self.module = copy.deepcopy(module, shared) if runs else module
        self._original, self.concatenate = module, torch.cat
        self.signature = self.module.forward if call is None else partial(call, None)
        self.layers = dict(self.module.named_modules())
        parameters = dict(self.module.named_parameters())
        self.arrays = parameters | dict(self.module.named_buffers())
        self.parameters = list(parameters)
        self.device = device_for(self.arrays, is_model=True)
        self._devices = {name: str(tensor.device) for name, tensor in self.arrays.items()}
        if not keeps_devices(self._devices.values()):
            self._devices = dict.fromkeys(self.arrays, self.device)
        self.frozen = [name for name, tensor in parameters.items() if not tensor.requires_grad]
        self.statistics = [n for n in self.arrays if n.endswith(RUNNING_STATISTICS)]
        saved = set(map(id, self.module.state_dict(keep_vars=True).values()))
        self.non_persistent = {
            name for name, tensor in self.module.named_buffers() if id(tensor) not in saved
        }
        first_names = {id(tensor): name for name, tensor in self.arrays.items()}
        self.aliases = {n: first_names[id(t)] for n, t in _named_tensors(self.module, recurse=True)}
        # A layer under two names has one slot for each tensor, since swapping twice breaks restoring.
        self._slots = [
            join(path, name)
            for path, layer in self.layers.items()
            for name, _ in _named_tensors(layer, recurse=False)
        ]
        self._dropout_rates = {name: _dropout_rate(layer) for name, layer in self.layers.items()}
        self._hooks = hooks = _Hooks()
        for name, layer in self.layers.items() if runs else ():
            if isinstance(layer, _DROPOUTS):
                layer.forward = partial(hooks.dropout, layer, layer.forward)  # type: ignore[method-assign]
            if name and not isinstance(layer, torch.jit.ScriptModule):
                layer.forward = partial(hooks.call, name, layer.forward)
            if hasattr(layer, "base_model_prefix"):  # a whole model of transformers
                layer.register_forward_hook(hooks.watch_caches, with_kwargs=True)
            if is_compiled_in_place(module.get_submodule(name)):
                layer.compile()  # a deep copy is no longer compiled
                self.notes.append(
                    f"{name or 'The top module'} was compiled in place, so its copy was compiled "
                    "with default options. To keep your options, pass `torch.compile(module, ...)`."
                )

    def run(
        self,
        arrays: Mapping[str, Any],
        args: tuple[Any, ...],
        interceptor: Interceptor | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        if self.train is not None:
            self.module.train(self.train)
        is_float64, on_host, cleanup = CURRENT_PASS.get()
        tensors = dict(arrays)
        for name, own in self.arrays.items():
            device = "cpu" if on_host else self._devices[name]
            if name not in tensors:
                dtype = torch.float64 if is_float64 and own.is_floating_point() else own.dtype
                tensors[name] = own.detach().to(device, copy=True).to(dtype)
            elif str(tensors[name].device) != device:
                tensors[name] = tensors[name].to(device)
        for name, layer in self.layers.items():
            if isinstance(layer, _WITH_DROPOUT):
                layer.dropout = 0.0 if self.replaces_dropout else self._dropout_rates[name] or 0.0
            if (
                getattr(layer, "sparse", False) is True
                and (key := f"{name}.weight".lstrip(".")) in self.aliases
            ):
                tensors[self.aliases[key]] = writable(tensors[self.aliases[key]])
        # They stay in place for the backward pass, in which a checkpoint runs its layers again.
        slots = {slot: tensors[self.aliases[slot]] for slot in self._slots}
        cleanup.enter_context(swapped(self.module, slots))
        cleanup.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)  # the fast path would bypass the submodules
        self._hooks.interceptor, self._hooks.replaces_dropout = interceptor, self.replaces_dropout
        try:
            call = self.module if self._call is None else partial(self._call, self.module)
            output = self._hooks.call("", call, *args)
        finally:
            self._hooks.interceptor = None
        after = {name: attrgetter(name)(self.module) for name in self.buffers if self.train}
        return self._without_caches(output), {
            n: x if x is None else x.detach() for n, x in after.items()
        }

    def _without_caches(self, output: Any) -> Any:
        caches = _caches_in(output)
        if not caches:
            return output
        self.add_note(f"{caches[0].name} is a transformers KV cache, and was not compared.")
        return map_leaves(lambda path, leaf: None if path in caches else leaf, output, OUTPUT)

    def has_unread_cache(self) -> bool:
        return self._hooks.has_made_cache and not self._hooks.has_read_cache

    def dropout_rates(self) -> dict[str, float]:
        return {name: rate for name, rate in self._dropout_rates.items() if rate is not None}

    def assign(self, arrays: Mapping[str, Any]) -> Any:
        own = dict(_named_tensors(self._original, recurse=True))
        with torch.no_grad():
            for name, array in arrays.items():
                own[name].copy_(sharded_like(own[name], to_torch(array)))
        return self._original

    def copy_with(self, arrays: Mapping[str, Any]) -> nn.Module:
        own = dict(_named_tensors(self._original, recurse=True))
        memo = _computed_members(self._original)
        for name, array in arrays.items():
            tensor = array.to(self._devices[name] if array.device.type != "cpu" else "cpu")
            is_parameter = isinstance(own[name], nn.Parameter)
            memo[id(own[name])] = (
                nn.Parameter(tensor, own[name].requires_grad) if is_parameter else tensor
            )
        module, hooks = copy.deepcopy(self._original, memo), _Hooks(replaces_dropout=True)
        for layer in module.modules() if self.replaces_dropout else ():
            if isinstance(layer, _DROPOUTS):
                layer.forward = partial(hooks.dropout, layer, layer.forward)  # type: ignore[method-assign]
            elif isinstance(layer, _WITH_DROPOUT):
                layer.dropout = 0.0
        return module

    def converted(self, result: Any) -> dict[str, Any]:
        state = result.state_dict() if isinstance(result, nn.Module) else result
        return {self.aliases.get(name, name): value for name, value in state.items()}

    def with_arrays(self, arrays: Mapping[str, Any]) -> Self:
        return super().with_arrays(
            {n: to_torch(to_numpy(x, copy=False)) for n, x in arrays.items()}
        )

    def padding_row(self, name: str) -> int | None:
        owners = (parent_name(alias) for alias, first in self.aliases.items() if first == name)
        tables = (
            x for x in map(self.layers.get, owners) if isinstance(x, nn.Embedding | nn.EmbeddingBag)
        )
        return next((table.padding_idx for table in tables if name.endswith("weight")), None)

    def input_axis(self, name: str) -> InputAxis:
        layer, leaf = self.layers.get(parent_name(name)), name.rpartition(".")[2]
        if "weight" not in leaf or leaf.endswith(("_g", "_v")):
            return None
        if isinstance(layer, _TRANSPOSED):
            return "transposed"
        if type(layer).__name__ in INPUTS_FIRST_LAYERS:
            return "first"
        return "last" if isinstance(layer, _OUTPUTS_FIRST) else None

    def gates(self, name: str) -> int:
        layer = self.layers.get(parent_name(name))
        is_gated = isinstance(layer, _RECURRENT) and "_hr" not in name.rpartition(".")[2]
        return len(self.arrays[name]) // layer.hidden_size if is_gated else 0  # type: ignore[union-attr]

    def added_biases(self) -> dict[str, tuple[str, int]]:
        """A GRU's reset gate multiplies the last third of its second bias."""
        found = {}
        for name in self.parameters:
            if (gates := self.gates(name)) and "bias_ih" in name:
                rows = len(self.arrays[name])
                found[name] = (
                    name.replace("bias_ih", "bias_hh"),
                    rows * 2 // 3 if gates == 3 else rows,
                )
        return found


@dataclass
class _Hooks:
    """What the layers of the private copy call in place of their own `forward`."""

    interceptor: Interceptor | None = None
    replaces_dropout: bool = False
    has_made_cache: bool = False
    has_read_cache: bool = False

    def watch_caches(self, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling():
            self.has_read_cache |= bool(_caches_in([args, kwargs]))
            self.has_made_cache |= bool(_caches_in(output))

    def call(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The tensors inside a compiled or transformed function must not leak out of it.
        if self.interceptor is None or torch.compiler.is_compiling() or is_under_functorch():
            return forward(*args, **kwargs)
        return self.interceptor(name, forward, args, kwargs)

    def dropout(self, layer: Any, forward: Callable[..., Tensor], input: Tensor) -> Any:
        if not (self.replaces_dropout and layer.training):
            return forward(input)
        shares_mask = not isinstance(layer, nn.Dropout)
        dropped = deterministic_dropout(input.clone(), layer.p, shares_mask=shares_mask)
        return input.copy_(dropped) if layer.inplace else dropped


def _computed_members(module: nn.Module) -> dict[int, Any]:
    """A tensor with a history, such as the weight that `weight_norm` computes, cannot be copied."""
    members = (value for layer in module.modules() for value in vars(layer).values())
    return {id(x): x.detach() for x in members if isinstance(x, Tensor) and not x.is_leaf}


def _caches_in(pytree: Any) -> list[KeyPath]:
    return [
        path
        for path, leaf in leaves(pytree, OUTPUT).items()
        if any((kind.__module__, kind.__name__) == KV_CACHE for kind in type(leaf).__mro__)
    ]


def _named_tensors(module: nn.Module, *, recurse: bool) -> list[tuple[str, Tensor]]:
    return [
        *module.named_parameters(recurse=recurse, remove_duplicate=False),
        *module.named_buffers(recurse=recurse, remove_duplicate=False),
    ]


def _dropout_rate(layer: nn.Module) -> float | None:
    if isinstance(layer, (*_DROPOUTS, nn.AlphaDropout)):
        return layer.p
    return layer.dropout if isinstance(layer, _WITH_DROPOUT) else None
