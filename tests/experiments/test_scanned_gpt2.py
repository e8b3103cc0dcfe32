from functools import partial

import numpy as np
import pytest
from transformers import GPT2Config, GPT2LMHeadModel

import parity
from experiments.scanned_gpt2 import _port


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "heads", "depth", "batch"),
    [(32, 4, 3, (1, 16)), (12, 3, 2, (3, 4)), (8, 1, 4, (2, 8))],
)
def test_each_key_bias_finds_its_own_place_although_the_softmax_hides_it(
    width, heads, depth, batch
):
    config = GPT2Config(vocab_size=20, n_positions=16, n_embd=width, n_head=heads, n_layer=depth)
    original = GPT2LMHeadModel(config)
    for parameter in original.parameters():
        parameter.data.normal_()
    _, params = parity.copy_weights(
        original,
        (partial(_port.logits, heads), _port.blank_params(config)),
        np.random.default_rng(0).integers(20, size=batch),
    )
    biases = [
        block.attn.c_attn.bias.detach()[width : 2 * width] for block in original.transformer.h
    ]
    np.testing.assert_array_equal(params["stack"]["dense"][1][1], np.stack(biases))
