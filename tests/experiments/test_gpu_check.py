import itertools
import json
import subprocess
import sys

import numpy as np
import pytest

from experiments.benchmarks import NAMES
from experiments.gpu_check import Step, run_steps


@pytest.mark.slow
def test_the_rehearsal_runs_the_kernels_and_every_benchmark_on_each_of_its_sides(
    tmp_path, pytestconfig
):
    command = [
        sys.executable,
        "-m",
        "experiments.gpu_check",
        "--quick",
        "--minutes",
        "30",
        "--out",
        tmp_path,
    ]
    done = subprocess.run(command, cwd=pytestconfig.rootpath)
    steps = json.loads((tmp_path / "results.json").read_text())["steps"]
    assert [step["output"] for step in steps.values() if step["status"] != "passed"] == []
    assert (list(steps), done.returncode) == (["twins", "tests", *NAMES], 0)
    assert "kl/triton/bfloat16 head" in json.dumps(steps["twins"])
    mirrored = itertools.product(
        ["bucket_loss", "slab_adamw", "balance", "memory", "bridges"], ["jax"]
    )
    for name, side in [*mirrored, *itertools.product(NAMES, ["torch"])]:
        ratios = steps[name]["results"]["results"][side]["ratios"].values()
        assert ratios
        assert all(0 < value < np.inf for value in ratios)


def test_it_goes_on_past_a_failure_and_a_step_that_hangs(tmp_path):
    result, metrics = tmp_path / "own.json", tmp_path / "hangs" / "metrics.jsonl"
    metrics.parent.mkdir()
    scripts = {
        "fails": ("raise SystemExit('the cause')", 100),
        "hangs": (
            f"import time; print('{{}}', file=open({str(metrics)!r}, 'w')); time.sleep(600)",
            1,
        ),
        "passes": (f"open({str(result)!r}, 'w').write('{{\"ratio\": 1}}')", 100),
    }
    steps = [
        Step(n, [sys.executable, "-c", code], result, share) for n, (code, share) in scripts.items()
    ]
    run_steps(steps, 60, tmp_path, {})
    found = json.loads((tmp_path / "results.json").read_text())["steps"]
    assert [step["status"] for step in found.values()] == ["failed", "timed out", "passed"]
    assert found["hangs"]["metrics"] == [{}]
    assert (found["fails"]["output"], found["passes"]["results"]) == ("the cause\n", {"ratio": 1})
