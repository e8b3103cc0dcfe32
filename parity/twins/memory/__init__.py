"""Each memory in torch, in JAX and token by token: outputs, final state, and every outer gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from jax_impl import memory as jax_side
from parity import Twin
from parity.twins.memory import calls, cases, reference
from parity.twins.memory.cases import Case
from torch_impl import memory as torch_side


def _twin(
    name: str,
    call: Callable[..., Any],
    by_hand: Callable[[Case], Any],
    inputs: Any,
    *,
    jit: bool = True,
) -> Twin:
    in_jax = jax.jit(partial(call, jax_side)) if jit else partial(call, jax_side)
    return Twin(f"memory/{name}", partial(call, torch_side), in_jax, inputs, by_hand)


TWINS = [
    # The scan compiles itself, and its chunk size cannot be traced.
    _twin("scan", calls.call_scan, reference.scan_by_hand, cases.SCAN_CASES, jit=False),
    _twin(
        "layer",
        calls.call_layer,
        reference.layer_by_hand,
        {
            "whole": cases.layer_case,
            "masked": partial(cases.layer_case, masked=True),
            "packed": cases.packed_layer_case,
        },
    ),
    _twin(
        "layer with SiLU",
        partial(calls.call_layer, silu=True),
        partial(reference.layer_by_hand, silu=True),
        [partial(cases.layer_case, masked=True)],
    ),
    _twin("write and read", calls.call_ports, reference.ports_by_hand, [cases.ports_case]),
    _twin("reader", calls.call_reader, reference.reader_by_hand, [cases.reader_case]),
    _twin("adapter", calls.call_adapter, reference.adapter_by_hand, [cases.adapter_case]),
    _twin("read policy", calls.call_policy, reference.policy_by_hand, [cases.policy_case]),
    _twin("joint loss", calls.call_joint, reference.joint_by_hand, [cases.joint_case]),
]
