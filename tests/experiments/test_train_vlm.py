import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.helpers.ranks import LOOPBACK, free_port, run_together

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def command(out, *flags, ranks=1):
    launcher = [
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    return [
        sys.executable,
        *(launcher if ranks > 1 else []),
        "-m",
        "experiments.train_vlm",
        "--quick",
        "--out",
        out,
        *flags,
    ]


def finish(out, *flags, ranks=1):
    run_together([command(out, *flags, ranks=ranks)])
    return json.loads((out / "summary.json").read_text())["results"], (
        out / "metrics.jsonl"
    ).read_text()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    return out, *finish(out)


def test_two_ranks_end_where_one_does_and_one_resumes_from_them(alone, tmp_path):
    expected = pytest.approx(alone[1]["final_loss"], rel=1e-3)
    assert finish(tmp_path, "--shard", "2", ranks=2)[0]["final_loss"] == expected
    shutil.rmtree(tmp_path / "checkpoints/step-00000030")
    results, metrics = finish(tmp_path, "--micro-batches", "3")
    assert results["final_loss"] == expected
    assert [json.loads(line)["step"] for line in metrics.splitlines()] == list(range(1, 31))


def test_a_finished_rank_has_written_everything_and_skips_pythons_shutdown(alone, tmp_path):
    shutil.copytree(alone[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "summary.json").unlink()
    script = (
        "import atexit, os, runpy; atexit.register(os._exit, 3); "
        "runpy.run_module('experiments.train_vlm', run_name='__main__')"
    )
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    done = subprocess.run(
        [sys.executable, "-c", script, "--quick", "--out", tmp_path],
        cwd=ROOT,
        env=LOOPBACK | address | {"RANK": "0", "WORLD_SIZE": "1", "PYTHONUNBUFFERED": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith(f"Wrote {tmp_path}\n")
    assert json.loads((tmp_path / "summary.json").read_text())["results"] == alone[1]


def test_each_backend_resumes_the_other_and_they_end_where_torch_does(alone, tmp_path):
    shutil.copytree(alone[0], tmp_path, dirs_exist_ok=True)
    for step in 20, 30:
        shutil.rmtree(tmp_path / f"checkpoints/step-000000{step}")
    assert finish(tmp_path, "--stop-at", "4")[0]["steps"] == 4
    finish(tmp_path, "--backend", "jax", "--cpu-devices", "2", "--stop-at", "23")
    results, metrics = finish(tmp_path)
    assert results["final_loss"] == pytest.approx(alone[1]["final_loss"], rel=1e-3)
    assert [json.loads(line)["step"] for line in metrics.splitlines()] == list(range(1, 31))


@pytest.mark.parametrize("flags", [("--lr", "0.1"), ("--seed", "1")], ids=str)
def test_changed_settings_get_one_line(alone, flags):
    done = subprocess.run(
        command(alone[0], *flags), cwd=ROOT, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 2
    assert f"other settings: {flags[0][2:]} was" in done.stderr


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_killed_at_ten_random_moments_it_ends_where_an_uninterrupted_run_does(alone, tmp_path):
    draws = random.Random(0)
    partial = "checkpoints/.partial*/arrays"
    within_saves = 0
    for kill in range(10):
        began = time.time()
        watched = partial if kill % 2 else "metrics.jsonl" if kill else "teacher"
        process = subprocess.Popen(command(tmp_path, "--save-every", "1"), cwd=ROOT, env=LOOPBACK)
        try:
            wait_for(lambda path=watched, since=began: changed(tmp_path, path, since), process)
            time.sleep(draws.uniform(0, 0.02 if kill % 2 else 0.5))
        finally:
            process.kill()
        assert process.wait() == -9
        within_saves += changed(tmp_path, partial, began)
    assert within_saves >= 2
    assert finish(tmp_path) == alone[1:]


def changed(folder, pattern, since):
    try:
        return any(path.stat().st_mtime >= since for path in folder.glob(pattern))
    except FileNotFoundError:
        return False
