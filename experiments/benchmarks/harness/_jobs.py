"""One measurement. Each has a process of its own, so that none finds anything compiled or allocated."""

import resource
import sys
import time
from typing import Any, NamedTuple


class Job(NamedTuple):
    """`kind` is "floor", "right", "faulty", "untraceable" or "exploring". Only the last explores."""

    model: str
    size: str
    kind: str
    checks: int = 1


def measure(job: Job, seed: int) -> dict[str, Any]:
    """The seconds and compilations of the first check, and the process's peak memory after the last."""
    import jax

    from experiments.benchmarks.harness._subjects import make_subject

    subject = make_subject(job.model, job.size, is_faulty=job.kind == "faulty", seed=seed)
    subject = subject.untraceable() if job.kind == "untraceable" else subject
    events: list[str] = []
    listener: Any = lambda name, *_, **__: events.append(name)  # noqa: E731
    jax.monitoring.register_event_duration_secs_listener(listener)
    start, explore = time.perf_counter(), job.kind == "exploring"
    result: dict[str, Any] = {
        "verdict": subject.floor()
        if job.kind == "floor"
        else subject.verdict(seed, explore=explore),
        "seconds": time.perf_counter() - start,
        "compilations": sum("backend_compile" in name for name in events),
    }
    for _ in range(job.checks - 1):
        subject.verdict(seed, explore=explore)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # in bytes on macOS, and else in KiB
    return result | {"peak_bytes": peak if sys.platform == "darwin" else 1024 * peak}
