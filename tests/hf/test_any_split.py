"""Each Trainer's step is the same for any split into micro-batches and ranks, after an evaluation."""

import os

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.helpers import ranks
from tests.helpers.tiny_models import base_model, examples, opened
from torch_impl import hf
from torch_impl.balance import Balancer, LossTerm
from torch_impl.optim import SlabAdamW

IDS = [[(7 * row + 3 * at) % 38 + 1 for at in range(9)] for row in range(8)]
ROWS = [
    {"input_ids": ids, "labels": [-100] * (8 - row) + ids[8 - row :]} for row, ids in enumerate(IDS)
]


def distillation(args):
    return hf.DistillationTrainer(base_model(), args, None, ROWS, ROWS, teacher=base_model(seed=1))


def own_loss(args):
    balancer = Balancer([LossTerm("loss")])
    return hf.BalancedTrainer(base_model(), args, None, ROWS, ROWS, balancer=balancer)


def two_means(args, **options):
    """One is over the labels, and one over the examples."""

    def count(inputs):
        return {"text": (inputs["labels"] != -100).sum(), "size": len(inputs["labels"])}

    return hf.BalancedTrainer(
        *(base_model(), args, None, ROWS, ROWS),
        balancer=Balancer([LossTerm("text"), LossTerm("size")], "gradient_norms", "pcgrad"),
        compute_losses=lambda out, _: {"text": out.loss, "size": out.logits.square().mean()},
        **{"count_items": count} | options,
    )


def memory(args):
    model = opened(base_model())
    rows = examples(8)
    callbacks = [hf.MemoryCallback()]
    return transformers.Trainer(model, args, hf.collate_examples, rows, rows, callbacks=callbacks)


def slabs(args):
    model = base_model()
    optimizers = SlabAdamW(model, lr=0.1, eps=1.0), None  # with this eps the gradient's size counts
    trainer = transformers.Trainer(model, args, None, ROWS, ROWS, optimizers=optimizers)
    trainer.add_callback(hf.SlabStatsCallback(trainer))
    return trainer


TRAINERS = distillation, own_loss, two_means, memory, slabs


def arguments(folder, size, count, **more):
    return transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=count,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **more,
    )


def trained(trainer):
    trainer.evaluate()
    trainer.train()
    return trainer.model.state_dict()


@pytest.mark.parametrize("make", TRAINERS)
def test_micro_batches_give_the_whole_batchs_step(make, tmp_path):
    whole = trained(make(arguments(tmp_path, 8, 1)))
    for size, count in (3, 3), (1, 8):
        assert_close(trained(make(arguments(tmp_path, size, count))), whole)


def test_it_is_not_guessed_what_a_term_is_a_mean_over(tmp_path):
    with pytest.raises(ValueError, match="what 'text' is a mean over; pass count_items"):
        two_means(arguments(tmp_path, 4, 2), count_items=None).train()


def _on_two_ranks(rank, folder, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    for make in TRAINERS:
        for size, count in (4, 1), (1, 4):
            found = trained(make(arguments(folder, size, count, ddp_backend="gloo")))
            whole = torch.load(f"{folder}/{make.__name__}.pt")
            assert_close(found, whole, msg=lambda text, make=make: f"{make.__name__}: {text}")


@pytest.mark.slow
def test_ranks_give_the_whole_batchs_step(tmp_path):
    for make in TRAINERS:
        torch.save(trained(make(arguments(tmp_path, 8, 1))), tmp_path / f"{make.__name__}.pt")
    ranks.run_on_ranks(_on_two_ranks, 2, tmp_path, ranks.free_port(), join=False)
