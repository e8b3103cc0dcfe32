"""Reconciles the pairing by name with the pairing by execution, and reports what is uncertain."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from parity._models.model import Model
from parity._pairing.by_execution import ExecutionPairing
from parity._pairing.by_name import NamePairing, join_names, model_names
from parity._pairing.links import Link, Part
from parity._pairing.weight_map import partial_converter
from parity._pairing.weights import source_role
from parity._report import Finding

_ROTARY = (
    "Likely the other rotary convention: one model rotates neighbouring features together, and the other "
    "the two halves of each head. Change the port, or permute these weights in its converter."
)


@dataclass(frozen=True)
class Pairing:
    """The final links.

    Attributes:
        computed: The sources of each array that a converter computes.
        doubt: Why a difference may be the pairing's and not the port's, or "".
        uncertain: The arrays whose links no values confirm.
        idle: The left weights that have neither a counterpart nor, on the example, any effect.
        is_partial: Whether a fault kept some weights from being paired at all.
    """

    links: list[Link]
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unreached: Sequence[str] = ()
    computed: Mapping[str, Collection[str]] = field(default_factory=dict)
    doubt: str = ""
    uncertain: Sequence[str] = ()
    idle: Sequence[str] = ()
    is_partial: bool = False


def reconcile(
    left: Model, right: Model, named: NamePairing, executed: ExecutionPairing, *, is_reversed: bool
) -> Pairing:
    """Combine both pairings. If names cover every weight, execution may correct only the layouts.

    Raises:
        ValueError: If a weight that the outputs depend on has no counterpart.
    """
    by_name = {link.right_name: link for link in named.links}

    def is_as_named(link: Link) -> bool:
        other = by_name.get(link.right_name)
        return bool(other and (other.left_name, other.part) == (link.left_name, link.part))

    def is_guessed(link: Link) -> bool:
        return link.paired_by == "order" and not executed.is_verified

    findings = _swaps(left, right, by_name, executed) if executed.is_verified else []
    rotated = list({k.right_name: None for k in executed.links if _is_rotated(k)})
    if not named.problems:
        laid_out = {
            k.right_name: k._replace(
                paired_by="name",
                arrangement=k.arrangement._replace(regrouping=None)
                if _is_rotated(k)
                else k.arrangement,
            )
            for k in executed.links
            if is_as_named(k) and k.region is None and not is_guessed(k)
        }
        message = (
            f"the values agree only once {join_names(rotated, 4)} are permuted within each head"
        )
        findings += [
            Finding(kind="structure", where=name, message=message, hint=_ROTARY, cause="rotary")
            for name in rotated[:1]
        ]
        return Pairing(list((by_name | laid_out).values()), findings)
    links = [
        k._replace(
            paired_by="name" if is_as_named(k) else "order" if is_guessed(k) else "execution"
        )
        for k in executed.links
    ]
    suspects = () if executed.is_verified else set(executed.unconfirmed) - executed.unreached
    uncertain = {
        k.right_name: None for k in links if k.right_name in suspects and k.paired_by != "name"
    }
    weights = {*right.parameters, *right.statistics}
    links += [k for k in named.links if k.right_name not in weights and k.arrangement.fits]
    unreached = [weight.name for weight in executed.left_over[0] if not weight.is_reached]
    pairing = Pairing(
        links,
        findings,
        _out_of_order(links),
        [*unreached, *sorted(executed.unreached)],
        uncertain=list(uncertain),
    )
    if rotated:
        pairing.notes.append(
            f"The port's rotary embedding pairs other features, so {join_names(rotated, 4)} were "
            "permuted within each head. A converter must do that too, or the port is wrong."
        )
    if doubtful := list(dict.fromkeys(executed.doubtful)):
        sources = list({k.left_name: None for k in links if k.right_name in doubtful})
        ends = (left, sources, doubtful) if is_reversed else (right, doubtful, sources)
        doubt = (
            f"The values agree up to {join_names(doubtful, 4)}, and no pairing that was tried continues "
            "them. Either the port is wrong there, or it holds its weights in another form. To tell "
            f"which, pass `partial_weights=convert`, starting from:\n{partial_converter(*ends)}"
        )
        pairing = replace(pairing, doubt=doubt)
    return _with_left_over(pairing, left, right, named, executed, is_reversed)


def _with_left_over(
    pairing: Pairing,
    left: Model,
    right: Model,
    named: NamePairing,
    executed: ExecutionPairing,
    is_reversed: bool,
) -> Pairing:
    ours, theirs = model_names(left, right)
    by_name = {weight.name: weight for weight in executed.left_over[0] if weight.is_reached}
    left_over = [by_name[name] for name in (*left.parameters, *left.statistics) if name in by_name]
    gates = [weight for weight in left_over if weight.gates and weight.taken]
    lone = [weight.name for weight in left_over if weight not in gates]
    idle = {ours: lone * executed.is_complete, theirs: executed.idle}
    missing = {
        ours: [] if executed.is_complete else lone,
        theirs: [name for name in executed.left_over[1] if name not in executed.unreached],
    }
    listed = [
        f"left over in {side}: {join_names(names)}" for side, names in missing.items() if names
    ]
    # Behind a fault, the port's arrays may only have failed to find their sources.
    spare = [*executed.left_over[1], *executed.idle]
    unfilled = sum(math.prod(right.arrays[name].shape) for name in spare)
    unfilled -= sum(k.size for k in pairing.links if k.right_name in spare)
    lacking = sum(by_name[name].free for name in missing[ours])
    is_extra = unfilled > lacking and (executed.is_verified or not executed.stops_elsewhere)
    if listed and (unfilled < lacking or (is_extra and missing[theirs])):
        listed += [problem for problem in named.problems if problem.startswith("shapes")]
        port, names = (
            (left, missing.values()) if is_reversed else (right, [*missing.values()][::-1])
        )
        advice = (
            ". If the port holds its weights in another form, pass partial_weights=convert, starting "
            f"from:\n{partial_converter(port, *names)}"
        )
        raise ValueError(
            f"the models' weights do not pair up; {'; '.join(listed)}. Compare the layers' sizes and "
            f"options, such as use_bias{advice * bool(next(iter(names)))}"
        )
    findings = [
        Finding(
            kind="structure",
            where=weight.name,
            cause="missing_weight",
            message=f"{weight.free} of its {weight.values.size} elements have no counterpart in {theirs}",
            hint="Likely a GRU without the bias that the reset gate multiplies. `nnx.GRUCell` has none."
            if weight.gates == 3 and weight.values.ndim == 1
            else "",
        )
        for weight in gates
    ]
    notes = [
        f"Only {side} has {join_names(names, 6)}, which has no effect on the outputs."
        for side, names in idle.items()
        if names
    ]
    if executed.kept:
        notes.append(
            f"{ours} has no array for {join_names(executed.kept, 6)}, which kept the port's own values."
        )
    if listed:
        notes.append(f"Not every weight could be paired; {'; '.join(listed)}.")
    return replace(
        pairing,
        findings=pairing.findings + findings,
        notes=pairing.notes + notes,
        idle=idle[ours],
        is_partial=bool(listed),
    )


def transpose_notes(links: Sequence[Link]) -> list[str]:
    """Return a note on the transposes that no built-in layer explains, if there are any."""
    names = list(dict.fromkeys(link.right_name for link in links if link.is_searched))
    if not names:
        return []
    return [f"Search found {join_names(names, 4)} to be transposed. A converter must do that too."]


def _out_of_order(links: Sequence[Link]) -> list[str]:
    """Return a note on the stacks whose layers the port runs out of order, if there are any."""
    offsets: dict[tuple[str, str, object], list[int]] = defaultdict(list)
    for link in links:
        if link.region and link.paired_by != "order":
            key = link.right_name, re.sub(r"\d+", "", link.left_name), link.part
            offsets[key].append(link.region.offset)
    names = list({name: None for (name, *_), found in offsets.items() if found != sorted(found)})
    if not names:
        return []
    return [
        f"The port uses the layers of {join_names(names, 4)} in another order than it holds them. A "
        "converter must stack them as `weight_map` says, unless the port's loop is wrong."
    ]


def _swaps(
    left: Model, right: Model, by_name: dict[str, Link], executed: ExecutionPairing
) -> list[Finding]:
    """Return a finding for each array that the port uses differently from what its name says."""
    ours, theirs = model_names(left, right)
    names = {(link.left_name, link.part): link.right_name for link in by_name.values()}
    links = [
        k
        for k in executed.links
        if k.paired_by != "order" and k.right_name not in executed.unreached
    ]
    roles = {
        k: (_role(k.right_name), source_role(k.left_name, left.arrays[k.left_name].shape, k.part))
        for k in links
    }
    # A name such as "value" proves nothing, unless another array's name has the role that it was given.
    crossed = {pair for pair in roles.values() if all(pair) and pair[0] != pair[1]}
    claimed = {named for named, _ in crossed}
    findings = {}
    for link in links:
        owner = names.get((link.left_name, link.part), link.right_name)
        is_swapped = owner != link.right_name and link.right_name in by_name
        is_swapped &= not by_name.keys() < {*right.parameters} or bool(_role(link.right_name))
        if is_swapped or (roles[link] in crossed and roles[link][1] in claimed):
            rows = f"[{link.part.start}:{link.part.stop}]" if isinstance(link.part, Part) else ""
            findings[link.right_name] = Finding(
                kind="structure",
                where=link.right_name,
                cause="swapped_weights",
                message=f"{theirs} uses it as {ours} uses {link.left_name}{rows}, "
                "though the names say otherwise",
                hint="Likely two weights that the port uses swapped, such as q and k, or gate and up.",
            )
    return list(findings.values())


def _is_rotated(link: Link) -> bool:
    return bool(link.arrangement.regrouping and link.arrangement.regrouping.width == 1)


def _role(name: str) -> str:
    return source_role(name, (), None)
