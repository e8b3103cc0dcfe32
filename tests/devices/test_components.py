"""The components give on a GPU what they give on a CPU, and leave each model where it is."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.helpers import vlm_problem
from tests.helpers.component_calls import CALLS, Side
from tests.helpers.tiny_models import base_model, examples, opened, tokens
from torch_impl import balance, training
from torch_impl.distill import bucket_loss
from torch_impl.hf import BalancedTrainer, DistillationTrainer, cache_teacher, collate_examples
from torch_impl.models import SlabVLM

pytestmark = pytest.mark.gpu
TEXTS = [[3, 1, 4, 1, 5], [5, 9, 2]]
LOWER = ("model.embed_tokens", "model.rotary_emb", "model.layers.0")
UPPER = ("model.layers.1", "model.layers.2", "model.norm", "lm_head")
SPLIT = dict.fromkeys(LOWER, 0) | dict.fromkeys(UPPER, 1)
OFFLOADED = dict.fromkeys(LOWER + UPPER, 0) | {
    "model.embed_tokens": "disk",
    "model.layers.1": "cpu",
}
PLACEMENTS = [
    pytest.param({"": 0}, id="one GPU"),
    pytest.param(SPLIT, id="split", marks=pytest.mark.gpu(count=2)),
]
CLOSE = {"check_device": False, "rtol": 1e-3, "atol": 1e-4}


def loaded(device_map, seed=0):
    base_model(seed=seed).save_pretrained(f"model {seed}")
    return transformers.AutoModelForCausalLM.from_pretrained(
        f"model {seed}",
        device_map=device_map,
        offload_folder=f"offloaded {seed}",
        use_kernels=False,
    )


def arguments(**options):
    options |= {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "logging_steps": 1}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return transformers.TrainingArguments("run", dataloader_pin_memory=False, **options, **quiet)


def distilled(student, teacher, **options):
    DistillationTrainer(student, arguments(**options), train_dataset=TEXTS, teacher=teacher).train()
    return student.state_dict()


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_every_function_of_tensors(call):
    def on(device):
        def tensor(x):
            return torch.tensor(x, dtype=torch.float32 if x.dtype.kind == "f" else None).to(device)

        return torch.utils._pytree.tree_leaves(call(Side("torch", tensor, torch.float32)))

    assert_close(on("cuda"), on("cpu"), **CLOSE)


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("at_features", [False, True])
def test_the_balancer(at_features):
    def on(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 40_000), torch.nn.Linear(40_000, 2)).to(
            device
        )
        features = model[0](torch.ones(3, device=device))
        a, b = model[1](features)
        terms = [balance.LossTerm("a", main=True), balance.LossTerm("b")]
        report = balance.Balancer(terms, "annealing", "pcgrad").backward(
            {"a": a**2, "b": b**2}, model, step=0, features=features if at_features else None
        )
        return report.weights, [param.grad for param in model.parameters()]

    assert_close(on("cuda"), on("cpu"), **CLOSE)


@pytest.mark.usefixtures("any_gpu")
def test_a_learner_with_every_component():
    def on(device):
        torch.manual_seed(0)
        model = SlabVLM(**vlm_problem.MODEL).to(device)
        balancer = balance.Balancer(vlm_problem.TERMS, *vlm_problem.METHOD)
        learner = training.Learner(model, model.configure_optimizer(1e-4), balancer=balancer)
        return [learner.step(vlm_problem.make_batch(seed)).metrics for seed in range(2)]

    assert_close(on("cuda"), on("cpu"), **CLOSE)


def test_below_compute_capability_8_a_bfloat16_head_is_upcast(monkeypatch):
    hidden, head = (torch.randn(n, 8).bfloat16() for n in (2, 9))
    labels, addmm = torch.tensor([0, 1]), torch.addmm

    def without_bfloat16(*args, **options):
        assert args[1].dtype != torch.bfloat16
        return addmm(*args, **options)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr(torch, "addmm", without_bfloat16)
    found = bucket_loss(hidden.cuda(), head.cuda(), None, labels=labels).loss
    assert_close(found.cpu(), bucket_loss(hidden, head, None, labels=labels).loss)


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.filterwarnings("ignore:The teacher stays on the CPU")
@pytest.mark.parametrize(
    "device_map",
    [*PLACEMENTS, OFFLOADED, "cpu", pytest.param({"": 1}, marks=pytest.mark.gpu(count=2))],
)
def test_a_teacher_teaches_from_where_it_is(device_map):
    teacher = loaded(device_map, seed=1)
    before = [param.device for param in teacher.parameters()]
    found = distilled(base_model(), teacher)
    assert [param.device for param in teacher.parameters()] == before
    assert_close(found, distilled(base_model(), base_model(seed=1), use_cpu=True), **CLOSE)
    ours, theirs = cache_teacher(teacher, TEXTS, "a"), cache_teacher(base_model(seed=1), TEXTS, "b")
    assert_close(ours[0].teacher.logp, theirs[0].teacher.logp, rtol=1e-2, atol=1e-2)


@pytest.mark.gpu(count=2)
def test_a_student_may_span_two_gpus():
    found = distilled(loaded(SPLIT), base_model(seed=1).cuda())
    assert {x.device.index for x in found.values()} == {0, 1}
    assert_close(found, distilled(base_model(), base_model(seed=1), use_cpu=True), **CLOSE)


def test_offloaded_weights_are_refused_where_they_must_be_read():
    model = loaded(OFFLOADED | {"lm_head": "disk"})
    with pytest.raises(ValueError, match="head is offloaded"):
        distilled(model, base_model().cuda())
    with pytest.raises(ValueError, match="partly offloaded"):
        opened(loaded(OFFLOADED))


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize("recall", ["phrase", "meaning"])
@pytest.mark.parametrize("device_map", PLACEMENTS)
def test_an_attached_memory_trains_and_generates(device_map, recall):
    batch, prompt = collate_examples(examples(3)), tokens(3, 4)
    on_cpu = opened(base_model(), recall=recall)
    placed = opened(loaded(device_map), recall=recall)
    placed.stores.load_state_dict(copy.deepcopy(on_cpu.stores.state_dict()))

    def results(model, device):
        given = {name: x.to(device) for name, x in batch.items()}
        loss = model(**given).loss
        grads = torch.autograd.grad(loss, list(model.stores.parameters()), materialize_grads=True)
        memory = model.write(given["source_ids"], given["source_mask"])
        return loss, grads, model.generate(prompt.to(device), memory=memory, max_new_tokens=2)

    assert_close(results(placed, "cuda"), results(on_cpu, "cpu"), **CLOSE)


@pytest.mark.gpu(count=2)
def test_without_torchrun_a_trainer_uses_one_gpu():
    args = arguments(per_device_train_batch_size=1)
    with pytest.warns(UserWarning, match="one of 2 GPUs"):
        trainer = DistillationTrainer(base_model(), args, None, TEXTS, teacher=base_model().cuda())
    assert len(trainer.get_train_dataloader()) == len(TEXTS)


def test_a_step_that_the_scaler_skips_logs_its_loss():
    model = torch.nn.Linear(2, 1)
    expected = (model(torch.ones(2)) - 9).square().item()
    trainer = BalancedTrainer(
        model,
        arguments(fp16=True),
        train_dataset=[{"input": torch.ones(2)}] * 8,
        balancer=balance.Balancer([balance.LossTerm("fit")]),
        compute_losses=lambda y, _: {"fit": (y - 9).square().mean()},
    )
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["loss"], log["weight/fit"]) == (pytest.approx(expected, rel=1e-2), 1)
    assert trainer.balancer.state_dict()["calls"] == 0
