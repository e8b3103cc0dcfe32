import pytest
import torch

import parity
from parity._cli import main


def precisions():
    cudnn = torch.backends.cudnn
    return [flags.fp32_precision for flags in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)]


def test_on_a_gpu_tf32_is_off_for_the_block_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    before = precisions()
    with parity.on_device("cuda"):
        assert (parity.current_device(), precisions()) == ("cuda", ["ieee"] * 3)
    assert (parity.current_device(), precisions()) == ("cpu", before)
    assert "tf32" in before


def test_without_a_gpu_the_command_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["run", "--device", "cuda"]) == 2
    assert "torch finds no GPU" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_twins_agree_on_a_gpu():
    assert main(["run", "--device", "cuda"]) == 0
