"""Finds the checks that the command line names."""

import pkgutil
import runpy
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

from parity._twin import Check, Twin

_BUILT_IN = "parity.twins"


class UsageError(Exception):
    """The command was called wrongly. Its message is all that the user sees."""


def components() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(import_module(_BUILT_IN).__path__)]


def load_checks(target: str, seed: int) -> list[Check]:
    """The checks of one of the project's components, or of a user's Python file."""
    if target in components():
        namespace = vars(import_module(f"{_BUILT_IN}.{target}"))
    elif target.endswith(".py") or Path(target).is_file():
        namespace = run_file(Path(target))
    else:
        raise UsageError(
            f"{target!r} is not a component ({', '.join(components())}) or a Python file"
        )
    values = [
        v
        for value in namespace.values()
        for v in (value if isinstance(value, list | tuple) else [value])
    ]
    found = {id(value): value for value in values if isinstance(value, Twin | Check)}.values()
    if not found:
        raise UsageError(f"{target} defines no parity.Twin, by itself or in a list")
    return [
        check
        for one in found
        for check in (one.checks(seed=seed) if isinstance(one, Twin) else [one])
    ]


def run_file(path: Path) -> dict[str, Any]:
    """Run a Python file as a module that can import its neighbours, and return its names."""
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    sys.path.insert(0, str(path.resolve().parent))
    try:
        return runpy.run_path(str(path), run_name=f"gradtwin_{path.stem}")
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)]
        line = f", line {frames[-1].lineno}" if frames else ""
        raise UsageError(f"{path}{line}: {type(error).__name__}: {error}") from error
