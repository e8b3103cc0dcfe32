"""A named pair of functions with the cases that it is checked on."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from parity._backends import Framework, make_side
from parity._checks.functions import compare
from parity._checks.gradients import check_gradients
from parity._core.comparison import compare_sides
from parity._core.inputs import Inputs
from parity._hints.functions import with_exception_hints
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
    """A torch function, its JAX mirror, and the inputs on which they must agree.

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
        finite_differences: Also run `check_gradients` on each side.
    """

    name: str
    torch_fn: Callable[..., Any]
    jax_fn: Callable[..., Any]
    cases: Mapping[str, Case] | Sequence[Case]
    reference: Callable[..., Any] | None = None
    _: KW_ONLY
    reference_framework: Framework = "torch"
    finite_differences: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.cases, Mapping | Sequence):
            raise TypeError(
                f"cases of twin {self.name!r} is a {type(self.cases).__name__}; "
                "pass a dict or list with one tuple of arguments for each case"
            )
        if not self.cases:
            raise ValueError(f"twin {self.name!r} has no cases; give it at least one")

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
        return merge_reports(name, self._reports(args, seed))

    def _reports(self, args: tuple[Any, ...], seed: int) -> Iterator[Report]:
        yield compare(self.torch_fn, self.jax_fn, *args, seed=seed)
        sides: dict[Framework, Callable[..., Any]] = {"torch": self.torch_fn, "jax": self.jax_fn}
        for framework, fn in sides.items():
            if self.reference is not None:
                reference = make_side(
                    self.reference, self.reference_framework, "the reference", "cpu"
                )
                inputs = Inputs.of(args, self.torch_fn)
                side = make_side(fn, framework)
                yield with_exception_hints(
                    compare_sides(side, reference, inputs, seed=seed, accuracy=False).report
                )
            if self.finite_differences:
                yield check_gradients(fn, *args, framework=framework, seed=seed)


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
