"""Named checks, for `gradtwin run` and for pytest."""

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
from parity._core.side import Framework
from parity._hints.functions import explain, with_exception_hints
from parity._isolation import isolated
from parity._report import Report, merge_reports

Case = Any  # a tuple of arguments, one lone argument, or a function that returns either


@dataclass(frozen=True)
class Check:
    """A named call that returns a report. It is one row of `gradtwin run`, or one pytest case.

    Use it for a check that a `Twin` cannot express, such as `compare_modules`.

    Attributes:
        name: The name of the row or the test case.
        run: A function without arguments that runs the check and returns its report.

    Examples:
        >>> import numpy as np, torch
        >>> from parity import Check, check_gradients
        >>> check = Check("tanh", lambda: check_gradients(torch.tanh, np.linspace(-1, 1, 4)))
        >>> check.run().verdict
        'agree'
    """

    name: str
    run: Callable[[], Report]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Twin:
    """Two functions that must agree, and the inputs on which to check them.

    `gradtwin run FILE` runs every twin in a Python file, and `pytest_cases` turns twins into tests.

    Attributes:
        name: The prefix of each check's name.
        torch_fn: The first function, as for `compare`.
        jax_fn: The second function.
        cases: The inputs, in a dict by name or in a list. Each case is a tuple of arguments, a single
            argument, or a function that builds either one when the case runs.
        reference: A third implementation, usually a slow and simple one, that both functions must
            match in float64.
        reference_framework: The framework that the reference is written in.
        finite_differences: Whether to also run `check_gradients` on each torch or JAX function.
        frameworks: The frameworks of the two functions, each "torch", "jax" or "numpy".
        accept: Differences to allow.
        modes: The modes for `check_gradients`. Including "forward" implies `finite_differences`.

    Examples:
        >>> import jax, numpy as np, torch
        >>> from parity import Twin
        >>> x = np.linspace(-2, 2, 9)
        >>> twin = Twin("tanh", torch.tanh, jax.numpy.tanh, cases={"small": x, "large": 2 * x})
        >>> [check.name for check in twin.checks()]
        ['tanh/small', 'tanh/large']
        >>> twin.run().verdict
        'agree'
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
        """Make one check for each case, without running any.

        Args:
            seed: The seed for the random cotangents and perturbations.

        Returns:
            The checks, each named `name/case`. A case in a list is named by its index.
        """
        cases = self.cases.items() if isinstance(self.cases, Mapping) else enumerate(self.cases)
        named = {f"{self.name}/{label}": case for label, case in cases}
        return [
            Check(name, partial(self._run_case, name, case, seed)) for name, case in named.items()
        ]

    def run(self, *, seed: int = 0) -> Report:
        """Run every case.

        Args:
            seed: The seed for the random cotangents and perturbations.

        Returns:
            One report that fails if any case does. Each finding's `where` names its case.
        """
        return merge_reports(self.name, (check.run() for check in self.checks(seed=seed)))

    def _run_case(self, name: str, case: Case, seed: int) -> Report:
        built = case() if callable(case) else case
        args = built if type(built) is tuple else (built,)
        with isolated(self.torch_fn, self.jax_fn, self.reference, args=args):
            reports = [*self._comparisons(args, seed), *self._gradient_checks(args, seed)]
        return merge_reports(name, reports)

    def _comparisons(self, args: tuple[Any, ...], seed: int) -> Iterator[Report]:
        """Compare the two sides, and each with the reference. The comparisons share their runs."""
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
        yield explain(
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
    """Turn twins and checks into a parametrized pytest test.

    Args:
        *twins: Twins and checks, or iterables of them.

    Returns:
        A test function with one case for each check. Assign it to a module-level name that starts
        with `test`. A case fails with the readable report unless its verdict is "agree".

    Examples:
        >>> import jax, numpy as np, torch
        >>> from parity import Twin, pytest_cases
        >>> twin = Twin("tanh", torch.tanh, jax.numpy.tanh, cases=[np.linspace(-2, 2, 9)])
        >>> test_twins = pytest_cases(twin)
        >>> test_twins(twin.checks()[0])  # pytest makes this call for each case
    """
    import pytest

    lists = ([one] if isinstance(one, Twin | Check) else one for one in twins)

    @pytest.mark.parametrize("check", gather_checks(itertools.chain(*lists)), ids=str)
    def test_twin(check: Check) -> None:
        __tracebackhide__ = True
        check.run().raise_if_failed()

    return test_twin
