"""The memories from their definitions: one example and one token at a time, by plain autodiff."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parity.twins.memory.cases import ADAPTER, LAYER, PAIRS, POLICY_TEMPERATURE, PORTS, SLOTS, Case

Layers = list[Tensor]


def scan_by_hand(case: Case) -> dict[str, Any]:
    rows = []
    for row, mask in enumerate(case["mask"]):
        tokens = (case[name][row] for name in ("q", "k", "v", "lr", "momentum", "decay"))
        rows.append(
            _scan_row(
                [w[row] for w in case["weights"]],
                [w[row] for w in case.get("initial", ())],
                list(zip(*tokens, strict=True)),
                list(zip(mask, _restarts(case, row), strict=True)),
                case["chunk_size"],
                case.get("max_gradient"),
            )
        )
    return _stacked(rows)


def layer_by_hand(case: Case, silu: bool = False) -> dict[str, Any]:
    """`read` is for the same tokens once more, after the write."""
    params, chunk_size = case["params"], LAYER["chunk_size"]
    width = LAYER["dim"] // LAYER["heads"]
    rows, outputs = [], []
    for row, (x, mask) in enumerate(zip(case["x"], case["mask"], strict=True)):
        x = torch.where(mask[:, None], x, 0)
        flags = list(zip(mask, _restarts(case, row), strict=True))
        seen = zeros = [x.new_zeros(3 * LAYER["dim"])] * len(params["taps"])
        tokens: list[list[Any]] = [[] for _ in range(LAYER["heads"])]
        for token, (unmasked, restart) in zip(
            [*x, *x], flags + [(m, False) for m in mask], strict=True
        ):
            seen = zeros if restart else seen
            seen = [*seen[1:], params["qkv.weight"] @ token] if unmasked else seen
            mixed = (torch.stack(seen) * params["taps"]).sum(0).reshape(-1, 3, width)
            gate_logits = (params["gates.weight"] @ token).reshape(-1, 3) + params["gate_bias"]
            gates = gate_logits.sigmoid()
            for head, qkv, (rate, momentum, decay) in zip(tokens, mixed, gates, strict=True):
                lr = 0.5 * rate * (1 - momentum) / chunk_size
                q, k, v = qkv * qkv.sigmoid() if silu else qkv
                head.append((_unit(q), _unit(k), v if silu else _unit(v), lr, momentum, decay))
        reads = []
        for index, head in enumerate(tokens):
            initial = [w[index] for w in _listed(params, "initial")]
            rows.append(_scan_row(initial, initial, head[: len(x)], flags, chunk_size, 32))
            later = torch.stack([_network(q, rows[-1]["weights"]) for q, *_ in head[len(x) :]])
            y = torch.stack([rows[-1].pop("y"), later * mask[:, None]])
            reads.append(y / (y.square().mean(2, True) + (0.5 / chunk_size) ** 2 / width).sqrt())
        gate = (x @ params["output_gate.weight"].T + params["output_gate.bias"]).sigmoid()
        outputs.append(torch.cat(reads, 2) * gate @ params["output.weight"].T)
    y, read = torch.stack(outputs, 1)
    return _stacked(rows) | {"y": y, "read": read}


def ports_by_hand(case: Case) -> dict[str, Any]:
    """Two writes of the same pairs, so that momentum valid."""
    params, rows, count = case["params"], [], 0
    lr = params["gates"][0].exp()
    momentum, decay = params["gates"][1:].sigmoid()
    for row in range(len(case["features"]["language"])):
        pairs = {name: found for name in PORTS if (found := _pairs(case, name, row))}
        count += sum(map(len, pairs.values()))

        def error(weights: Layers, pairs: dict[str, Any] = pairs) -> Tensor:
            means = [
                torch.stack([_port_error(params, name, weights, *pair) for pair in found]).mean()
                for name, found in pairs.items()
            ]
            return torch.stack(means).mean() if means else lr * 0

        weights = _listed(params, "initial")
        velocity = [torch.zeros_like(w) for w in weights]
        for _ in range(2):
            before = error(weights).detach()
            if pairs:
                weights, velocity = _step(
                    weights, velocity, _gradient(error, weights), lr, momentum, decay
                )
        rows.append(
            {
                "weights": weights,
                "momentum": velocity,
                "per_example": error(weights),
                "before": before,
            }
        )
    result = _stacked(rows)
    examples = sum(bool(row["before"]) for row in rows)
    loss = result["per_example"].sum() / examples
    return result | {
        "loss": loss,
        "before": result["before"].sum() / examples,
        "pairs": torch.tensor(count),
    }


def reader_by_hand(case: Case) -> dict[str, Any]:
    losses = []
    sharpness = 1 + case["params"]["sharpness"].exp().log1p()
    for q, k, v, observed, answers in zip(
        *(case[name] for name in ("q", "k", "v", "observed", "answers")), strict=True
    ):
        errors, count = [], int(observed.sum())
        slots = [[r for r in range(count) if r * SLOTS // count == slot] for slot in range(SLOTS)]
        for head in range(len(q) if count else 0):
            keys, values = (x[head * len(k) // len(q)][observed] for x in (k, v))
            slot_keys, slot_values = (
                torch.stack([x[slot].mean(0) for slot in slots if slot]) for x in (keys, values)
            )
            for query in q[head][answers]:
                cosines = torch.stack([_unit(key) @ _unit(query) for key in slot_keys])
                target = (keys @ query / math.sqrt(len(query))).softmax(0) @ values
                errors.append(
                    F.mse_loss(
                        (sharpness[head] * cosines).softmax(0) @ slot_values, target.detach()
                    )
                )
        losses.append(torch.stack(errors).mean() if errors else sharpness[0] * 0)
    return {
        "loss": torch.stack(losses).sum() / sum(map(bool, losses)),
        "per_example": torch.stack(losses),
    }


def adapter_by_hand(case: Case) -> dict[str, Any]:
    params, rows = case["params"], []
    start = _listed(params, "down") + _listed(params, "up")

    def model(x: Tensor, fast: Layers) -> Tensor:
        for base, down, up in zip(case["base"], fast[:2], fast[2:], strict=True):
            x = (x @ (base + down @ up)).tanh()
        return x

    for source, question in zip(case["source"], case["question"], strict=True):
        fast = start
        for _ in range(2):
            error = _gradient(lambda at, x=source: F.mse_loss(model(x, at), x), fast)  # type: ignore[misc]
            grads = [grad.detach() for grad in error]
            norm = math.sqrt(sum(float(grad.square().sum()) for grad in grads))
            lr = params["log_rate"].exp() * min(1, ADAPTER["max_norm"] / norm)
            fast = [w - lr * grad for w, grad in zip(fast, grads, strict=True)]
        rows.append({"y": model(question, fast), "fast": fast})
    return _stacked(rows)


def joint_by_hand(case: Case) -> dict[str, Any]:
    prompt, total = torch.zeros_like(case["mask"]), case["supervised"]
    for row, (labels, mask) in enumerate(zip(case["labels"].tolist(), case["mask"], strict=True)):
        if answer := [at for at, label in enumerate(labels) if label != -100]:
            prompt[row, : answer[0]] = mask[: answer[0]]
            total = total + 0.05 * case["memory"][row] * len(answer) / case["items"]
    return {"prompt": prompt, "loss": total}


def policy_by_hand(case: Case) -> dict[str, Any]:
    logits, rows = [], []
    fields = (case[name].flatten(0, 1) for name in ("question", "reads", "nll", "mask"))
    for question, reads, nll, valid in zip(*fields, strict=True):
        strengths = [(read @ read / len(read) + 1e-12).sqrt() for read in reads]
        others = [reads[torch.arange(len(reads)) != at].sum(0) for at in range(len(reads))]
        cosines = [_unit(read) @ _unit(other) for read, other in zip(reads, others, strict=True)]
        features = torch.stack([*question, *strengths, *cosines, question.new_ones(())])
        logits.append(features @ case["weights"])
        if valid:
            p, q = (-nll.detach() / POLICY_TEMPERATURE).exp(), logits[-1].exp()
            p, q, regrets = p / p.sum(), q / q.sum(), (nll - nll.min()).detach()
            loss, shares = (p * (p / q).log()).sum(), (q == q.max()).to(q.dtype)
            rows.append(
                {
                    "loss": loss,
                    "regret": regrets @ shares,
                    "fixed_regret": regrets,
                    "shares": shares,
                }
            )
    means = {name: x.mean(0) for name, x in _stacked(rows).items()}
    return means | {"logits": torch.stack(logits).unflatten(0, case["mask"].shape)}


def _restarts(case: Case, row: int) -> list[bool]:
    ids, found, before = case.get("segment_ids"), [], None
    for at, unmasked in enumerate(case["mask"][row]):
        own = int(ids[row, at]) if unmasked and ids is not None else before
        found.append(before not in (None, own))
        before = own
    return found


def _scan_row(
    weights: Layers,
    initial: Layers,
    tokens: list[Any],
    flags: list[Any],
    chunk_size: int,
    max_gradient: float | None,
) -> dict[str, Any]:
    """`flags` say of each token whether it is unmasked, and whether it begins a document."""
    velocity = [torch.zeros_like(w) for w in weights]
    start = weights
    position = 0
    reads = []
    for (q, k, v, *gates), (unmasked, restart) in zip(tokens, flags, strict=True):
        if restart:
            weights, start, velocity, position = (
                initial,
                initial,
                [torch.zeros_like(w) for w in weights],
                0,
            )
        if unmasked:
            grads = _gradient(lambda at, k=k, v=v: (_network(k, at) - v).square().sum(), start)  # type: ignore[misc]
            length = torch.cat([grad.flatten() for grad in grads]).norm()
            if max_gradient and length > (bound := max_gradient * ((1 + v @ v) / 2).sqrt()):
                grads = [grad * (bound / length) ** 2 for grad in grads]
            weights, velocity = _step(weights, velocity, grads, *gates)
            position += 1
            start = start if position % chunk_size else weights
        reads.append(_network(q, weights) if unmasked else torch.zeros_like(v))
    return {"y": torch.stack(reads), "weights": weights, "momentum": velocity, "chunk_start": start}


def _step(
    weights: Layers, velocity: Layers, grads: Layers, *gates: Tensor
) -> tuple[Layers, Layers]:
    lr, momentum, decay = gates
    velocity = [momentum * s - lr * g for s, g in zip(velocity, grads, strict=True)]
    return [(1 - decay) * w + s for w, s in zip(weights, velocity, strict=True)], velocity


def _network(x: Tensor, weights: Layers) -> Tensor:
    return x @ weights[0] if len(weights) == 1 else F.silu(_network(x, weights[:-1])) @ weights[-1]


def _gradient(loss: Callable[[Layers], Tensor], weights: Layers) -> Layers:
    with torch.enable_grad():
        weights = [w if w.requires_grad else w.detach().requires_grad_() for w in weights]
        return list(torch.autograd.grad(loss(weights), weights, create_graph=True))


def _pairs(case: Case, port: str, row: int) -> list[tuple[Tensor, Tensor]]:
    seen = list(case["features"][port][row][case["observed"][port][row]].detach())
    candidates = list(zip(seen, seen[1:] if PORTS[port].temporal else seen, strict=False))
    count = min(PAIRS, len(candidates))
    return [candidates[j * (len(candidates) - 1) // max(count - 1, 1)] for j in range(count)]


def _port_error(
    params: dict[str, Tensor], port: str, weights: Layers, key: Tensor, value: Tensor
) -> Tensor:
    into, out, gate = (params[f"projections.{port}.{name}"] for name in ("input", "output", "gate"))
    key, value = ((x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() for x in (key, value))
    return F.mse_loss(gate.sigmoid() * (_network(_unit(key @ into), weights) @ out), value)


def _unit(x: Tensor) -> Tensor:
    return x / (x @ x + 1e-12).sqrt()


def _listed(params: dict[str, Tensor], prefix: str) -> Layers:
    return [params[name] for name in sorted(params) if name.startswith(f"{prefix}.")]


def _stacked(rows: list[dict[str, Any]]) -> dict[str, Any]:
    def stack(column: list[Any]) -> Any:
        return (
            list(map(torch.stack, zip(*column, strict=True)))
            if isinstance(column[0], list)
            else torch.stack(column)
        )

    return {name: stack([row[name] for row in rows]) for name in rows[0]}
