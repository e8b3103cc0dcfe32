"""One small file of every format, as a release stores it.

`python -m tests.helpers.stored_files FOLDER` writes them, with what using each gives. A folder under
`tests/stored` is never rewritten: a new version of a format gets a new one.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import safetensors.torch
import torch

import jax_impl.memory
import jax_impl.optim
import parity
from tests.helpers.tiny_models import base_model, opened, with_lora
from tests.helpers.vlm_in_jax import jax_learner
from tests.helpers.vlm_problem import MODEL, PLAIN, TERMS, metrics, torch_learner
from torch_impl import balance, hf, memory, optim, training
from twinspec.distill import TeacherTopK
from twinspec.teacher_cache import TeacherCache, TeacherCacheWriter, TeacherInfo

RAMP = np.linspace(-1, 1, 12, dtype=np.float32).reshape(1, 3, 4)
BATCH = {"tokens": np.array([[1, 2, 3, 4]]), "images": np.linspace(0, 1, 16).reshape(1, 1, 4, 4)}
BATCH |= {"teacher_ids": np.full((1, 4, 1), 2), "teacher_logp": np.full((1, 4, 1), -0.7)}
BATCH |= {"teacher_tail_mass": np.full((1, 4), 0.5)}
GATES = {"lr": 0.1, "momentum": 0.5, "decay": 0.1, "chunk_size": 2}


def teacher_cache(path, write):
    if write:
        with TeacherCacheWriter(path, TeacherInfo(model="tiny", vocab_size=9, k=2)) as writer:
            writer.append([1, 2], TeacherTopK([[2, 7]] * 2, [[-1.0, -2.0]] * 2, [0.497] * 2))
    cache = TeacherCache(path)
    cache.verify()
    return cache[0]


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


def balancer_state(path, write):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    balancer = balance.Balancer(TERMS[:2], "relobralo")
    if write:
        balancer.backward({"tokens": 3 * x[0], "distill": x[1]}, [x], step=0)
        path.write_text(json.dumps(balancer.state_dict()))
    balancer.load_state_dict(json.loads(path.read_text()))
    return balancer.backward({"tokens": x[0], "distill": x[1]}, [x], step=1).table


def torch_optimizer(path, write):
    weight = torch.tensor(RAMP, requires_grad=True)
    optimizer = optim.SlabAdamW({"weight": weight}, lr=0.1)
    weight.grad = torch.ones_like(weight)
    if write:
        optimizer.step()
        torch.save(optimizer.state_dict(), path)
        return torch_optimizer(path, False)
    optimizer.load_state_dict(torch.load(path))
    weight.grad *= -3
    optimizer.step()
    return weight.detach()


def jax_optimizer(path, write):
    params = {"weight": RAMP}
    tx = jax_impl.optim.slab_adamw(params, lr=0.1)
    if write:
        jax_impl.optim.save_state(path, tx.update(params, tx.init(params), params)[1])
    return tx.update({"weight": RAMP + 1}, jax_impl.optim.load_state(path), params)[0]


def checkpoint(learner, path, write):
    if write:
        next(iter(learner.loader))
        learner.step(BATCH)
        learner.save(path, {"seed": 0})
    assert learner.resume(path, {"seed": 0})
    return [metrics(learner.step(BATCH)) for _ in range(2)], next(iter(learner.loader))


def torch_checkpoint(path, write):
    options = MODEL | {"slabs": 1}
    return checkpoint(
        torch_learner(None, True, options, training.SeededLoader(range(9), 3)), path, write
    )


def jax_checkpoint(path, write):
    with jax.enable_x64(True):
        return checkpoint(
            jax_learner(None, False, PLAIN, training.SeededLoader(range(9), 3)), path, write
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


def harness_inputs(path, write):
    if write:
        parity.save_inputs(path.with_suffix(".npz"), RAMP, {"scale": 2})
    return parity.load_inputs(path.with_suffix(".npz"))


FORMATS = [teacher_cache, memory_state, balancer_state, torch_optimizer, jax_optimizer]
FORMATS += [torch_checkpoint, jax_checkpoint, model_memory, harness_inputs]


def numbers(result):
    return [float(x) for leaf in jax.tree.leaves(result) for x in np.asarray(leaf).flat]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    results = {use.__name__: numbers(use(folder / use.__name__, True)) for use in FORMATS}
    (folder / "expected.json").write_text(json.dumps(results) + "\n")
