"""The names, defaults and flags that the manual shows. `python -m tests.helpers.public_api` records them."""

import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import experiments
from parity._cli.commands import Compare, Run

ROOT = Path(__file__).parents[2]
SNAPSHOT = ROOT / "tests/public_api.txt"
PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("docs/results/*.md")),
]
OURS = ("twinspec", "torch_impl", "jax_impl", "parity")
COMPONENTS = ("distill", "optim", "balance", "memory", "training", "models")
PACKAGES = [f"{side}_impl.{name}" for side in ("torch", "jax") for name in COMPONENTS]
PACKAGES += [
    "torch_impl.devices",
    "torch_impl.hf",
    "torch_impl.lightning",
    "twinspec.teacher_cache",
    "parity",
]


class Manual:
    def __init__(self):
        self.text = "\n".join(page.read_text() for page in PAGES)
        code = re.findall(r"^```.*?^```$|`[^`\n]+`", self.text, re.MULTILINE | re.DOTALL)
        self.names = set(re.findall(r"(?:--[\w-]+|\w+)", " ".join(code)))

    def argument(self, parameter):
        """An argument as it is recorded: with its default if some line gives both."""
        if parameter.default is parameter.empty:
            return parameter.name
        default = repr(parameter.default).replace("'", '"')
        both = rf"\b{parameter.name}\b.*(?<![\w.]){re.escape(default)}(?!\.?\w)"
        return f"{parameter.name}={default if re.search(both, self.text) else '...'}"

    def signature(self, function):
        shown = [
            self.argument(x)
            for x in inspect.signature(function).parameters.values()
            if x.name in self.names and x.name != "self"
        ]
        return f"({', '.join(shown)})"

    def describe(self, name, value):
        if name.rpartition(".")[2] not in self.names:
            return
        if not getattr(value, "__module__", "").startswith(OURS) or not callable(value):
            yield name
            return
        has_init = inspect.isfunction(getattr(value, "__init__", None))
        yield name + self.signature(value.__init__ if has_init else value)
        owners = [x for x in getattr(value, "__mro__", ()) if x.__module__.startswith(OURS)]
        members = {x for owner in owners for x in vars(owner)}
        for member in sorted(members & (self.names - {"__init__"} | {"__call__"})):
            found = getattr(value, member)
            yield f"{name}.{member}{self.signature(found) if inspect.isroutine(found) else ''}"


def exported(package):
    module = importlib.import_module(package)
    return {f"{package}.{name}": getattr(module, name) for name in sorted(module.__all__)}


def lines():
    manual = Manual()
    for package in PACKAGES:
        for name, value in exported(package).items():
            yield from manual.describe(name, value)
    commands = {"gradtwin run": Run, "gradtwin compare": Compare}
    for found in pkgutil.walk_packages(experiments.__path__, "experiments."):
        name = found.name.removesuffix(".__main__")
        if not found.ispkg and "._" not in name:
            commands[name] = importlib.import_module(found.name).Settings
    for command, settings in commands.items():
        flags = [f"--{x.name.replace('_', '-')}" for x in dataclasses.fields(settings)]
        yield from (f"{command} {flag}" for flag in flags if flag in manual.names)


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines()))
