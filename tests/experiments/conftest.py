import json
import subprocess
import sys

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "run_quick" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def run_quick(tmp_path, pytestconfig):
    """Runs an experiment as a user would, and returns its results and its metrics."""

    def run(name, *flags):
        out = tmp_path / "-".join((name, *flags)).replace("/", "")[:80]
        command = [sys.executable, "-m", f"experiments.{name}", "--quick", "--out", out, *flags]
        subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=900)
        summary = json.loads((out / "summary.json").read_text())
        assert summary.keys() == {"settings", "versions", "hardware", "results"}
        assert (out / "figure.png").stat().st_size > 0
        return summary["results"], list(
            map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        )

    return run
