"""The base class of the weightings' settings."""

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True, kw_only=True)
class Weighting:
    """The settings of a rule that gives each term its weight.

    Examples:
        >>> from twinspec.balance import WEIGHTINGS
        >>> WEIGHTINGS["annealing"]().needs_main
        True
    """

    name: ClassVar[str]
    """Its key in `WEIGHTINGS`, and its name in a saved state."""
    reads_losses: ClassVar[bool] = False
    """Whether a step's weights depend on the losses of that same step."""
    reads_magnitudes: ClassVar[bool] = False
    """Whether it uses the gradients' largest and mean absolute values, in place of their norms."""
    needs_main: ClassVar[bool] = False
    """Whether one term must have `main=True`."""
    extra_numbers: ClassVar[int] = 0
    """How many numbers it keeps for each term in `BalancerState.extra`."""

    def reads_gradients(self, step: Any) -> Any:
        """Tells whether the weighting needs each term's own gradient at a step.

        Args:
            step: The optimizer step. In JAX it may be traced.

        Returns:
            A bool, which is traced if it depends on a traced step.

        Examples:
            >>> from twinspec.balance import Annealing
            >>> [Annealing(every=2).reads_gradients(step) for step in range(4)]
            [True, False, True, False]
        """
        return self._reads_gradients(step)

    def _reads_gradients(self, step: Any) -> Any:
        return False
