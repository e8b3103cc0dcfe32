import pytest

from tests.helpers.killed_writers import WRITERS, kill


@pytest.mark.slow
def test_a_kill_loses_nothing_and_the_next_save_clears_what_it_left(tmp_path_factory):
    for kind in WRITERS:
        assert kill(kind, 20, tmp_path_factory.mktemp(kind.__name__)) > 0
