"""The subcommands of `gradtwin`: their flags, and the reports that each makes."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import tyro

from parity._checks.functions import compare
from parity._checks.modules import compare_modules
from parity._checks.search import search
from parity._cli.loading import UsageError, components, load_object
from parity._cli.workers import (
    Selection,
    available_cores,
    quick_compilation,
    run_here,
    run_in_workers,
)
from parity._core.accept import Accept
from parity._core.input_files import load_inputs, save_inputs
from parity._core.inputs import parameter_names
from parity._core.side import Framework
from parity._models import Layout, framework_of
from parity._report import Report


@dataclass(frozen=True, kw_only=True)
class _Command:
    json: Path | None = None
    """Also write the reports to this JSON file."""
    html: Path | None = None
    """Also write the reports to this self-contained HTML page."""
    seed: int = 0
    """The seed for the random cotangents and perturbations."""
    device: str | None = None
    """Where torch runs, such as cuda. The default is the model's device. JAX uses its own default."""


@dataclass(frozen=True, kw_only=True)
class Run(_Command):
    """Run twin checks, and print one row for each."""

    targets: Annotated[
        tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="COMPONENT|FILE")
    ] = ()
    """gradtwin's components, or Python files that define twins. The default is every component."""
    match: str = ""
    """Run only the checks whose name contains this text."""
    jobs: int | None = None
    """The number of processes. The default is one per core for whole components on a CPU, else 1."""

    def reports(self) -> Iterator[tuple[int, Report]]:
        targets = self.targets or tuple(components())
        is_built_in = set(targets) <= set(components()) and self.device in (None, "cpu")
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"--jobs is {self.jobs}; it must be 1 or more")
        selection = Selection(targets, self.match, self.seed, self.device)
        if self.jobs == 1 or (self.jobs is None and (self.match or not is_built_in)):
            return run_here(selection)
        flags = quick_compilation() if is_built_in else []
        return run_in_workers(selection, self.jobs or available_cores(), flags)


@dataclass(frozen=True, kw_only=True)
class Compare(_Command):
    """Compare two functions, or two models."""

    torch: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FILE:NAME")]
    """The original: a function, a module, or a tuple (apply, params)."""
    jax: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="FILE:NAME")]
    """The port, of any of the same kinds."""
    inputs: Path
    """An .npz or .npy file that holds the arguments."""
    rename: Annotated[tuple[str, ...], tyro.conf.arg(metavar="TORCH=FLAX ...")] = ()
    """For modules: pairs of names that differ, such as fc1=Dense_0."""
    layout: Layout = "auto"
    """For modules: whether Flax has the channels last."""
    train: bool = False
    """For modules: compare in training mode."""
    weights: Annotated[str, tyro.conf.arg(metavar="auto|loaded|FILE:NAME")] = "auto"
    """For modules: pair and copy the weights, keep each model's own, or run this converter."""
    partial_weights: Annotated[str | None, tyro.conf.arg(metavar="FILE:NAME")] = None
    """For modules: a converter for only some of the port's arrays."""
    torch_call: Annotated[str | None, tyro.conf.arg(metavar="FILE:NAME")] = None
    """For modules: a function (module, *args) that calls the torch module."""
    jax_call: Annotated[str | None, tyro.conf.arg(metavar="FILE:NAME")] = None
    """For modules: a function (module, *args) that calls the JAX model."""
    calls: Annotated[tuple[str, str] | None, tyro.conf.arg(metavar="FILE:NAME FILE:NAME")] = None
    """For modules: such a function for each model, in their order."""
    explore: bool = True
    """Whether to also try a module on other batches, lengths and scales, and a kernel on other sizes."""
    counterexample: Path | None = None
    """For modules: save the inputs of a variation that differs to this .npz file."""
    search: Path | None = None
    """For functions: search for failing inputs, and save the smallest to this .npz file."""
    frameworks: tuple[Framework, Framework] | None = None
    """For functions: their frameworks, if not torch and jax."""
    accept_rtol: float | None = None
    """Allow this relative difference, such as a solver's tolerance."""
    accept_precision: str | None = None
    """Allow a lower precision, such as bfloat16."""
    accept_ignore: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME ...")] = ()
    """Leave out these outputs and gradients, named as in a report."""
    accept_only_at: Path | None = None
    """An .npy file with a mask that is true where the outputs are to be compared."""

    def reports(self) -> Iterator[tuple[int, Report]]:
        self.inputs.stat()  # fail early, since the user's code may be slow to load
        try:
            (only_at, *_) = load_inputs(self.accept_only_at) if self.accept_only_at else [None]
            accept = Accept(self.accept_rtol, self.accept_precision, self.accept_ignore, only_at)
            original, port = load_object(self.torch), load_object(self.jax)
            are_models = framework_of(original) and framework_of(port)
            report = (self._models if are_models else self._functions)(original, port, accept)
        except (TypeError, ValueError) as error:
            raise UsageError(str(error)) from error
        report.title = f"{self.torch} against {self.jax}"
        if (path := self.search or self.counterexample) and report.counterexample is not None:
            save_inputs(path, *report.counterexample)
            report.notes.append(f"To reproduce this, pass --inputs {path}")
        yield 0, report

    def _models(self, original: Any, port: Any, accept: Accept) -> Report:
        if self.search is not None:
            raise UsageError("--search takes two functions, not modules")
        if malformed := [item for item in self.rename if "=" not in item]:
            raise UsageError(f"--rename has {malformed[0]!r}; write TORCH=FLAX, as in fc1=Dense_0")
        if self.weights not in ("auto", "loaded") and ":" not in self.weights:
            raise UsageError(f"--weights is {self.weights!r}; write auto, loaded or FILE:NAME")
        weights: Any = load_object(self.weights) if ":" in self.weights else self.weights
        calls = {"torch": self.torch_call, "jax": self.jax_call}
        loaded = {framework: load_object(name) for framework, name in calls.items() if name}
        framework = self._frameworks(original, port)[0]
        by_model = self.calls and [load_object(name) for name in self.calls]
        call = by_model[0] if by_model else loaded.get(framework)
        advice = f". Pass --{framework}-call with a function (module, *args) that calls it on them"
        return compare_modules(
            original,
            port,
            *self._arguments(partial(call, None) if call else _forward_of(original), advice),
            weights=weights,
            partial_weights=load_object(self.partial_weights) if self.partial_weights else None,
            torch_call=loaded.get("torch"),
            jax_call=loaded.get("jax"),
            calls=by_model,
            explore=self.explore,
            layout=self.layout,
            rename=dict(item.split("=", 1) for item in self.rename),
            train=self.train,
            accept=accept,
            seed=self.seed,
        )

    def _functions(self, original: Any, port: Any, accept: Accept) -> Report:
        if self.rename or self.train or self.layout != "auto":
            raise UsageError("--rename, --layout and --train need a module on both sides")
        if self.weights != "auto" or self.torch_call or self.jax_call:
            raise UsageError("--weights, --torch-call and --jax-call need a module on both sides")
        if self.calls or self.counterexample:
            raise UsageError("--calls and --counterexample need a module on both sides")
        args, frameworks = self._arguments(_forward_of(original)), self._frameworks(original, port)
        check: Callable[..., Report] = (
            search if self.search else partial(compare, explore=self.explore)
        )
        return check(original, port, *args, frameworks=frameworks, accept=accept, seed=self.seed)

    def _frameworks(self, original: Any, port: Any) -> tuple[Framework, Framework]:
        first, second = self.frameworks or ("torch", "jax")
        known = framework_of(original) or first, framework_of(port) or second
        if self.frameworks not in (None, known):
            raise UsageError(f"--frameworks is {first} {second}, but these are {' '.join(known)}")
        return known

    def _arguments(self, fn: Any, advice: str = "") -> tuple[Any, ...]:
        args = load_inputs(self.inputs, parameter_names(fn))
        try:
            signature = inspect.signature(fn)
        except (TypeError, ValueError):  # a built-in function has none
            return args
        try:
            signature.bind(*args)
        except TypeError as error:
            raise UsageError(
                f"{self.inputs} holds {len(args)} arguments, which {self.torch} does not accept: "
                f"{error}{advice}"
            ) from None
        return args


def _forward_of(model: Any) -> Any:
    """A function whose signature names the model's inputs."""
    if isinstance(model, tuple | list) and framework_of(model):
        is_linen = framework_of(model[0]) is not None and hasattr(model[0], "bind")
        return model[0] if is_linen else partial(model[0], None)
    return model.forward if framework_of(model) == "torch" else model
