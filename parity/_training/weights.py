"""Puts two models' weights side by side, under the left model's names and in its layout."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from parity._core.accept import check_ignored, is_ignored
from parity._core.arrays import Array, is_inexact
from parity._pairing.buffers import paired_buffers
from parity._pairing.links import Link, assemblies, invert_links
from parity._pairing.pair import Pair


class Alignment:
    """The linked arrays of a pair, less those that the user ignores.

    Attributes:
        unlinked: The parameters of either model that have no counterpart to compare with.
    """

    def __init__(self, pair: Pair) -> None:
        self._pair, left, right = pair, pair.left, pair.right
        links = [*pair.pairing.links]
        known = {link.right_name for link in links}
        buffers = paired_buffers(left, right, links, pair.rename)
        links += [link for link in buffers if link.right_name not in known]
        check_ignored(pair.accept, [*left.arrays, *right.arrays])
        self._all_links, self._links = links, defaultdict[str, list[Link]](list)
        for link in links:
            is_saved = link.left_name not in left.non_persistent
            if is_saved and not is_ignored(link.left_name, pair.accept.ignore):
                self._links[link.left_name].append(link)
        linked = {name for link in links for name in (*link.sources, link.right_name)}
        self.unlinked = [
            name
            for model in (left, right)
            for name in model.parameters
            if not (name in linked or name in model.frozen or is_ignored(name, pair.accept.ignore))
        ]

    def starts(self, factor: int = 1) -> list[dict[str, Array]]:
        """Each model's arrays with the original's values, which the port's dtype has not rounded.

        Args:
            factor: For the trained parameters that both models hold.
        """
        pair = self._pair
        left, right = (
            {n: model.values(n) for n in model.arrays} for model in (pair.left, pair.right)
        )
        if pair.owner == "right":
            wide = {n: x.astype(float) if is_inexact(x) else x for n, x in left.items()}
            left |= invert_links(self._all_links, wide.__getitem__, right.__getitem__)
        elif pair.owner == "left":
            right |= {n: make(left) for n, make in assemblies(self._all_links, right).items()}
        trained = {*pair.left.parameters} - pair.frozen()
        links = [link for link in self._all_links if link.left_name in trained and factor != 1]
        left |= {name: factor * left[name] for link in links for name in link.sources}
        right |= {link.right_name: factor * right[link.right_name] for link in links}
        return [left, right]

    def aligned(self, side: int, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """A weight that the right model holds in several pieces is flat."""
        found = {}
        for name, links in self._links.items():
            held = (k.extract(arrays[k.right_name]) if side else k.value(arrays) for k in links)
            pieces = [k.arrangement.to_left(x) for k, x in zip(links, held, strict=True)]
            found[name] = np.concatenate(pieces, None) if pieces[1:] else np.asarray(pieces[0])
        return found
