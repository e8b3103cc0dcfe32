import json
import sys
from pathlib import Path

import pytest

from parity._cli import main

TWINS = """
import jax.numpy as jnp, numpy as np, torch, parity
x = np.linspace(1, 2, 5)
good = parity.Twin("[bold]sine", torch.sin, jnp.sin, {"line": x}, finite_differences=True)
TWINS = [
    good,
    parity.Twin("wrong port", torch.sin, jnp.cos, [(x,)]),
    parity.Twin("both wrong", torch.sin, jnp.sin, [x], reference=torch.cos),
    parity.Twin("broken case", torch.sin, jnp.sin, [lambda: 1 / 0]),
]
"""


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("twins.py").write_text(TWINS)
    Path("empty.py").write_text("x = 1")
    Path("broken.py").write_text("x = 1\nimport no_such_module")


def test_agreement_exits_0_with_one_row_for_each_check(capsys):
    assert main(["run", "twins.py", "--match", "sine"]) == 0
    (row,) = [line for line in capsys.readouterr().out.splitlines() if "[bold]sine/line" in line]
    _, error, tolerance, judged_at, verdict = row.split()
    assert float(error) <= float(tolerance)
    assert (judged_at, verdict) == ("float64", "agree")


def test_a_mismatch_exits_1_and_every_check_reaches_the_json():
    assert main(["run", "twins.py", "--json", "out/report.json"]) == 1
    document = json.loads(Path("out/report.json").read_text())
    assert document["ok"] is False
    assert {check["title"]: check["verdict"] for check in document["checks"]} == {
        "[bold]sine/line": "agree",
        "wrong port/0": "differ",
        "both wrong/0": "differ",
        "broken case/0": "differ",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["distil"], "'distil' is not a component (distill"),
        (["missing.py"], "missing.py: no such file"),
        (["empty.py"], "defines no parity.Twin"),
        (["broken.py"], "broken.py, line 2: ModuleNotFoundError"),
        (["twins.py", "--match", "zzz"], "no check's name contains 'zzz'"),
        (["twins.py", "--json", "."], "is a folder"),
    ],
)
def test_wrong_use_exits_2_with_one_message(capsys, arguments, message):
    assert main(["run", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
