"""The states of neural memories, and memories that are attached to a pretrained model."""

import jax
import numpy as np
import safetensors.torch
import torch
from flax import nnx

import jax_impl.memory
import parity
from tests.helpers.stored_files._common import RAMP, by_name, wave
from tests.helpers.tiny_models import base_model, opened, with_lora
from torch_impl import hf, memory

GATES = {"lr": 0.1, "momentum": 0.5, "decay": 0.1, "chunk_size": 2}


def memory_state(path, write):
    x = torch.tensor(RAMP)
    if write:
        memory.save_state(
            path, memory.memory_scan(x, x, x, memory.init_state([x.mT @ x]), **GATES)[1]
        )
    in_jax = jax_impl.memory.memory_scan(
        RAMP, RAMP, RAMP, jax_impl.memory.load_state(path), **GATES
    )
    return memory.memory_scan(x, x, x, memory.load_state(path), **GATES)[0], in_jax[0]


@torch.no_grad()
def packed_memory_state(path, write):
    """The rows stop at different places in a chunk, one with part of the convolution's history reset."""
    options = {"heads": 1, "depth": 2, "hidden": 4, "chunk_size": 3}
    layer, x = memory.NeuralMemory(4, **options), torch.tensor(wave(2, 11, 4))
    ids = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 2], [0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1]])
    if write:
        path.mkdir()
        safetensors.torch.save_model(layer, path / "layer.safetensors")
        memory.save_state(path / "state.safetensors", layer(x[:, :7], segment_ids=ids[:, :7])[1])
    safetensors.torch.load_model(layer, path / "layer.safetensors")
    x, ids = x[:, 7:], ids[:, 7:]
    # Drawing initial weights in JAX would take seconds to compile.
    outline = nnx.eval_shape(lambda: jax_impl.memory.NeuralMemory(4, **options, rngs=nnx.Rngs(0)))
    blank = jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype)), outline)
    twin = parity.copy_weights(layer, blank)
    in_jax = jax.jit(lambda state: twin(x.numpy(), state, segment_ids=ids.numpy())[0])
    return (
        layer(x, memory.load_state(path / "state.safetensors"), segment_ids=ids)[0],
        in_jax(jax_impl.memory.load_state(path / "state.safetensors")),
    )


def model_memory(path, write):
    base = base_model()
    if write:
        path.mkdir()
        safetensors.torch.save_model(base, path / "base.safetensors")
        model = opened(with_lora(base_model()))
        model.save_pretrained(path)
        model.write(torch.tensor([[5, 6, 7, 8]])).save(path / "memory.safetensors")
    safetensors.torch.load_model(base, path / "base.safetensors")
    model = hf.MemoryModel.from_pretrained(base, path)
    notes = hf.Memory.load(path / "memory.safetensors")
    return model(torch.tensor([[5, 6]]), memory=notes).logits[0, -1].detach()


@torch.no_grad()
def meaning_memory(path, write):
    if write:
        path.mkdir()
        base = base_model(seed=1, num_hidden_layers=2)
        safetensors.torch.save_model(base, path / "base.safetensors")
        settings = {"recall": "meaning", "policy_temperature": 2.0, "read_cost": 0.1}
        model = opened(base, loss_weight=1.0, **settings)
        model.save_pretrained(path)
        model.write(torch.tensor([[5, 6, 7, 8, 9, 10]])).save(path / "memory.safetensors")
    base = base_model(num_hidden_layers=2)
    safetensors.torch.load_model(base, path / "base.safetensors")
    model = hf.MemoryModel.from_pretrained(base, path)
    notes = hf.Memory.load(path / "memory.safetensors")
    question = torch.tensor([[6, 5, 7, 8]])
    # The policy may skip a store, and only a further write uses the adapter's moments.
    more = model.write(torch.tensor([[7, 11, 12]]), memory=notes)
    memories = [notes, *(more.only(store) for store in ("neural", "slots", "adapter"))]
    logits = [model(question, memory=x).logits[0, -1] for x in memories]
    # Only the loss uses the policy's temperature and the cost of a read.
    return logits, model(question, labels=question, memory=notes).loss


FORMATS = by_name(memory_state, packed_memory_state, model_memory, meaning_memory)
