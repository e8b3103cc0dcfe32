"""Keeps the processes of a distributed check in step, so that all give one report and none hangs.

They talk through torch's store, since a rank that failed has left the others inside a collective.
"""

import contextvars
import hashlib
import itertools
import pickle
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from parity._core.arrays import Array
from parity._frameworks import is_imported

Weights = dict[str, Array]

_POLL = 0.005  # seconds
_CHECKS = itertools.count()  # every rank makes the same checks in the same order


class RankError(Exception):
    """A loop raised on some rank, or the ranks hold different weights."""


class Ranks:
    def __init__(self) -> None:
        self._store: Any = None
        if is_imported("torch"):
            import torch.distributed as dist

            from parity._frameworks.torch_internals import store_under

            if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
                self._store = store_under(f"parity/{next(_CHECKS)}")
                self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._turns = itertools.count()

    def together(self, step: Callable[[], Weights | None]) -> Weights | None:
        """Run a step on every rank. They must end with the same weights, once those are gathered."""
        if self._store is None:
            return step()
        turn = next(self._turns)
        keys = [f"{turn}/{rank}" for rank in range(self._size)]
        future: Future[Weights | None] = Future()

        def run() -> None:
            try:
                future.set_result(found := step())
                self._store.set(keys[self._rank], pickle.dumps(_digests(found)))
            except (Exception, SystemExit) as error:
                text = "".join(traceback.format_exception_only(error)).strip()
                self._store.compare_set("error", "", f"on rank {self._rank}, {text}")

        # A thread of its own, which is left behind if another rank never joins its collective.
        threading.Thread(target=contextvars.copy_context().run, args=[run], daemon=True).start()
        while not self._store.check(keys):
            if self._store.check(["error"]):
                raise RankError(self._store.get("error").decode())
            wait([Future() if future.done() else future], _POLL)
        first, *others = (pickle.loads(self._store.get(key)) for key in keys)
        for rank, other in enumerate(others, 1):
            if other != first:
                names = [name for name in first if other and first[name] != other[name]]
                raise RankError(
                    f"ranks 0 and {rank} hold different values in {', '.join(names[:3])}; likely "
                    "gradients or statistics that are not reduced over the ranks"
                    if names
                    else f"ranks 0 and {rank} take different numbers of steps"
                )
        return future.result()


def _digests(weights: Weights | None) -> dict[str, bytes]:
    return {name: hashlib.sha256(x.tobytes()).digest() for name, x in (weights or {}).items()}
