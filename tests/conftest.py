import gc
import os

import hypothesis
import jax
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch needs the GPU too

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the processes that tests start


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if torch.cuda.device_count() < mark.kwargs.get("count", 1):
            pytest.skip("needs a GPU, or more of them")


def pytest_collection_finish():
    gc.freeze()  # else every full collection walks all that the frameworks' imports have made


def pytest_runtest_logfinish():
    """The Trainer and the harness call `gc.collect`, which JAX's growing caches would slow down."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
