import re
import subprocess
import sys

import pytest

from tests.helpers.killed_writers import WRITERS


@pytest.mark.slow
def test_a_kill_loses_nothing_and_the_next_save_clears_what_it_left(pytestconfig):
    """In a process of its own, whose fork server has imported what the writers need."""
    command = [sys.executable, "-m", "tests.helpers.killed_writers", "20"]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    assert len(re.findall(r"nothing lost; [1-9]\d* kills", output)) == len(WRITERS)
