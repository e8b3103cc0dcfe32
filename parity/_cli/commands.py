"""The subcommands of `gradtwin`: their flags, and the reports that each makes."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro
from rich.console import Console
from rich.progress import track

from parity._backends.device import Device
from parity._checks.functions import compare
from parity._checks.modules import compare_modules
from parity._checks.search import search
from parity._checks.twin import Check
from parity._cli.loading import UsageError, components, load_checks, load_object
from parity._core.input_files import load_inputs, save_inputs
from parity._core.inputs import parameter_names
from parity._models import Layout
from parity._report import Finding, Report


@dataclass(frozen=True, kw_only=True)
class _Command:
    json: Path | None = None
    """Also write the reports to this JSON file."""
    html: Path | None = None
    """Also write them as one self-contained page."""
    seed: int = 0
    """Chooses the random cotangents and probes."""
    device: Device = "cpu"
    """Where torch runs. JAX uses its default device."""


@dataclass(frozen=True, kw_only=True)
class Run(_Command):
    """Run twin checks, and print one row for each."""

    targets: Annotated[
        tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="COMPONENT|FILE")
    ] = ()
    """The project's components, or Python files that define twins. By default, every component."""
    match: str = ""
    """Run only the checks whose name contains this text."""

    def reports(self) -> list[Report]:
        targets = self.targets or components()
        checks = [check for target in targets for check in load_checks(target, self.seed)]
        chosen = [check for check in checks if self.match in check.name]
        if not chosen:
            raise UsageError(
                f"no check's name contains {self.match!r}; the first is {checks[0].name!r}"
            )
        console = Console(stderr=True)
        steps = track(
            chosen, "Checking", console=console, transient=True, disable=not console.is_terminal
        )
        return [_run(check) for check in steps]


@dataclass(frozen=True, kw_only=True)
class Compare(_Command):
    """Compare a torch function or module with its JAX port."""

    torch: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="TORCH_FILE:NAME")]
    """A function, or an instance of a torch module."""
    jax: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="JAX_FILE:NAME")]
    """A function, an nnx module, or a bound linen module."""
    inputs: Path
    """The arguments: an .npz or .npy file."""
    rename: Annotated[tuple[str, ...], tyro.conf.arg(metavar="TORCH=FLAX ...")] = ()
    """For modules: names that differ."""
    layout: Layout = "auto"
    """For modules: whether Flax has the channels last."""
    train: bool = False
    """For modules: compare in training mode."""
    search: Path | None = None
    """For functions: hunt for failing inputs, and save the smallest to this .npz file."""

    def reports(self) -> list[Report]:
        self.inputs.stat()  # before the user's code takes its time to load
        original, port = load_object(self.torch), load_object(self.jax)
        try:
            report = self._compare(original, port)
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from error
        report.title = f"{self.torch} against {self.jax}"
        return [report]

    def _compare(self, original: Any, port: Any) -> Report:
        if _is_torch_module(port) or _is_flax_module(original):
            raise UsageError("the torch side comes first, and the JAX side second")
        args = self._arguments(original.forward if _is_torch_module(original) else original)
        if _is_torch_module(original) and _is_flax_module(port):
            if self.search is not None:
                raise UsageError("--search takes two functions, not modules")
            if malformed := [item for item in self.rename if "=" not in item]:
                raise UsageError(
                    f"--rename has {malformed[0]!r}; write TORCH=FLAX, as in fc1=Dense_0"
                )
            rename = dict(item.split("=", 1) for item in self.rename)
            return compare_modules(
                original,
                port,
                *args,
                layout=self.layout,
                rename=rename,
                train=self.train,
                seed=self.seed,
            )
        if self.rename or self.train or self.layout != "auto":
            raise UsageError("--rename, --layout and --train need a module on both sides")
        if self.search is None:
            return compare(original, port, *args, seed=self.seed)
        report = search(original, port, *args, seed=self.seed)
        if report.counterexample is not None:
            save_inputs(self.search, *report.counterexample)
            report.notes.append(f"Replay it with --inputs {self.search}")
        return report

    def _arguments(self, fn: Any) -> tuple[Any, ...]:
        args = load_inputs(self.inputs, parameter_names(fn))
        try:
            signature = inspect.signature(fn)
        except (TypeError, ValueError):  # a built-in function has none
            return args
        try:
            signature.bind(*args)
        except TypeError as error:
            raise UsageError(
                f"{self.inputs} holds {len(args)} arguments, which {self.torch} cannot take: {error}"
            ) from None
        return args


def _run(check: Check) -> Report:
    try:
        report = check.run()
    except Exception as error:  # one broken case must not cost the results of the others
        message = f"{type(error).__name__}: {error}"
        report = Report(
            title="", findings=[Finding(kind="exception", where="the case", message=message)]
        )
    report.title = check.name
    return report


def _is_torch_module(value: Any) -> bool:
    return any(kind.__module__.startswith("torch.nn") for kind in type(value).__mro__)


def _is_flax_module(value: Any) -> bool:
    module = value[0] if isinstance(value, tuple) and value else value
    return any(kind.__module__.startswith("flax.") for kind in type(module).__mro__)
