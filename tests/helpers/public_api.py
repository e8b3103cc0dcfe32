"""Lists every public name, signature and flag. `python -m tests.helpers.public_api` records them."""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import experiments
from parity._cli.commands import Compare, Run

SNAPSHOT = Path(__file__).parents[1] / "public_api.txt"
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


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and (
            len(repr(default)) > 60 or " at 0x" in repr(default)
        ):
            default = Shown("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    return inspect.Signature([plain(x) for x in inspect.signature(function).parameters.values()])


def describe(name, value):
    if not getattr(value, "__module__", "").startswith(OURS) or not callable(value):
        yield name
        return
    yield f"{name}{signature(value.__init__ if inspect.isfunction(getattr(value, '__init__', 0)) else value)}"
    owners = [x for x in getattr(value, "__mro__", ()) if x.__module__.startswith(OURS)]
    for member in sorted(
        {x for owner in owners for x in vars(owner) if x == "__call__" or x[0] != "_"}
    ):
        found = getattr(value, member)
        yield f"{name}.{member}{signature(found) if inspect.isroutine(found) else ''}"


def exported(package):
    module = importlib.import_module(package)
    return {f"{package}.{name}": getattr(module, name) for name in sorted(module.__all__)}


def lines():
    for package in PACKAGES:
        for name, value in exported(package).items():
            yield from describe(name, value)
    commands = {"gradtwin run": Run, "gradtwin compare": Compare}
    for found in pkgutil.walk_packages(experiments.__path__, "experiments."):
        name = found.name.removesuffix(".__main__")
        if not found.ispkg and "._" not in name:
            commands[name] = importlib.import_module(found.name).Settings
    for command, settings in commands.items():
        yield from (f"{command} --{x.name.replace('_', '-')}" for x in dataclasses.fields(settings))


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines()))
