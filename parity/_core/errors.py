"""An exception of the function under test, as a finding."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from parity._core.conventions import MISSING_OPERATOR, NEEDS_A_GPU
from parity._core.kernels import OutOfBoundsError, UninterpretableError
from parity._core.rounding import short_path
from parity._core.side import Side
from parity._core.sources import is_user_code
from parity._report import Finding

_MASK_IT = (
    "Likely a missing or wrong mask, stride or grid. A GPU would use whatever lies there, or crash."
)


class SideError(Exception):
    """The function under test raised. It becomes a finding, and never reaches the caller.

    Attributes:
        lacks_operator: Whether the CPU has no kernel for a dtype.
        cannot_run_here: Whether it needs a GPU, so that the error says nothing about the code.
        site: The lines of an access out of bounds.
    """

    def __init__(self, side: Side, error: BaseException) -> None:
        text = "".join(traceback.format_exception_only(error)).strip()
        super().__init__(
            re.sub(r"^parity\._\S+: ", "", text)
        )  # the harness's own errors say it all
        self.site = error.site(side.name) if isinstance(error, OutOfBoundsError) else None
        frames = traceback.extract_tb(error.__traceback__)
        is_placed = isinstance(error, OutOfBoundsError | UninterpretableError)
        own = [x for x in frames if is_user_code(x.filename) and not is_placed][-1:]
        self._place = "".join(f" (at {short_path(x.filename)}:{x.lineno})" for x in own)
        message = str(self)[:2000] + self._place
        self.finding = Finding(kind="exception", where=side.name, message=message)
        self.is_in_backward = isinstance(error, OutOfBoundsError) and error.is_in_backward
        if self.site:
            self.finding = replace(self.finding, cause="out_of_bounds", hint=_MASK_IT)
        # Code that raises such an error by itself does so at a `raise` statement of its own.
        frame = frames[-1]
        is_own = (frame.line or "").startswith(("raise", "assert")) and "/jax" not in frame.filename
        # A CPU may lack a kernel that the user's device has. On that device, there is no excuse.
        is_missing = bool(MISSING_OPERATOR.search(str(error)))
        self.lacks_operator = is_missing and not is_own and not side.accelerator()
        needs_gpu = NEEDS_A_GPU.search(f"{error}\n{frame.line}") and not side.accelerator()
        self.cannot_run_here = isinstance(error, UninterpretableError) or bool(needs_gpu)

    @property
    def summary(self) -> str:
        return str(self).splitlines()[0][:200] + self._place


@contextmanager
def raising_side_errors(side: Side) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise SideError(side, error) from error
