"""Known porting pitfalls. Each rewrites a torch call into what a port often does instead."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from parity._hints.hint import Hint
from parity._hints.settings import FLOAT32_EPSILON, epsilon_hint, momentum_hint

_COMMON_EPSILONS = (1e-6, 1e-5, 0.0, 1e-3, 1e-8, 1e-12)


class Call(NamedTuple):
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def set(self, position: int, name: str, value: Any) -> "Call":
        if position < len(self.args):
            return self._replace(args=(*self.args[:position], value, *self.args[position + 1 :]))
        return self._replace(kwargs=self.kwargs | {name: value})

    def run(self) -> Any:
        return self.fn(*self.args, **self.kwargs)


# Each pitfall yields the hints that could apply to a call, each with the rewrite that tests it.
Rewrites = Iterator[tuple[Hint, Callable[[Call], Call]]]


def _setting(position: int, name: str, value: Any) -> Callable[[Call], Call]:
    return lambda call: call.set(position, name, value)


def _gelu_hint(exact: bool) -> Hint:
    ours, theirs = ("exact", "tanh") if exact else ("tanh", "exact")
    return Hint(
        "gelu",
        f"Likely GELU: $ours uses the {ours} form and $theirs the {theirs} form.",
        f"Call `jax.nn.gelu(x, approximate={not exact})`.",
    )


def _gelu(call: Call) -> Rewrites:
    exact = call.get(1, "approximate", "none") == "none"
    yield (
        _gelu_hint(exact),
        _setting(1, "approximate", "tanh" if exact else "none"),
    )


def _tanh_form_of_gelu(_: Call) -> Rewrites:
    """Matches the tanh in a hand-written `x (1 + tanh(u)) / 2`, as transformers has it."""

    def exact(inner: Tensor) -> Tensor:
        # Cardano's formula undoes u = sqrt(2 / pi) (x + 0.044715 x^3).
        root = math.sqrt(3 * 0.044715)
        x = 2 / root * torch.sinh(torch.asinh(1.5 * root * math.sqrt(math.pi / 2) * inner) / 3)
        return torch.erf(x / math.sqrt(2))

    yield (
        _gelu_hint(exact=False),
        lambda call: Call(exact, call.args[:1], {}),
    )


def _norm_epsilon(position: int, call: Call) -> Rewrites:
    ours = call.get(position, "eps", 1e-5)
    # RMSNorm's default follows the dtype, so a port may have copied its value in float32.
    for theirs in (*_COMMON_EPSILONS, *([FLOAT32_EPSILON] if ours is None else [])):
        if theirs != ours:
            yield epsilon_hint(ours, theirs), _setting(position, "eps", theirs)


def _added_constant(call: Call) -> Rewrites:
    ours = call.get(1, "other")
    if isinstance(ours, float) and 0 < ours <= 1e-3:
        for theirs in _COMMON_EPSILONS:
            hint = Hint(
                "epsilon",
                f"Likely an epsilon: $ours adds {ours:g} where $theirs adds about {theirs:g}.",
            )
            if ours == 1e-6 and theirs <= 1e-12:
                hint = hint._replace(
                    fix="`clip_grad_norm_` adds this epsilon. To match it, scale the gradients by "
                    "`jnp.minimum(1, max_norm / (optax.tree.norm(grads) + 1e-6))`."
                )
            if theirs != ours:
                yield hint, _setting(1, "other", theirs)


def _variance(call: Call) -> Rewrites:
    flag = next((i for i, arg in enumerate(call.args) if i < 3 and isinstance(arg, bool)), None)
    if flag is not None or "unbiased" in call.kwargs:
        unbiased = call.get(flag or 2, "unbiased")
        rewrite = _setting(flag or 2, "unbiased", not unbiased)
    else:
        unbiased = call.kwargs.get("correction", 1) != 0
        rewrite = _setting(len(call.args), "correction", int(not unbiased))
    ours, theirs = ("n - 1", "n") if unbiased else ("n", "n - 1")
    yield (
        Hint(
            "variance",
            f"Likely the variance: $ours divides by {ours} and $theirs by {theirs}.",
            f"Pass `ddof={int(unbiased)}` to `jnp.var` or `jnp.std`.",
        ),
        rewrite,
    )


def _batch_norm(call: Call) -> Rewrites:
    yield from _norm_epsilon(7, call)
    if not call.get(5, "training") or call.get(2, "running_var") is None:
        return
    ours = call.get(6, "momentum", 0.1)
    for theirs in (0.99, ours):
        yield momentum_hint(ours, theirs), _setting(6, "momentum", 1 - theirs)

    yield (
        Hint(
            "running_variance",
            "Likely BatchNorm's running variance: $ours tracks the unbiased one and $theirs the biased one.",
            "After each update add `(1 - momentum) * batch_variance / (n - 1)` to Flax's `var`, "
            "where n is the number of values in a channel.",
        ),
        lambda call: call._replace(fn=partial(_with_biased_running_variance, call.fn)),
    )


def _with_biased_running_variance(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = Call(fn, args, kwargs)
    output, x = call.run(), call.get(0, "input").detach()
    excess = x.transpose(0, 1).flatten(1).var(1) * x.shape[1] / x.numel()
    call.get(2, "running_var").sub_(call.get(6, "momentum", 0.1) * excess)
    return output


def _convolution(call: Call) -> Rewrites:
    window = call.get(1, "weight").shape[2:]
    yield from _same_padding(
        call, 4, window, call.get(3, "stride", 1), call.get(5, "dilation", 1), 0
    )


def _pooling(axes: int, fill: float, call: Call) -> Rewrites:
    window = _per_axis(call.get(1, "kernel_size"), axes)
    yield from _same_padding(call, 3, window, call.get(2, "stride") or window, 1, fill)


def _same_padding(
    call: Call, position: int, window: Sequence[int], stride: Any, dilation: Any, fill: float
) -> Rewrites:
    padding = call.get(position, "padding", 0)
    if isinstance(padding, str):
        return
    strides, pads, dilations = (
        _per_axis(value, len(window)) for value in (stride, padding, dilation)
    )
    sizes = call.get(0, "input").shape[-len(window) :]
    same: list[int] = []
    for size, width, step, spacing in zip(sizes, window, strides, dilations, strict=True):
        total = max((math.ceil(size / step) - 1) * step + (width - 1) * spacing + 1 - size, 0)
        same = [total // 2, total - total // 2, *same]

    def padded(call: Call) -> Call:
        x = functional.pad(call.get(0, "input"), same, value=fill)
        return call.set(0, "input", x).set(position, "padding", 0)

    yield (
        Hint(
            "padding",
            'Likely the padding: with a stride, "SAME" pads the end more than the start, while '
            "$ours pads both equally.",
            f"Pass `padding={[(pad, pad) for pad in pads]}` in JAX.",
        ),
        padded,
    )


def _per_axis(value: Any, axes: int) -> list[int]:
    return torch.as_tensor(value).expand(axes).tolist()


def _ignored_label(call: Call) -> Rewrites:
    scores, labels = call.get(0, "input"), call.get(1, "target")
    ignored = call.get(4, "ignore_index", -100)
    if ignored >= 0 or labels.is_floating_point() or not (labels == ignored).any():
        return
    classes = scores.shape[min(1, scores.ndim - 1)]

    def wrapped(call: Call) -> Call:
        if classes < -ignored:  # out of bounds even as a negative index, so JAX reads NaN
            nans = torch.where(labels == ignored, math.nan, 0).unsqueeze(min(1, labels.ndim))
            call = call.set(0, "input", scores + nans)
        return call.set(1, "target", labels % classes)

    yield (
        Hint(
            "ignored_label",
            f"Likely the label {ignored}: $ours ignores it, while $theirs treats it as a negative index.",
            f"Mask the losses with `jnp.where(labels == {ignored}, 0, losses)`, and divide by the "
            "number of remaining labels.",
        ),
        wrapped,
    )


PITFALLS: dict[str, Callable[[Call], Rewrites]] = {
    "gelu": _gelu,
    "tanh": _tanh_form_of_gelu,
    "layer_norm": partial(_norm_epsilon, 4),
    "group_norm": partial(_norm_epsilon, 4),
    "rms_norm": partial(_norm_epsilon, 3),
    "instance_norm": partial(_norm_epsilon, 7),
    "batch_norm": _batch_norm,
    "add": _added_constant,
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), _variance),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **{f"max_pool{axes}d": partial(_pooling, axes, -math.inf) for axes in (1, 2, 3)},
    **{f"avg_pool{axes}d": partial(_pooling, axes, 0) for axes in (1, 2, 3)},
    **dict.fromkeys(("cross_entropy", "nll_loss"), _ignored_label),
}
