"""Runs a case through either side. A module gets the case's parameters, by torch's names."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from flax import nnx

from jax_impl import memory as jax_side
from parity.twins.memory.cases import (
    ADAPTER,
    LAYER,
    PAIRS,
    POLICY_TEMPERATURE,
    PORT_DIM,
    PORTS,
    SLOTS,
    Case,
)
from torch_impl import memory as torch_side


def call_scan(side: Any, case: Case, **options: Any) -> dict[str, Any]:
    options |= {name: case[name] for name in ("lr", "momentum", "decay", "mask", "chunk_size")}
    options |= {name: case.get(name) for name in ("segment_ids", "initial", "max_gradient")}
    y, state = side.memory_scan(
        case["q"], case["k"], case["v"], side.init_state(case["weights"]), **options
    )
    return _with_state(y, state)


def call_layer(side: Any, case: Case, **options: Any) -> dict[str, Any]:
    layer = build(side, "NeuralMemory", case["params"], **LAYER, **options)
    y, state = layer(case["x"], mask=case["mask"], segment_ids=case.get("segment_ids"))
    return _with_state(y, state) | {"read": layer.read(case["x"], state, case["mask"])}


def call_ports(side: Any, case: Case) -> dict[str, Any]:
    memory = build(side, "PortMemory", case["params"], ports=PORTS, dim=PORT_DIM)
    given = case["features"], case["observed"], PAIRS
    out = memory.write_read_loss(*given, memory.write_read_loss(*given).state)
    metrics = {name: getattr(out, name) for name in ("loss", "before", "pairs", "per_example")}
    return metrics | {"weights": out.state.weights, "momentum": out.state.momentum}


def call_reader(side: Any, case: Case) -> dict[str, Any]:
    reader = build(side, "SlotReader", case["params"], heads=4, slots=SLOTS)
    return dict(
        reader(case["q"], case["k"], case["v"], case["observed"], case["answers"])._asdict()
    )


def call_adapter(side: Any, case: Case) -> dict[str, Any]:
    adapter = build(side, "EpisodicAdapter", case["params"], **ADAPTER)
    tanh: Callable[[Any], Any] = torch.tanh if side is torch_side else jnp.tanh

    def model(x: Any, fast: Any) -> Any:
        for name, base in zip(ADAPTER["layers"], case["base"], strict=True):
            x = tanh(x @ base + adapter(x, fast[name]))
        return x

    source = case["source"]
    fast: Any = None
    for _ in range(2):
        fast = adapter.write(
            lambda fast: ((model(source, fast) - source) ** 2).mean((1, 2)), len(source), fast
        )
    return {
        "y": model(case["question"], fast),
        "fast": [fast[name][part] for part in (0, 1) for name in ADAPTER["layers"]],
    }


def call_joint(side: Any, case: Case) -> dict[str, Any]:
    tokens = (case["labels"] != -100).sum(1)
    loss = side.joint_loss(
        case["supervised"], case["memory"], tokens, num_items_in_batch=case["items"]
    )
    return {"prompt": side.prompt_mask(case["labels"], case["mask"]), "loss": loss}


def call_policy(side: Any, case: Case) -> dict[str, Any]:
    logits = side.policy_logits(case["question"], case["reads"], case["weights"])
    out = side.policy_loss(logits, case["nll"], temperature=POLICY_TEMPERATURE, mask=case["mask"])
    return {"logits": logits, **out._asdict()}


def build(side: Any, kind: str, params: dict[str, Any], **settings: Any) -> Any:
    if side is torch_side:
        with torch.device("meta"):
            module = getattr(side, kind)(**settings)
        for name, value in params.items():
            owner, _, field = name.rpartition(".")
            module.get_submodule(owner)._parameters[field] = value  # as it is, with its graph
        return module
    module = getattr(jax_side, kind)(
        **settings, **({} if kind == "SlotReader" else {"rngs": nnx.Rngs(0)})
    )
    for path, param in nnx.iter_graph(module):
        if isinstance(param, nnx.Param):
            value = params[".".join(map(str, path)).replace("kernel", "weight")]
            param.set_value(value.T if path[-1] == "kernel" else value)
    return module


def _with_state(y: Any, state: Any) -> dict[str, Any]:
    return {
        "y": y,
        "weights": state.weights,
        "momentum": state.momentum,
        "chunk_start": state.chunk_start,
    }
