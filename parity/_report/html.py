"""Writes reports as one HTML page with no scripts or external resources. All text is escaped."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from parity._report.findings import Measurement
from twinspec.files import replace_atomically


def save_page(path: Path, reports: Sequence[Any]) -> None:
    """Write `Report`s to `path`, with the failures first."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("parity._report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = environment.get_template("page.html").render(reports=reports, LogScale=_LogScale)
    with replace_atomically(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")


class _LogScale:
    """A log axis of whole decades, at most 20, that covers the errors and tolerances."""

    def __init__(self, measurements: Sequence[Measurement]) -> None:
        values = [value for m in measurements for value in (m.error, m.tolerance)]
        decades = [math.log10(value) for value in values if 0 < value < math.inf] or [0]
        self.high = math.floor(max(decades)) + 1
        self.low = max(math.floor(min(decades)) - 1, self.high - 20)

    def position(self, value: float) -> float:
        decade = math.log10(value) if value > 0 else -math.inf
        return min(max((decade - self.low) / (self.high - self.low), 0), 1)

    def ticks(self) -> range:
        return range(self.low, min(self.high, 308) + 1, math.ceil((self.high - self.low) / 6))
