"""The command, when a check or the user tries to end it."""

import json
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import parity
from parity._cli import main

ENDLESS = """
import os, time, parity
def endless():
    open(f"busy{os.getpid()}", "w").close()
    time.sleep(3600)
CHECKS = [parity.Check("quick", lambda: parity.Report(title=""))]
CHECKS += [parity.Check(f"endless {n}", endless) for n in range(6)]
"""


@pytest.fixture(autouse=True)
def _users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


def test_a_side_that_exits_is_a_finding(tmp_path):
    twin = "parity.Twin('exits', torch.sin, lambda x: sys.exit(0), [torch.ones(2)])"
    (tmp_path / "exits.py").write_text(f"import sys, torch, parity\nTWIN = {twin}")
    assert main(["run", "exits.py", "--json", "out.json"]) == 1
    assert "SystemExit" in (tmp_path / "out.json").read_text()


def test_names_and_messages_stay_text(tmp_path, capsys):
    def port(x):
        raise ValueError("\x1b[2J")

    report = parity.compare(np.sin, port, np.ones(2), frameworks=("numpy", "numpy"))
    assert r"\x1b[2J" in str(report.findings[0])
    check = "parity.Check('a agree\\nb', lambda: 1 / 0)"
    (tmp_path / "forged.py").write_text(f"import parity\nCHECK = {check}")
    assert main(["run", "forged.py"]) == 1
    (row,) = [line for line in capsys.readouterr().out.splitlines() if line.endswith("differ")]
    assert row.startswith(r"a agree\nb")


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "jobs"), [("SIGINT", 1), ("SIGINT", 2), ("SIGTERM", 2)])
def test_a_stopped_run_ends_its_workers_and_keeps_its_results(tmp_path, stop, jobs):
    (tmp_path / "endless.py").write_text(ENDLESS)
    run = subprocess.Popen(
        [sys.executable, "-m", "parity", "run", "endless.py", f"--jobs={jobs}", "--json=out.json"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while len(list(tmp_path.glob("busy*"))) < jobs or not (tmp_path / "out.json").exists():
            assert run.poll() is None
            time.sleep(0.1)
        workers = psutil.Process(run.pid).children()
        run.send_signal(getattr(signal, stop))
        assert b"Traceback" not in run.communicate(timeout=120)[1]
    finally:
        run.kill()
    assert run.returncode == 130
    alive = psutil.wait_procs(workers, timeout=5)[1]
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    saved = json.loads((tmp_path / "out.json").read_text())
    assert (saved["finished"], [check["title"] for check in saved["checks"]]) == (False, ["quick"])
