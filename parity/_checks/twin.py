"""A named pair of functions with the cases that it is checked on."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from parity._backends import check_frameworks, make_side, make_sides
from parity._checks.gradients import Modes, check_gradients, check_modes
from parity._core.accept import Accept, checked_accept
from parity._core.comparison import compare_runs, start_runs
from parity._core.inputs import Inputs
from parity._core.isolation import preserve_rng
from parity._core.side import Framework
from parity._hints.functions import explained, with_exception_hints
from parity._report import Report, merge_reports

Case = Any  # a tuple of arguments, one lone argument, or a function that returns either


@dataclass(frozen=True)
class Check:
    """One row of `gradtwin run`, or one pytest case: a name, and a call that returns a report."""

    name: str
    run: Callable[[], Report]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Twin:
    """Two functions, by default in torch and in JAX, and the inputs on which they must agree.

    Example:
        >>> import jax, numpy as np, torch
        >>> twin = Twin("tanh", torch.tanh, jax.numpy.tanh, cases={"line": np.linspace(-2, 2, 9)})
        >>> twin.run().verdict
        'agree'

    Attributes:
        cases: By name or in a list. Each is a tuple of arguments as `compare` takes them, one lone
            argument, or a function that builds either when the case is run.
        reference: A third, slow and obvious version that both sides must match in float64.
        reference_framework: The framework that the reference is written in.
        finite_differences: Also run `check_gradients` on each side that has gradients.
        frameworks: As for `compare`.
        accept: As for `compare`.
        modes: As for `check_gradients`, which "forward" switches on.
    """

    name: str
    torch_fn: Callable[..., Any]
    jax_fn: Callable[..., Any]
    cases: Mapping[str, Case] | Sequence[Case]
    reference: Callable[..., Any] | None = None
    _: KW_ONLY
    reference_framework: Framework = "torch"
    finite_differences: bool = False
    frameworks: tuple[Framework, Framework] = ("torch", "jax")
    accept: Accept | None = None
    modes: Modes = ("reverse",)

    def __post_init__(self) -> None:
        if not isinstance(self.cases, Mapping | Sequence):
            raise TypeError(
                f"cases of twin {self.name!r} is a {type(self.cases).__name__}; "
                "pass a dict or list with one tuple of arguments for each case"
            )
        if not self.cases:
            raise ValueError(f"twin {self.name!r} has no cases; give it at least one")
        check_frameworks(self.frameworks)
        checked_accept(self.accept)
        check_modes(self.modes)

    def checks(self, *, seed: int = 0) -> list[Check]:
        """One check for each case."""
        cases = self.cases.items() if isinstance(self.cases, Mapping) else enumerate(self.cases)
        named = {f"{self.name}/{label}": case for label, case in cases}
        return [
            Check(name, partial(self._run_case, name, case, seed)) for name, case in named.items()
        ]

    def run(self, *, seed: int = 0) -> Report:
        """Every case, in one report."""
        return merge_reports(self.name, (check.run() for check in self.checks(seed=seed)))

    def _run_case(self, name: str, case: Case, seed: int) -> Report:
        built = case() if callable(case) else case
        args = built if type(built) is tuple else (built,)
        with preserve_rng():
            reports = [*self._comparisons(args, seed), *self._gradient_checks(args, seed)]
        return merge_reports(name, reports)

    def _comparisons(self, args: tuple[Any, ...], seed: int) -> Iterator[Report]:
        """Each function is run once, however many others it is compared with."""
        accept = checked_accept(self.accept)
        sides = list(make_sides(self.torch_fn, self.jax_fn, self.frameworks))
        report = Report(title=f"{sides[0].name} against {sides[1].name}")
        if self.reference is not None:
            sides.append(
                make_side(self.reference, self.reference_framework, "the reference", "cpu")
            )
        runs, inputs = start_runs(
            sides, Inputs.of(args, self.torch_fn), report, seed=seed, accept=accept
        )
        if not runs:
            yield with_exception_hints(report)
            return
        yield explained(
            compare_runs((runs[0], runs[1]), inputs, report, accept=accept, accuracy=True)
        )
        for pair in itertools.product(runs[:2], runs[2:]):
            report = Report(title=f"{pair[0].name} against the reference")
            yield compare_runs(pair, inputs, report, accept=accept, accuracy=False).report

    def _gradient_checks(self, args: tuple[Any, ...], seed: int) -> Iterator[Report]:
        for fn, framework in zip((self.torch_fn, self.jax_fn), self.frameworks, strict=True):
            if (self.finite_differences or "forward" in self.modes) and framework != "numpy":
                yield check_gradients(
                    fn, *args, framework=framework, modes=self.modes, accept=self.accept, seed=seed
                )


def gather_checks(items: Iterable[Twin | Check], seed: int = 0) -> list[Check]:
    return [
        check
        for item in items
        for check in (item.checks(seed=seed) if isinstance(item, Twin) else [item])
    ]


def pytest_cases(*twins: Twin | Check | Iterable[Twin | Check]) -> Callable[[Check], None]:
    """A test function with one case for each check. Assign it to a name that starts with `test`."""
    import pytest

    lists = ([one] if isinstance(one, Twin | Check) else one for one in twins)

    @pytest.mark.parametrize("check", gather_checks(itertools.chain(*lists)), ids=str)
    def test_twin(check: Check) -> None:
        __tracebackhide__ = True
        check.run().raise_if_failed()

    return test_twin
