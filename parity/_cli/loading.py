"""Finds the checks, functions and modules that the command line names."""

import difflib
import pkgutil
import sys
import traceback
import zlib
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from parity._checks.twin import Check, Twin, gather_checks

_BUILT_IN = "parity.twins"


class UsageError(Exception):
    """The command was used incorrectly. The user sees only the message, without a traceback."""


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
        raise UsageError(
            f"{target} defines no parity.Twin or parity.Check, either by itself or in a list"
        )
    return gather_checks(found, seed)


def load_object(reference: str) -> Any:
    """Load the object that `FILE:NAME` refers to."""
    path, _, name = reference.rpartition(":")
    if not (path and name.isidentifier()):
        raise UsageError(f"{reference!r} is not of the form FILE:NAME, such as model.py:forward")
    namespace = run_file(Path(path))
    if name not in namespace:
        public = [known for known in namespace if not known.startswith("_")]
        nearest = difflib.get_close_matches(name, public, n=1)
        raise UsageError(
            f"{path} defines no {name!r}" + (f"; did you mean {nearest[0]!r}?" if nearest else "")
        )
    if isinstance(namespace[name], type):
        raise UsageError(f"{reference} is a class; name an instance of it, or a function")
    return namespace[name]


def run_file(path: Path) -> dict[str, Any]:
    """Import a Python file once, with its folder on `sys.path`, and return its namespace."""
    if not path.is_file():
        raise UsageError(f"{path}: no such file")
    source = path.resolve()
    name = f"gradtwin_{zlib.crc32(bytes(source))}_{source.stem}"
    if name not in sys.modules:
        loader = SourceFileLoader(name, str(source))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(source)
        sys.path.insert(0, str(source.parent))
        try:
            loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(source)
            ]
            line = f", line {frames[-1].lineno}" if frames else ""
            raise UsageError(f"{path}{line}: {type(error).__name__}: {error}") from error
    return vars(sys.modules[name])
