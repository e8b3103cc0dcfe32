"""The settings that both sides' balancers share, and the checks of a step's arguments."""

from collections.abc import Callable, Iterable
from typing import Any

from twinspec.balance._records import WeightingInputs
from twinspec.balance._settings import COMBINERS, WEIGHTINGS, CustomWeighting
from twinspec.balance._terms import LAST_STEP, LossTerm, checked_terms
from twinspec.balance._weighting import Weighting
from twinspec.checks import check_integer
from twinspec.optim import suggestion


class BalancerBase:
    """Checks and holds the arguments that each side's `Balancer` describes."""

    def __init__(
        self,
        terms: Iterable[LossTerm],
        weighting: str | Weighting | Callable[[WeightingInputs], Any],
        combiner: str | Callable[[Any], Any],
        seed: int,
        diagnostics_every: int | None,
    ) -> None:
        self.terms, self.main = checked_terms(terms)
        self.weighting = _checked_weighting(weighting)
        # A built-in combiner also needs the seed, the step and the main term, so it is called by name.
        if "_impl.balance._combiners" in getattr(combiner, "__module__", ""):
            combiner = combiner.__name__  # type: ignore[union-attr]
        if not callable(combiner):
            _check_name("combiner", combiner, COMBINERS)
        if self.main is None and (self.weighting.needs_main or combiner == "protect_main"):
            method = self.weighting.name if self.weighting.needs_main else combiner
            raise ValueError(
                f"none of the terms {[term.name for term in self.terms]} is main, "
                f"and {method} needs one; give it main=True"
            )
        check_integer("seed", seed, 0, 2**64 - 1)
        if diagnostics_every is not None:
            check_integer("diagnostics_every", diagnostics_every, 1)
        self.combiner = combiner
        self.seed = int(seed)
        self.diagnostics_every = diagnostics_every

    def reads_gradients(self, step: Any) -> Any:
        """Tells whether a step needs each term's own gradient, or only that of the weighted sum.

        Args:
            step: The optimizer step. In JAX it may be traced.

        Returns:
            A bool, which is traced if it depends on a traced step. It ignores diagnostics.

        Examples:
            >>> from torch_impl.balance import Balancer, LossTerm
            >>> balancer = Balancer([LossTerm("pde", main=True), LossTerm("boundary")], "annealing")
            >>> balancer.reads_gradients(10), balancer.reads_gradients(11)
            (True, False)
        """
        return self.combiner != "sum" or self.weighting.reads_gradients(step)

    def diagnostics_due(self, step: Any) -> Any:
        """Tells whether `diagnostics_every` asks for gradient norms and cosines at a step.

        Args:
            step: The optimizer step. In JAX it may be traced.

        Returns:
            A bool, which is traced if it depends on a traced step.

        Examples:
            >>> from torch_impl.balance import Balancer, LossTerm
            >>> balancer = Balancer([LossTerm("fit")], diagnostics_every=100)
            >>> balancer.diagnostics_due(200), balancer.diagnostics_due(250)
            (True, False)
        """
        return self.diagnostics_every is not None and step % self.diagnostics_every == 0


def checked_step(step: Any) -> int:
    """Converts an integer of any framework to a Python one."""
    number = step.item() if getattr(step, "shape", None) == () else step
    check_integer("step", number, 0, LAST_STEP)
    return int(number)


def check_coefficients(shape: tuple[int, ...], count: int) -> None:
    if shape != (count,):
        raise ValueError(
            f"the combiner returned shape {list(shape)}; it must return {count} coefficients, "
            "one for each row of the Gram matrix"
        )


def check_factors(shape: tuple[int, ...], count: int) -> None:
    if shape != (count,):
        raise ValueError(
            f"the weighting returned shape {list(shape)}; it must return {count} factors, "
            "one for each term"
        )


def check_shared_or_features(shared: Any, features: Any) -> None:
    if shared is not None and features is not None:
        raise ValueError(
            "both shared and features were given; the gradients are compared in one place, so pass one"
        )


def _checked_weighting(weighting: Any) -> Weighting:
    if isinstance(weighting, str):
        _check_name("weighting", weighting, tuple(WEIGHTINGS))
        return WEIGHTINGS[weighting]()
    if isinstance(weighting, Weighting) and getattr(weighting, "name", None) in (
        *WEIGHTINGS,
        CustomWeighting.name,
    ):
        return weighting
    if callable(weighting) and not isinstance(weighting, type):
        return CustomWeighting(weighting)
    raise TypeError(
        f"weighting is {weighting!r}; pass a name, settings such as Annealing(), or a function"
    )


def _check_name(kind: str, name: object, known: tuple[str, ...]) -> None:
    if name in known:
        return
    if name in (*WEIGHTINGS, *COMBINERS):
        other = "combiner" if name in COMBINERS else "weighting"
        raise ValueError(f"{kind} is {name!r}, which is a {other}; pass {other}={name!r}")
    raise ValueError(
        f"{kind} is {name!r}; it must be one of {list(known)}{suggestion(name, known)}"
    )
