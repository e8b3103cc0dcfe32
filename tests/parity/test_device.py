import jax
import numpy as np
import pytest
import torch

import parity
from parity._cli import main


def precisions():
    cudnn = torch.backends.cudnn
    return [flags.fp32_precision for flags in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]


def older_flags():
    tf32 = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    return *tf32, torch.get_float32_matmul_precision()


@pytest.mark.parametrize("matmul", ["highest", "high"])
def test_on_a_gpu_tf32_is_off_for_the_block_alone(matmul, monkeypatch, request):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision(matmul)
    before = precisions(), older_flags()
    with parity.on_device("cuda"):
        assert (parity.current_device(), precisions()) == ("cuda", ["ieee"] * 3)
        assert older_flags() == (False, False, "highest")
    assert (parity.current_device(), precisions(), older_flags()) == ("cpu", *before)
    assert "tf32" in before[0]


def test_on_a_cpu_the_report_names_no_device():
    assert not parity.compare(torch.neg, jax.numpy.negative, np.ones(2)).notes


def test_without_a_gpu_the_command_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["run", "--device", "cuda"]) == 2
    assert "torch finds no GPU" in capsys.readouterr().err


def test_an_unknown_device_is_named():
    with pytest.raises(ValueError, match="'gpu'"), parity.on_device("gpu"):
        pass
