"""Reconciles the pairing by name with the pairing by execution, and reports what is uncertain."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from parity._core.conventions import attention_role
from parity._models.model import Model
from parity._pairing.by_execution import ExecutionPairing
from parity._pairing.by_name import NamePairing, join_names, model_names
from parity._pairing.links import Link
from parity._pairing.weight_map import converter
from parity._report import Finding


@dataclass(frozen=True)
class Pairing:
    """The final links. `caveat` is reported only if the outputs then differ."""

    links: list[Link]
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    caveat: str = ""
    unreached: Sequence[str] = ()


def reconcile(left: Model, right: Model, named: NamePairing, executed: ExecutionPairing) -> Pairing:
    """Combine both pairings. If names cover every weight, execution may correct only the layouts.

    Raises:
        ValueError: If a weight that the outputs depend on has no counterpart.
    """
    by_name = {link.right_name: link for link in named.links}

    def is_as_named(link: Link) -> bool:
        other = by_name.get(link.right_name)
        return bool(other and (other.left_name, other.part) == (link.left_name, link.part))

    guessed = [] if executed.is_verified else [k for k in executed.links if k.paired_by == "order"]
    links = [
        link._replace(
            paired_by="name" if is_as_named(link) else "order" if link in guessed else "execution"
        )
        for link in executed.links
    ]
    swaps = _swaps(left, right, by_name, executed) if executed.is_verified else []
    if not named.problems:
        laid_out = {
            link.right_name: link
            for link, found in zip(links, executed.links, strict=True)
            if is_as_named(link) and link.region is None and found not in guessed
        }
        links = list((by_name | laid_out).values())
        return Pairing(links, swaps)
    weights = {*right.parameters, *right.statistics}
    buffers = [k for k in named.links if k.right_name not in weights and k.arrangement.fits]
    unpaired = executed.left_over[1]
    links, notes = (
        [k for k in links if k.right_name not in unpaired] + buffers,
        _out_of_order(links),
    )
    findings, unchecked = _unpaired(left, right, named, executed, links)
    uncertain = [k.right_name for k in guessed if k.right_name not in executed.unreached]
    caveat = ""
    if uncertain := list(dict.fromkeys(uncertain)):
        listed = join_names(uncertain, 4)
        caveat = f"The values diverge before {listed}, so order and shape alone paired them."
        if executed.is_ambiguous:
            caveat += (
                " The first may be paired wrongly. If the port is right up to there, pass "
                f"`weights=convert`, starting from:\n{converter(left, right, links, uncertain)}"
            )
    unreached = [weight.name for weight in executed.left_over[0] if not weight.is_reached]
    unreached += sorted(executed.unreached)
    return Pairing(links, swaps + findings, notes + unchecked, caveat, unreached)


def _unpaired(
    left: Model, right: Model, named: NamePairing, executed: ExecutionPairing, links: list[Link]
) -> tuple[list[Finding], list[str]]:
    """The findings and the notes on the weights that are left over."""
    ours, theirs = model_names(left, right)
    by_name = {weight.name: weight for weight in executed.left_over[0]}
    left_over = [by_name[name] for name in (*left.parameters, *left.statistics) if name in by_name]
    gates = [w for w in left_over if w.is_reached and w.gates and w.taken]
    missing = {
        ours: [weight.name for weight in left_over if weight.is_reached and weight not in gates],
        theirs: [name for name in executed.left_over[1] if name not in executed.unreached],
    }
    if any(missing.values()):
        problems = [
            f"left over in {side}: {join_names(names)}" for side, names in missing.items() if names
        ]
        mismatches = [problem for problem in named.problems if problem.startswith("shapes")]
        raise ValueError(
            f"the models' weights do not pair up; {'; '.join(problems + mismatches)}. Compare the layers' "
            "sizes and options, such as use_bias. If the port holds its weights in another form, "
            f"pass weights=convert, starting from:\n{converter(left, right, links, missing[theirs])}"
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
    notes = []
    if executed.kept:
        notes.append(
            f"{ours} has no array for {join_names(executed.kept, 6)}, which kept the port's own values."
        )
    return findings, notes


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
    findings = {}
    for link in executed.links:
        if link.paired_by == "order" or link.right_name in executed.unreached:
            continue
        owner = names.get((link.left_name, link.part), link.right_name)
        is_swapped = owner != link.right_name and link.right_name in by_name
        is_swapped &= not by_name.keys() < {*right.parameters} or bool(_role(link.right_name))
        roles = _role(link.right_name), _source_role(link, left)
        if is_swapped or (all(roles) and roles[0] != roles[1]):
            rows = f"[{link.part.start}:{link.part.stop}]" if link.part else ""
            findings[link.right_name] = Finding(
                kind="structure",
                where=link.right_name,
                cause="swapped_weights",
                message=f"{theirs} uses it as {ours} uses {link.left_name}{rows}, "
                "though the names say otherwise",
                hint="Likely two weights that are swapped where the port uses them, such as q and k.",
            )
    return list(findings.values())


def _role(name: str) -> str:
    return attention_role(name).replace("qkv", "")


def _source_role(link: Link, left: Model) -> str:
    if link.part is None or attention_role(link.left_name) != "qkv":
        return "" if link.part else _role(link.left_name)
    axis, start, stop, groups = link.part
    length = left.arrays[link.left_name].shape[axis] // groups
    return "q" if start == 0 else "v" if stop == length else "k"
