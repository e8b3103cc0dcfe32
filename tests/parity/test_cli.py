import io
import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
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
        (["distil"], "'distil' is not a component (balance, distill"),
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


PORTS = """
import jax.numpy as jnp, torch
from flax import nnx
def original(x, scale): return scale * x.abs()
def port(x, scale): return scale * jnp.abs(x)
def wrong(x, scale): return scale * x
layer = torch.nn.Sequential(torch.nn.Linear(3, 2))
class Port(nnx.Module):
    def __init__(self): self.dense = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    def __call__(self, x): return self.dense(x)
ported = Port()
wide = torch.nn.Linear(3, 4)
plain = lambda p, x: x @ p["w"] + p["b"], {"w": jnp.zeros((3, 2)), "b": jnp.zeros(2)}
def convert(state): return {"w": state["0.weight"].T, "b": state["0.bias"]}
def doubled(model, x, scale): return model(scale * x)
"""


@pytest.fixture
def ports():
    Path("ports.py").write_bytes(b"\xef\xbb\xbf" + PORTS.replace("\n", "\r\n").encode())
    np.savez("pair.npz", scale=2.0, x=np.array([[-1.0, 2, 3]]))
    np.save("x.npy", np.ones((1, 3)))
    np.savez("pickled.npz", np.array([None]))


@pytest.mark.usefixtures("ports")
@pytest.mark.parametrize(
    ("command", "status"),
    [
        ("ports.py:original ports.py:port --inputs pair.npz", 0),
        ("ports.py:original ports.py:wrong --inputs pair.npz", 1),
        ("ports.py:layer ports.py:ported --inputs x.npy --rename 0=dense", 0),
        ("ports.py:layer ports.py:ported --inputs x.npy", 0),
        ("ports.py:layer ports.py:plain --inputs x.npy", 0),
        ("ports.py:plain ports.py:layer --inputs x.npy", 0),
        ("ports.py:layer ports.py:plain --inputs x.npy --weights ports.py:convert", 0),
        ("ports.py:layer ports.py:plain --inputs x.npy --weights loaded", 1),
        (
            "ports.py:layer ports.py:plain --inputs pair.npz "
            "--torch-call ports.py:doubled --jax-call ports.py:doubled",
            0,
        ),
    ],
)
def test_compare_takes_functions_and_modules_and_writes_both_reports(command, status):
    assert main(["compare", *command.split(), "--json", "r.json", "--html", "r.html"]) == status
    assert json.loads(Path("r.json").read_text())["ok"] == (status == 0)
    assert command.split()[1] in Path("r.html").read_text()


@pytest.mark.usefixtures("ports")
def test_what_a_search_finds_can_be_replayed():
    pair = ["compare", "ports.py:original", "ports.py:port"]
    assert main([*pair, "--inputs", "pair.npz", "--search", "found.npz"]) == 1
    assert main([*pair, "--inputs", "found.npz"]) == 1


@pytest.mark.usefixtures("ports")
@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ports.py:original ports.py:port --inputs none.npz", "none.npz"),
        ("none.py:original ports.py:port --inputs pair.npz", "none.py: no such file"),
        ("ports.py:orignal ports.py:port --inputs pair.npz", "did you mean 'original'"),
        ("ports.py ports.py:port --inputs pair.npz", "not of the form FILE:NAME"),
        ("ports.py:original ports.py:port --inputs pickled.npz", "need pickle"),
        ("ports.py:original ports.py:port --inputs x.npy", "missing a required argument: 'scale'"),
        ("ports.py:wide ports.py:ported --inputs x.npy", "left over in torch: weight, bias"),
        ("ports.py:layer ports.py:Port --inputs x.npy", "is a class"),
        ("ports.py:layer ports.py:plain --inputs x.npy --weights kept", "auto, loaded or FILE"),
        ("ports.py:original ports.py:port --inputs pair.npz --weights loaded", "need a module"),
    ],
)
def test_a_wrong_compare_exits_2_with_one_message(capsys, command, message):
    assert main(["compare", *command.split()]) == 2
    line, *converter = capsys.readouterr().err.splitlines()
    assert message in line
    assert converter[:1] in ([], ["def convert(state):"])


@pytest.mark.slow
def test_twins_become_pytest_cases():
    Path("test_mine.py").write_text(
        "import parity, twins\ntest_twins = parity.pytest_cases(twins.TWINS)"
    )
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True, timeout=300
    )
    assert "3 failed, 1 passed" in run.stdout
    assert "test_twins[wrong port/0]" in run.stdout


@pytest.mark.usefixtures("ports")
def test_compare_takes_frameworks_and_what_to_accept():
    Path("near.py").write_text("def near(x, scale): return (1 + 1e-6) * scale.detach() * x.abs()")
    command = "compare ports.py:original near.py:near --inputs pair.npz --frameworks torch torch"
    assert main([*command.split(), "--accept-rtol", "1e-5"]) == 1
    assert main([*command.split(), "--accept-rtol", "1e-5", "--accept-ignore", "scale"]) == 0
    assert main([*command.split(), "--accept-precision", "half"]) == 2


@pytest.mark.slow
def test_workers_give_the_same_reports_in_the_same_order():
    for jobs in "12":
        assert main(["run", "twins.py", "--jobs", jobs, "--json", f"{jobs}.json"]) == 1
    assert Path("1.json").read_text() == Path("2.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("jobs", ["1", "2"])
def test_a_row_reaches_a_pipe_while_later_checks_still_run(jobs):
    Path("waiting.py").write_text(
        "import os, time, parity\n"
        "def wait():\n"
        "    for _ in range(600):\n"
        "        if os.path.exists('seen'): return parity.Report(title='')\n"
        "        time.sleep(0.1)\n"
        "CHECKS = [parity.Check('first', lambda: parity.Report(title='')), parity.Check('last', wait)]"
    )
    command = [sys.executable, "-m", "parity", "run", "waiting.py", "--jobs", jobs]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("first"))
        Path("seen").touch()
        assert "2 of 2 checks agree" in process.stdout.read()


def test_a_name_stays_text_on_any_terminal_and_the_files_are_written(monkeypatch):
    Path("names.py").write_text(
        "import parity\nC = parity.Check('\\u4e2d\\x1b[2J', lambda: parity.Report(title='', notes=['n']))"
    )
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), "cp1252"))
    assert main(["run", "names.py", "--json", "r.json"]) == 0
    sys.stdout.flush()
    assert shown.getvalue().count(rb"\u4e2d\x1b[2J") == 2
    assert json.loads(Path("r.json").read_text())["checks"][0]["title"] == "\u4e2d\x1b[2J"


def test_a_model_that_does_not_take_the_inputs_is_told_of_the_call_flag(capsys):
    Path("attention.py").write_text("import torch\nmodel = torch.nn.MultiheadAttention(2, 1)")
    np.save("x.npy", np.ones((3, 2)))
    assert main(["compare", "attention.py:model", "attention.py:model", "--inputs", "x.npy"]) == 2
    assert "--torch-call" in capsys.readouterr().err


def test_the_version_is_printed(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"gradtwin {metadata.version('gradtwin')}\n"
