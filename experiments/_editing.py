"""Injects a fault into a port by editing one line of a copy of its source."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple


class Fault(NamedTuple):
    """Replaces the first `old` after the start of the class or function `within` by `new`.

    A `held_out` fault was not used to develop the method that locates faults.
    """

    model: str
    name: str
    within: str
    old: str
    new: str
    held_out: bool = False


def edited(module: str, fault: Fault, folder: Path) -> tuple[ModuleType, tuple[str, int]]:
    """Import a copy of the module with the fault, and return it with the fault's file and line."""
    origin = importlib.util.find_spec(module)
    if not (origin and origin.origin):
        raise ValueError(f"{module} is not installed as source")
    text = Path(origin.origin).read_text(encoding="utf-8")
    start = max(text.find(f"\n{keyword} {fault.within}(") for keyword in ("class", "def"))
    at = text.index(fault.old, start if start >= 0 else len(text))
    label = "".join(filter(str.isalnum, fault.name.title()))
    path = folder.resolve() / f"{Path(origin.origin).stem}_{label}.py"
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text(text[:at] + fault.new + text[at + len(fault.old) :], encoding="utf-8")
    spec = importlib.util.spec_from_file_location(f"{module}_{label}", path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = copy = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(copy)
    return copy, (str(path), text.count("\n", 0, at) + 1)
