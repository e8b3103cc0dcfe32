import json
from dataclasses import make_dataclass

from matplotlib.figure import Figure

from experiments import _run


def test_a_package_that_is_not_installed_does_not_cost_the_results(tmp_path, monkeypatch):
    monkeypatch.setattr(_run, "_PACKAGES", ("numpy", "not-installed"))
    _run.RunFolder(tmp_path, make_dataclass("Settings", [])()).finish({"loss": 1.0}, Figure())
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["results"] == {"loss": 1.0}
    assert summary["versions"]["numpy"]
    assert summary["versions"]["not-installed"] is None
