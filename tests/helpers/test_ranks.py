"""The helper that the multi-process tests stand on."""

import resource
import signal

import pytest
import torch
import torch.distributed as dist

from tests.helpers.ranks import run_on_ranks

pytestmark = pytest.mark.slow


def finish_long_and_short_names_together(rank):
    sent = torch.arange(2.0)
    for group in dist.group.WORLD, dist.new_group():
        for _ in range(200):
            received = torch.zeros(200, 2)
            works = []
            for row in received:
                works += [group.allgather_coalesced([[row]], [sent]), group.barrier()]
            for work in works:
                work.wait()
            assert (received == sent).all()


def test_a_rank_survives_many_collectives_in_flight():
    run_on_ranks(finish_long_and_short_names_together, 1)


def crash(rank):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def test_a_rank_that_crashes_fails_the_test_and_says_where(capfd):
    with pytest.raises(AssertionError, match=r"exit codes \[-11\]"):
        run_on_ranks(crash, 1)
    assert " in crash" in capfd.readouterr().err
