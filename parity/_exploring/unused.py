"""Names the parts of a model that no input has exercised."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from parity._core.arrays import Array
from parity._core.comparison import zero_gradients
from parity._core.conventions import STACKED_EXPERTS
from parity._core.errors import SideError
from parity._core.pytrees import KeyPath
from parity._core.runs import Run
from parity._pairing.by_name import join_names
from parity._pairing.pair import Pair
from parity._pairing.wiring import is_weight


def unused_parts(pair: Pair, zeros: Mapping[KeyPath, Array]) -> list[str]:
    """`zeros` are the gradients that were 0 on the example, and `pair` has the richest inputs tried."""
    lines, frozen = [], pair.frozen()
    zeros = {
        path: rows
        for path, rows in zeros.items()
        if is_weight(path) and path.name not in frozen
        if rows.all() or STACKED_EXPERTS.search(path.name)
    }
    if zeros and pair.variation:
        with suppress(SideError):
            later = zero_gradients(Run(pair.sides[0], pair.inputs.varying(zeros), pair.seed))
            zeros = {path: rows & later[path] for path, rows in zeros.items() if path in later}
    names = [path.name for path, rows in zeros.items() if rows.all()]
    names += [f"{p.name}[{i}]" for p, x in zeros.items() if not x.all() for i in np.flatnonzero(x)]
    if names := list(dict.fromkeys([*names, *pair.pairing.unreached])):
        lines.append(
            f"No input reached {join_names(names, 4)}. Pass inputs that do, or return the outputs that "
            "depend on them."
        )
    if any(model.has_unread_cache() for model in (pair.left, pair.right)):
        lines.append(
            "The model made a KV cache, but never read one. To check decoding, pass `calls=` that decode "
            "step by step."
        )
    return lines
