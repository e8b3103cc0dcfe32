"""Pairs an original with its port: by name if the outputs then agree, and else by running both.

If some matrices of one kind of layer fit only transposed, all of that kind are transposed. In the
search by execution, a port that runs every expert on every token needs only the routed values to match,
and the layout of one layer is tried first in the next. After a fault, only the weights up to the next
matrix are paired by order and shape.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, get_args

from parity._core.accept import NOTHING, Accept
from parity._core.arrays import Array, is_inexact
from parity._core.program import UntraceableError
from parity._core.tolerance import relative_error
from parity._models import Layout, framework_of, load_model
from parity._models.model import Call, Model
from parity._models.names import Rename, renamer
from parity._pairing.audit import audit
from parity._pairing.by_execution import pair_by_execution
from parity._pairing.by_name import NamePairing, pair_by_name
from parity._pairing.channels import (
    Channels,
    best_channels,
    can_run,
    has_channels,
    to_channels_first,
)
from parity._pairing.converter import Converter
from parity._pairing.links import Link, assemblies, invert_links
from parity._pairing.pair import Pair
from parity._pairing.pairing import Pairing, reconcile
from parity._pairing.provenance import Provenance
from parity._report import Finding

Convert = Callable[[dict[str, Any]], Any]
Weights = Literal["auto", "loaded"] | Convert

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
    partial_weights: Convert | None = None,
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
    given = partial_provenance(original, port, partial_weights)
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
        given=given,
    )
    return with_links(unpaired, None if layout == "same" else options)


def partial_provenance(original: Model, port: Model, convert: Convert | None) -> Provenance | None:
    if convert is None:
        return None
    if not callable(convert):
        raise TypeError(
            f"partial_weights is a {type(convert).__name__}; pass a function of the state"
        )
    converter = Converter(original, port, convert)
    converter.converted({})  # so that a mistake shows with the original's own values
    return Provenance(converter, is_reversed=is_reversed(original, port))


def named_pairing(
    left: Model,
    right: Model,
    rename: Callable[[str], str],
    given: Provenance | None,
    **options: bool,
) -> NamePairing:
    ends: Any = (given.sources, given.targets) if given else ((), ())
    is_flipped = given and given.converter.original.framework != left.framework
    return pair_by_name(left, right, rename, placed=ends[:: -1 if is_flipped else 1], **options)


def with_links(pair: Pair, options: list[bool] | None = None) -> Pair:
    """Pair the weights afresh. `options` are those for `Channels.are_last`, if that is still open."""
    left, right = pair.own_left, pair.right
    named = named_pairing(left, right, pair.rename, pair.given, is_checked=True)
    if pair.converter and (believed := _believed(pair, pair.converter, Pairing(named.links))):
        return _laid_out(pair, believed, options)
    trial = None
    if not named.problems:
        pairing = Pairing(named.links)
        trial = _laid_out(pair if pair.copies else replace(pair, owner="left"), pairing, options)
        pair = replace(pair, earlier=(trial.wiring, trial.sides))
    if trial is None or _is_far_off(trial):
        layouts = [Channels(are_last).moved for are_last in options or [pair.channels.are_last]]
        try:
            executed = pair_by_execution(left, right, pair.args, layouts, named, pair.given)
            pairing = reconcile(left, right, named, executed, is_reversed=pair.is_reversed)
        except (UntraceableError, ValueError) as error:
            if named.problems and pair.copies:
                if isinstance(error, ValueError):
                    raise
                raise named.error(
                    "If the call is at fault, pass torch_call or jax_call; else pass a converter as weights",
                    f", nor by running the models, since {error}",
                ) from None
            if named.problems:
                pairing = Pairing([], notes=["The weights could not be paired."])
    if trial and pair.copies and pairing == Pairing(named.links):
        return trial
    return _laid_out(pair, pairing, options)


def converter_faults(pair: Pair) -> list[Finding]:
    """The arrays that a converter fills in another way than the port's own values call for."""
    left, right = pair.left, pair.right
    named, links = pair_by_name(left, right, pair.rename, is_checked=True), []
    with suppress(UntraceableError):
        executed = pair_by_execution(left, right, pair.args, [pair.channels.moved], named)
        doubtful = {*executed.unreached, *executed.unconfirmed * (not executed.is_verified)}
        links = [link for link in executed.links if link.right_name not in doubtful]
    faults = audit(left, right, links, right.arrays).faults
    if pair.given:
        is_blamed = pair.given.sources if pair.is_reversed else pair.given.targets
        return [fault for fault in faults if fault.where in is_blamed]
    return list({fault.where: fault for fault in (*pair.audit.faults, *faults)}.values())


def _believed(pair: Pair, converter: Converter, found: Pairing) -> Pairing | None:
    """The converter's own pairing. `found` says which links have been found in another way too."""
    try:
        provenance = Provenance(converter, is_reversed=pair.is_reversed)
    except Exception:  # it takes no other values than the original's own
        return None
    known = {(link.left_name, link.right_name): link for link in found.links}
    links = [
        link._replace(paired_by=other.paired_by, is_searched=other.is_searched and bool(pair.given))
        if (other := known.get((link.left_name, link.right_name)))
        else link
        for link in provenance.links
    ]
    counters = (k for k in found.links if not is_inexact(pair.own_left.values(k.left_name)))
    links += [link for link in counters if link.arrangement.fits]
    return replace(found, links=links, computed=provenance.computed)


def _completed(pair: Pair, given: Converter, links: list[Link]) -> Converter:
    """A converter for the whole port, which adds what these links give to the user's arrays."""

    def convert(state: dict[str, Array]) -> dict[str, Array]:
        if pair.is_reversed:
            linked = invert_links(links, given.port.values, state.__getitem__)
        else:
            linked = {n: make(state) for n, make in assemblies(links, given.port.arrays).items()}
        return linked | given.converted(state)

    return replace(given, function=convert)


def _laid_out(pair: Pair, pairing: Pairing, options: list[bool] | None) -> Pair:
    if pair.given:
        converter = _completed(pair, pair.given.converter, pairing.links)
        filled = {"own_left" if pair.is_reversed else "right": converter.filled_port()}
        pairing = _believed(pair, converter, pairing) or pairing
        pair = replace(pair, owner="both", converter=converter, **filled)  # type: ignore[arg-type]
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
