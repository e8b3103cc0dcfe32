"""Matches dotted names across the frameworks' naming conventions and the user's `rename`."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

Rename = Mapping[str, str] | Callable[[str], str] | None


def renamer(rename: Rename, known: Collection[str]) -> Callable[[str], str]:
    """`rename` as a function. A mapping replaces runs of whole segments, the longest first."""
    if callable(rename):
        return rename
    if not isinstance(rename, Mapping | None):
        raise TypeError(f"rename is a {type(rename).__name__}; pass a dict or a function of a name")
    table = {old.strip("."): new.strip(".") for old, new in (rename or {}).items()}
    for old in table:
        if not any(f".{old}." in f".{name}." for name in known):
            raise ValueError(
                f"rename has the key {old!r}, which is in none of the original's names; keys are "
                f"names in the torch model, or else in the first model, such as {next(iter(known), '')!r}"
            )
    if not table:
        return lambda name: name
    choices = "|".join(map(re.escape, sorted(table, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^.])({choices})(?![^.])")
    return lambda name: join(*pattern.sub(lambda match: table[match[1]], name).split("."))


class NameIndex:
    """Finds a Flax name exactly, or else after normalising how containers spell their children."""

    def __init__(self, names: Iterable[str]) -> None:
        self._exact = set(names)
        self._normalised: dict[str, list[str]] = {}
        for name in self._exact:
            self._normalised.setdefault(_normalise(name), []).append(name)

    def find(self, name: str) -> str | None:
        if name in self._exact:
            return name
        matches = self._normalised.get(_normalise(name), [])
        return matches[0] if len(matches) == 1 else None


def join(*segments: str) -> str:
    return ".".join(filter(None, segments))


def parent_name(name: str) -> str:
    return name.rpartition(".")[0]


def _normalise(name: str) -> str:
    """Linen writes `blocks.0` as `blocks_0`, and Flax's `Sequential` writes `0` as `layers.0`."""
    name = name.replace("_orig_mod.", "").removesuffix("._orig_mod")  # from `torch.compile`
    name = name.removeprefix("params.").removeprefix("batch_stats.")
    return re.sub(r"(?<![^.])layers\.(?=\d)", "", re.sub(r"_(\d+)(?![^.])", r".\1", name))
