"""Judges a pair of models: outputs and gradients on their own weights, and then on generic ones."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from parity._checks import generic
from parity._checks.unlinked import check_unlinked
from parity._core.arrays import is_coarser, is_constant, precision_named
from parity._core.comparison import Comparison, compare_sides
from parity._core.usage import check_usage
from parity._models.model import Model
from parity._pairing.matching import with_links
from parity._pairing.pair import Pair

_SEVERITY = ("agree", "inconclusive", "precision", "differ")


class Judgement(NamedTuple):
    """The comparison to report, and the pair with the weights that it was made on.

    `generic` is the pair with generic weights, if it is another one and did no worse.
    """

    pair: Pair
    comparison: Comparison
    generic: Pair | None = None


def judge(pair: Pair) -> Judgement:
    # Gradients are meaningless if the outputs differ, and for a large model they are most of the work.
    if _differs(pair.outputs):
        return Judgement(pair, pair.outputs)
    given = _gradients(pair, pair.outputs, accuracy=True)
    if given.runs is None:
        return Judgement(pair, given)
    was_finite = generic.is_finite(given.runs[pair.is_reversed])
    _release(given)
    is_tried = False
    for arrays, note in generic.generic_weights(*_randomised(pair), pair.seed):
        is_tried = True
        try:
            other = pair.with_weights(arrays)
        except Exception:  # the converter rejects such values
            continue
        # A fault that shows only in the gradients so far may lie in the forward pass all the same.
        found = other.outputs if _differs(given) else _gradients(other, given)
        if not _is_usable(other, found, was_finite):
            continue
        _release(found)
        if _differs(found):
            # Equal weights may also have hidden that the names pair them wrongly.
            may_relink = other.is_paired_by_name and not other.converter
            if may_relink and (relinked := with_links(other)).pairing != other.pairing:
                if not _differs(relinked.outputs) and not relinked.pairing.findings:
                    return judge(replace(pair, pairing=relinked.pairing))
                other = relinked
            found = other.outputs if _differs(other.outputs) else found
        elif _SEVERITY.index(found.report.verdict) <= _SEVERITY.index(given.report.verdict):
            return Judgement(pair, _with_limits_of(found, given), other)
        found.report.notes.insert(0, note)
        return Judgement(other, found)
    given.report.notes += [generic.UNUSABLE] * is_tried
    return Judgement(pair, given)


def with_generic_weights(pair: Pair) -> Pair | None:
    for arrays, _ in generic.generic_weights(*_randomised(pair), pair.seed):
        with suppress(Exception):  # the converter rejects such values
            return pair.with_weights(arrays)
    return None


def _gradients(pair: Pair, earlier: Comparison, *, accuracy: bool = False) -> Comparison:
    comparison = compare_sides(
        *pair.sides,
        pair.inputs,
        seed=pair.seed,
        accept=pair.accept,
        accuracy=accuracy,
        frozen=pair.frozen(),
        setups=earlier.setups,
    )
    if not _differs(comparison):
        check_unlinked(pair, comparison.report)
    if accuracy and comparison.runs and not _differs(comparison):
        check_usage(comparison.runs, comparison.report, pair.accept)
    return comparison


def _randomised(pair: Pair) -> tuple[Model, set[str], set[str]]:
    """The model to randomise, the arrays of it that training could change, and the masks among them."""
    is_right = bool(pair.converter and pair.is_reversed)
    model = pair.right if is_right else pair.left
    # The model's name and the left one's, for each array that both sides hold.
    shared = (
        {k.right_name: k.left_name for k in pair.links}
        if is_right
        else {name: name for link in pair.links for name in link.sources}
    )
    # A converter can pass on any weight, but may leave out a frozen table that the port builds itself.
    learned = {*model.parameters, *model.statistics}
    tables = {name for name in model.frozen if not is_constant(model.values(name))}
    learned = learned - tables if pair.converter else learned & {*shared, *pair.pairing.idle}
    unlearned = generic.unlearned(model, shared)
    assert pair.outputs.runs is not None
    masks = generic.masks_among({shared[n] for n in unlearned}, pair.outputs.runs, pair.inputs)
    return model, learned | unlearned, {name for name in unlearned if shared[name] in masks}


def _is_usable(pair: Pair, found: Comparison, was_finite: generic.Finiteness) -> bool:
    """Whether the original runs on these weights, with finite results wherever it had them before."""
    if found.runs is None:
        original = pair.sides[pair.is_reversed].name
        return not any(finding.where == original for finding in found.report.findings)
    return generic.stays_finite(found.runs[pair.is_reversed], was_finite)


def _with_limits_of(other: Comparison, comparison: Comparison) -> Comparison:
    report = comparison.report
    if is_coarser(*map(precision_named, (other.report.judged_at, report.judged_at))):
        report.judged_at = other.report.judged_at
        report.notes = list(dict.fromkeys([*report.notes, *other.report.notes]))
    zeros = {
        path: rows & other.zeros[path]
        for path, rows in comparison.zeros.items()
        if path in other.zeros
    }
    return comparison._replace(zeros=zeros)


def _differs(comparison: Comparison) -> bool:
    return comparison.report.verdict == "differ"


def _release(comparison: Comparison) -> None:
    if comparison.compared is not None:
        comparison.compared.release()
