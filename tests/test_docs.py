"""Runs every example in the README and the manual."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from parity._cli import main
from tests.helpers.public_api import PAGES, ROOT

FENCE = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def page_case(page):
    marks = [pytest.mark.download] if "from_pretrained(" in page.read_text() else []
    return pytest.param(page, id=str(page.relative_to(ROOT)), marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page_case(page) for page in PAGES])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    """A block with a title is a file. A `gradtwin` line exits as its comment says, or with 0."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    namespace = {"__name__": "example"}
    for language, title, code in FENCE.findall(page.read_text()):
        if title:
            Path(title).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "bash":
            for command, status in re.findall(
                r"^gradtwin ([^#\n]*)(?:# exits (\d))?", code, re.MULTILINE
            ):
                with pytest.raises(SystemExit) as stop:  # `--help` exits by itself
                    sys.exit(main(shlex.split(command)))
                assert stop.value.code == int(status or 0), command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", FENCE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "title", "packages", "fix"),
    [
        (
            "README.md",
            "check_port.py",
            [],
            ("LayerNorm(8, rngs", "LayerNorm(8, epsilon=1e-5, rngs"),
        ),
        (
            "docs/results/real-ports.md",
            "check_llama.py",
            ["build/real_ports"],
            ("500_000", "10_000"),
        ),
    ],
)
def test_a_page_shows_the_report_that_its_script_prints(page, title, packages, fix):
    """`make test-slow` installs the older transformers that the second needs."""
    blocks = [block[1:] for block in FENCE.findall((ROOT / page).read_text())]
    index = [name for name, _ in blocks].index(title)
    (_, script), (_, report) = blocks[index : index + 2]
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{script}\n{script.replace(*fix)}"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(ROOT / p) for p in [*packages, ""])},
        text=True,
        timeout=600,
    )
    expected = f"{report}...torch against jax: agree..."
    assert doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS), printed
