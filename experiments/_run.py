"""What every script shares: its common flags, its output folder, and the progress bar."""

import dataclasses
import json
import os
import platform
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import rich.progress
import tyro
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from twinspec.files import read_json_lines, replace_atomically, write_json

_PACKAGES = ("gradtwin", "torch", "jax", "flax", "optax", "numpy", "transformers")

ItemT = TypeVar("ItemT")
SettingsT = TypeVar("SettingsT")


class RunFolder:
    """Writes `metrics.jsonl` as a run goes, and `summary.json` and a figure at its end."""

    def __init__(self, path: Path, settings: Any) -> None:
        self.path = path
        self._settings = dataclasses.asdict(settings)
        self._metrics_mode = "w"  # an earlier run's metrics stay until this one has some
        path.mkdir(parents=True, exist_ok=True)

    def log(self, **metrics: Any) -> None:
        with (self.path / "metrics.jsonl").open(self._metrics_mode, encoding="utf-8") as file:
            print(json.dumps(metrics), file=file)
        self._metrics_mode = "a"

    def keep_metrics(self, records: int) -> None:
        """For a resumed run: go on after the earlier one's first `records`."""
        path = self.path / "metrics.jsonl"
        if records and path.exists():
            with replace_atomically(path) as partial:
                partial.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:records]))
            self._metrics_mode = "a"

    def records(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        return [record for _, record in read_json_lines(path)] if path.exists() else []

    def finish(self, results: Mapping[str, Any], figure: Figure) -> None:
        summary = {
            "settings": self._settings,
            "versions": {"python": platform.python_version()}
            | {name: _version(name) for name in _PACKAGES},
            "hardware": hardware(),
            "results": results,
        }
        write_json(self.path / "summary.json", summary, default=str)
        figure.savefig(self.path / "figure.png", dpi=130)
        print(f"Wrote {self.path}")


def _version(package: str) -> str | None:
    """None if it is not installed: most scripts run without transformers."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def hardware() -> dict[str, Any]:
    import torch

    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.processor(),
        "cores": os.cpu_count(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "system": f"{platform.system()} {platform.machine()}",
    }


def progress(items: Iterable[ItemT], description: str, total: int | None = None) -> Iterator[ItemT]:
    yield from rich.progress.track(items, description, total=total, console=Console(stderr=True))


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, title=title, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=None if sys.stdout.isatty() else 140).print(table)


def require_positive(settings: object, *names: str) -> None:
    for name in names:
        if not (value := getattr(settings, name)) > 0:
            raise ValueError(f"--{name.replace('_', '-')} is {value}; it must be above 0")


def run_script(settings_type: type[SettingsT], main: Callable[[SettingsT], object]) -> None:
    """Parse the flags and run. A bad flag or file ends in one line and exit status 2."""
    _share_the_gpu()
    try:
        main(tyro.cli(settings_type))
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)


def _share_the_gpu() -> None:
    """There JAX would take most of the memory at once, and round float32 products as torch does not."""
    import torch

    if torch.cuda.is_available():
        import jax

        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        jax.config.update("jax_default_matmul_precision", "highest")
