import numpy as np
import pytest
import torch
from flax import nnx
from transformers import GPT2LMHeadModel

import parity
from experiments.port_gpt2._model import Gpt2


def test_the_right_port_agrees_and_each_mistake_is_placed(run_quick):
    results, _ = run_quick("port_gpt2")
    assert [result["verdict"] for result in results.values()] == ["agree"] + 5 * ["differ"]
    assert all(result["first_divergence"] == result["expected"] for result in results.values())
    assert results["none"]["judged_at"] == "float64"
    assert "epsilon=1e-05" in results["epsilon"]["hint"]
    assert "approximate=True" in results["gelu"]["hint"]


@pytest.mark.slow
@pytest.mark.download
def test_real_weights_copied_to_flax_give_the_same_logits():
    original = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    port = parity.copy_weights(
        original, Gpt2(original.config, {}, nnx.Rngs(0)), rename={"transformer": ""}
    )
    tokens = np.array([[464, 3290, 318]])
    expected = original(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(port(tokens), expected, rtol=1e-4)
