"""Tries other batch sizes, which show rows that mix, and padding, which shows positions that ignore it."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from parity._core.accept import aligned
from parity._core.arrays import is_constant
from parity._core.errors import SideError
from parity._core.pytrees import KeyPath
from parity._exploring.example import Arrays
from parity._exploring.trials import Explorer, Failure, Trial


def explore_rows(explorer: Explorer) -> Failure | None:
    if (rows := explorer.example.rows) is None:
        return None

    def attempt(count: int) -> Trial:
        return explorer.attempt(explorer.varied(explorer.example.with_rows(count)))

    for count in sorted({1, 5 if rows == 3 else 3} - {rows}):
        trial = attempt(count)
        if trial.outcome == "differ" and rows == 1 and (smaller := attempt(2)).outcome == "differ":
            count, trial = 2, smaller
        trial = explorer.confirmed(trial)
        if trial.outcome == "differ":
            return Failure(
                trial.pair, f"They agree on a batch of {rows}, and differ on one of {count}."
            )
        explorer.takes_one_row |= count == 1 and trial.outcome == "agree"
        if trial.outcome == "agree" and count > rows:
            explorer.largest = dict(trial.pair.variation)
        if trial.outcome == "unsupported":
            explorer.untested.append(
                f"On a batch of {count} the port {trial.reason}, so rows that mix may have gone unseen."
            )
            break
    return None


def explore_padding(explorer: Explorer) -> Failure | None:
    example = explorer.example
    for mask in (mask for mask in example.masks if example.arrays[mask].shape[1] > 1):
        for side in "right", "left":
            arrays, trial = explorer.largest, _padded(explorer, explorer.largest, mask, side)
            if trial.outcome == "differ" and arrays is not example.arrays:
                smaller = _padded(explorer, example.arrays, mask, side)
                arrays, trial = (
                    (example.arrays, smaller) if smaller.outcome == "differ" else (arrays, trial)
                )
            if (trial := explorer.confirmed(trial)).outcome == "differ":
                rows, length = arrays[mask].shape
                note = f"They differ at real tokens once {mask.name} pads a row on the {side}"
                return Failure(trial.pair, f"{note}, in a batch of {rows} x {length} tokens.")
            if trial.outcome == "unsupported":
                explorer.untested.append(f"With padding, the port {trial.reason}.")
                break
    if idle := [path for path in example.unnamed_masks if is_constant(example.arrays[path])]:
        explorer.untested.append(
            f"One value fills {idle[0].name}, so nothing was masked. Pass a padded row, or call the "
            "argument `attention_mask` or `key_padding_mask`."
        )
    return None


def _padded(explorer: Explorer, unpadded: Arrays, mask: KeyPath, side: str) -> Trial:
    """Padded positions rightly differ, and so does an output without positions that they enter."""
    arrays, is_real = explorer.example.padded(unpadded, mask, side, explorer.settings.pad_id())
    pair = explorer.varied(arrays, is_real)
    trial = explorer.attempt(pair)
    if trial.outcome != "differ":
        return trial
    original = int(pair.is_reversed)
    outputs = trial.runs[original].outputs
    tainted = [path for path, array in outputs.items() if aligned(is_real, array.shape) is None]
    with suppress(SideError):
        refilled = explorer.varied(explorer.example.padded(unpadded, mask, side, None)[0], is_real)
        other = explorer.run(refilled, original).outputs if tainted else {}
        tainted = [path for path in tainted if not np.array_equal(outputs[path], other[path])]
    if all(quantity.path in tainted for quantity in trial.failures):
        return Trial("agree", pair)
    ignored = [*pair.accept.ignore, *(path.name for path in tainted)]
    has_positions = any(aligned(is_real, array.shape) is not None for array in outputs.values())
    accept = replace(pair.accept, ignore=ignored, only_at=is_real if has_positions else None)
    return trial._replace(pair=pair.with_inputs(arrays, accept))
