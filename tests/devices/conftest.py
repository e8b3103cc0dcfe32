import contextlib

import jax
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode


class WithoutFloat64(TorchDispatchMode):
    """Makes a CUDA device refuse float64, as Apple's MPS does."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for x in jax.tree.leaves(result):
            if torch.is_tensor(x) and x.is_cuda and x.dtype == torch.float64:
                raise TypeError("this device has no float64")
        return result


@pytest.fixture(params=["with float64", "without float64"])
def any_gpu(request):
    with WithoutFloat64() if request.param == "without float64" else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _full_precision(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with jax.default_matmul_precision("highest"):
        yield
