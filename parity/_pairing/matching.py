"""Pairs an original with its port: by name if the outputs then agree, and else by running both."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

from parity._core.accept import NOTHING, Accept
from parity._core.program import UntraceableError
from parity._core.tolerance import relative_error
from parity._models import Layout, framework_of, load_model
from parity._models.model import Call, Model
from parity._models.names import Rename, renamer
from parity._pairing.by_execution import pair_by_execution
from parity._pairing.by_name import pair_by_name
from parity._pairing.channels import (
    Channels,
    best_channels,
    can_run,
    has_channels,
    to_channels_first,
)
from parity._pairing.converter import Converter
from parity._pairing.pair import Pair
from parity._pairing.pairing import Pairing, reconcile

Weights = Literal["auto", "loaded"] | Callable[[dict[str, Any]], Any]

_SUBTLE = 1e-5  # a wrong pairing gives a larger relative error than this in the outputs


def load_models(
    models: list[Any], calls: Sequence[Call], train: bool, *, runs: bool = True
) -> list[Model]:
    return [load_model(*given, train, runs=runs) for given in zip(models, calls, strict=True)]


def by_framework(models: list[Any], torch_call: Call, jax_call: Call) -> list[Call]:
    return [torch_call if framework_of(model) == "torch" else jax_call for model in models]


def is_reversed(original: Model, port: Model) -> bool:
    return (original.framework, port.framework) == ("jax", "torch")


def pair_models(
    original: Model,
    port: Model,
    args: tuple[Any, ...],
    layout: Layout,
    rename: Rename,
    weights: Weights = "auto",
    seed: int = 0,
    accept: Accept = NOTHING,
) -> Pair:
    """Pair the weights of two models, which take `args` in the original's layout."""
    if layout not in get_args(Layout):
        raise ValueError(f"layout is {layout!r}; choose from {get_args(Layout)}")
    is_cross_framework, is_flipped = (
        original.framework != port.framework,
        is_reversed(original, port),
    )
    if layout == "channels_last" and not is_cross_framework:
        raise ValueError("layout is 'channels_last', which needs a torch model and a JAX one")
    converter = Converter(original, port, weights) if callable(weights) else None
    port = converter.filled_port() if converter else port
    left, right = (port, original) if is_flipped else (original, port)
    right.matches_torch = is_cross_framework

    if layout == "auto" and not (is_cross_framework and has_channels(left)):
        layout = "same"
    if is_flipped and layout != "same":
        moved = to_channels_first(args)
        args = moved if layout == "channels_last" or can_run(left, moved) else args
    options = {"same": [False], "channels_last": [True], "auto": [True, False]}[layout]
    # The links depend on the layers' settings, and a linen module has no layers until it runs.
    if left.exposes_layers and not left.layers:
        can_run(left, args)
    if len(options) > 1 or (right.exposes_layers and not right.layers):
        options = [last for last in options if can_run(right, args, channels_last=last)] or options
    if left.train:
        has_dropout = all(any(model.dropout_rates().values()) for model in (left, right))
        left.replaces_dropout = right.replaces_dropout = has_dropout
    unpaired = Pair(
        own_left=left,
        right=right,
        args=left.named_arguments(args),
        rename=renamer(rename, [*left.aliases, *left.layers]),
        owner="both" if weights != "auto" else "right" if is_flipped else "left",
        is_reversed=is_flipped,
        converter=converter,
        seed=seed,
        accept=accept,
        pairing=Pairing([]),
        channels=Channels(),
    )
    return with_links(unpaired, None if layout == "same" else options)


def with_links(pair: Pair, options: list[bool] | None = None) -> Pair:
    """Pair the weights afresh. `options` are those for `Channels.are_last`, if that is still open."""
    left, right = pair.own_left, pair.right
    named = pair_by_name(left, right, pair.rename, is_checked=True)
    trial = None
    if not named.problems:
        trial = _laid_out(
            pair if pair.copies else replace(pair, owner="left"), Pairing(named.links), options
        )
        pair, pairing = replace(pair, earlier=(trial.wiring, trial.sides)), trial.pairing
    if trial is None or _is_far_off(trial):
        layouts = [Channels(are_last).moved for are_last in options or [pair.channels.are_last]]
        try:
            executed = pair_by_execution(left, right, pair.args, layouts, named)
            pairing = reconcile(left, right, named, executed)
        except (UntraceableError, ValueError) as error:
            if named.problems and pair.copies:
                advice = (
                    f"Nor can they be paired by running the models, since {error}. If the call is at "
                    "fault, pass torch_call or jax_call; else pass a converter as weights"
                )
                raise error if isinstance(error, ValueError) else named.error(advice) from None
            if named.problems:
                pairing = Pairing([], notes=["The weights could not be paired."])
    if trial and pair.copies and pairing == trial.pairing:
        return trial
    return _laid_out(pair, pairing, options)


def _laid_out(pair: Pair, pairing: Pairing, options: list[bool] | None) -> Pair:
    pair = replace(pair, pairing=pairing)
    if options is None:
        return pair
    trials = {last: replace(pair, channels=Channels(last)) for last in options}
    runs = {last: trial.outputs.runs for last, trial in trials.items() if trial.outputs.runs}
    if not runs:  # the comparison reports why
        return trials[options[0]]
    channels = best_channels({last: (r[0].outputs, r[1].outputs) for last, r in runs.items() if r})
    return replace(pair, channels=channels) if channels.moved_outputs else trials[channels.are_last]


def _is_far_off(pair: Pair) -> bool:
    runs, failures = pair.outputs.runs, pair.outputs.failures
    if runs is None:
        return False
    return any(relative_error(runs[1].results[q], runs[0].results[q]) > _SUBTLE for q in failures)
