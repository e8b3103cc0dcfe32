"""Every public function, class and method is described in full, by examples that run."""

import doctest
import importlib
import inspect
import pkgutil
import re

import griffe
import pytest

from tests.helpers.public_api import OURS, PACKAGES, exported

SHARED = [f"twinspec.{name}" for name in ("distill", "optim", "balance", "memory", "training")]


def is_ours(value):
    return callable(value) and getattr(value, "__module__", "").startswith(OURS)


def gaps(value, *, shown_by=""):
    """What its docstring lacks. A method needs no example if that of its class calls it."""
    text = inspect.cleandoc(value.__doc__ or "")
    sections = {
        section.kind.value: section.value
        for section in griffe.Docstring(text).parse("google", warnings=False)
    }
    described = {
        entry.name.lstrip("*")
        for kind in ("parameters", "attributes")
        for entry in sections.get(kind, ())
    }
    has_init = inspect.isfunction(getattr(value, "__init__", None))
    signature = inspect.signature(value.__init__ if has_init else value)
    if "text" not in sections:
        yield "a summary"
    yield from sorted(signature.parameters.keys() - described - {"self"})
    returns = not inspect.isclass(value) and signature.return_annotation not in (None, "None")
    if returns and not sections.keys() & {"returns", "yields"}:
        yield "Returns"
    is_call = value.__name__ in ("forward", "__call__")
    is_shown = shown_by and (is_call or re.search(rf"\.{value.__name__}\b", shown_by))
    if "examples" not in sections and not is_shown:
        yield "Examples"


def member_gaps(owner):
    shown = "".join(x.source for x in doctest.DocTestParser().get_examples(owner.__doc__ or ""))
    foreign = [base for base in owner.__mro__[:-1] if not is_ours(base)]
    for name, member in vars(owner).items():
        if name.startswith("_") and name != "__call__":
            continue
        # A framework's hook has the framework's arguments, and is called by the framework.
        is_hook = name not in ("forward", "__call__") and any(hasattr(x, name) for x in foreign)
        if isinstance(member, property) or (is_hook and inspect.isroutine(member)):
            yield name, [] if member.__doc__ else ["a summary"]
        elif inspect.isroutine(getattr(owner, name)) and is_ours(getattr(owner, name)):
            yield name, list(gaps(getattr(owner, name), shown_by=shown))


@pytest.mark.parametrize("package", PACKAGES)
def test_public_docstrings_are_complete(package):
    lacking = {}
    for name, value in exported(package).items():
        if is_ours(value):
            lacking[name] = list(gaps(value))
            for owner in filter(is_ours, getattr(value, "__mro__", ())):
                lacking |= {f"{name}.{member}": found for member, found in member_gaps(owner)}
    assert lacking
    assert {name: found for name, found in lacking.items() if found} == {}


def package_case(package):
    return pytest.param(package, marks=[pytest.mark.download] if package.endswith(".hf") else [])


@pytest.mark.slow
@pytest.mark.parametrize(
    "package", [package_case(x) for x in [*PACKAGES, *SHARED, "twinspec.models"]]
)
def test_docstring_examples_print_what_they_say(package, tmp_path, monkeypatch):
    """Each starts with no names, as it does when a reader pastes it, in a folder of its own."""
    found = pkgutil.walk_packages(
        getattr(importlib.import_module(package), "__path__", []), f"{package}."
    )
    names = [package, *(module.name for module in found if not module.name.endswith("__main__"))]
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name in names:
        for example in doctest.DocTestFinder().find(importlib.import_module(name), globs={}):
            (tmp_path / example.name).mkdir()
            monkeypatch.chdir(tmp_path / example.name)
            runner.run(example)
    assert runner.tries > 0
    assert runner.failures == 0
