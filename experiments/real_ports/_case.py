"""One row of the experiment."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import parity

# Right: the two are meant to agree. Real: they differ as published. Planted: they were made to.
Truth = Literal["right", "real", "planted"]


class Case(NamedTuple):
    """`reason` says, for a real difference, what the two sources show."""

    subject: str
    variant: str
    truth: Truth
    run: Callable[[], parity.Report]
    reason: str = ""

    def is_borne_out_by(self, report: parity.Report) -> bool:
        return report.verdict in (("agree", "precision") if self.truth == "right" else ("differ",))
