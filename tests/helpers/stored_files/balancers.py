"""A balancer's state: alone, and in the checkpoints of Hugging Face's Trainer and Lightning's."""

import json
import tempfile
from functools import partial

import jax
import lightning
import numpy as np
import torch
from transformers import TrainingArguments

import jax_impl.balance
import torch_impl.lightning
from tests.helpers.stored_files._common import by_name, wave
from tests.helpers.vlm_problem import TERMS
from torch_impl import balance, hf
from twinspec.balance import WEIGHTINGS

# With a schedule, the last weights do not follow from the rest of the state.
SCHEDULED = [
    balance.LossTerm("fit", main=True),
    balance.LossTerm("size", weight=0.5, scale=2.0, schedule=balance.Ramp(start=0, full=8)),
]
# At their defaults, these would barely use their state in a few steps.
SETTINGS = {
    "relobralo": {"temperature": 1.0, "lookback": 0.5, "retention": 0.5},
    "relobralo_style": {"temperature": 1.0, "lookback": 0.5, "retention": 0.5},
    "annealing": {"every": 2},
    "gradient_norms": {"every": 2},
    "gradnorm": {"lr": 0.1},
    "uncertainty": {"lr": 0.1},
    "dwa": {"every": 2},  # the state is saved in the middle of a period
}
POINTS = 1.5 + wave(7, 2)
ROWS = [{"input": torch.tensor(row)} for row in wave(4, 2)]


def balancer_state(path, write):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    balancer = balance.Balancer(TERMS[:2], "relobralo")
    if write:
        balancer.backward({"tokens": 3 * x[0], "distill": x[1]}, [x], step=0)
        path.write_text(json.dumps(balancer.state_dict()))
    balancer.load_state_dict(json.loads(path.read_text()))
    return balancer.backward({"tokens": x[0], "distill": x[1]}, [x], step=1).table


def losses(x):
    return {"fit": ((x - 1) ** 2).mean(), "size": (x**2).mean()}


def compounding(inputs):
    return inputs.factors * (inputs.first + inputs.previous) / (2 * inputs.losses)


def weighting_state(weighting, path, write):
    """The first step after loading does not update, so it shows the saved weights."""
    steps = [(4, False), (4, True), (5, True), (6, True)]

    def in_torch(balancer, step, update=True):
        x = torch.tensor(POINTS[step], requires_grad=True)
        report = balancer.backward(losses(x), [x], step=step, update=update)
        return report.weights, report.ema

    def in_jax(balancer, saved):
        def advance(state, inputs):
            x, step, update = inputs
            _, state, report = balancer.grad(losses, x, state, step=step, update=update)
            return state, (report.weights, report.ema)

        indices, updates = map(np.array, zip(*steps, strict=True))
        state = balancer.load_state_dict(saved)
        return jax.lax.scan(advance, state, (POINTS[indices], indices, updates))[1]

    balancer = balance.Balancer(SCHEDULED, weighting)
    if write:
        for step in 1, 2, 3:
            in_torch(balancer, step)
        path.write_text(json.dumps(balancer.state_dict()))
    saved = json.loads(path.read_text())
    balancer.load_state_dict(saved)
    found = [in_torch(balancer, *step) for step in steps]
    return found, in_jax(jax_impl.balance.Balancer(SCHEDULED, weighting), saved)


def learning_balancer():
    return balance.Balancer(SCHEDULED, balance.Uncertainty(lr=0.1))


def hf_trainer_balancer(path, write):
    def train(output, steps, resume):
        args = TrainingArguments(
            output,
            max_steps=steps,
            optim="sgd",
            learning_rate=0.1,
            lr_scheduler_type="constant",
            save_only_model=True,
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = hf.BalancedTrainer(
            torch.nn.Linear(2, 1),
            args,
            train_dataset=ROWS,
            balancer=learning_balancer(),
            compute_losses=lambda y, _: losses(y),
        )
        trainer.train(resume)
        return trainer.last_report.weights, trainer.last_report.ema

    if write:
        train(path, 3, None)
        (path / "checkpoint-3/training_args.bin").unlink()  # a pickle that names the folder
    with tempfile.TemporaryDirectory() as output:
        return train(output, 5, str(path / "checkpoint-3"))


class Balanced(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.balancer = torch.nn.Linear(2, 1), learning_balancer()
        self.automatic_optimization = False

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        self.optimizers().zero_grad()
        found = losses(self.layer(batch["input"]))
        self.report = self.balancer.backward(found, self, step=self.global_step)
        self.optimizers().step()


def lightning_balancer(path, write):
    def fit(epochs, resume):
        module = Balanced()
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            callbacks=torch_impl.lightning.BalancerCallback(module.balancer),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(module, torch.utils.data.DataLoader(ROWS, len(ROWS)), ckpt_path=resume)
        return trainer, module.report

    if write:
        fit(3, None)[0].save_checkpoint(path.with_suffix(".ckpt"))
    _, report = fit(5, path.with_suffix(".ckpt"))
    return report.weights, report.ema


FORMATS = by_name(balancer_state, hf_trainer_balancer, lightning_balancer)
# Every weighting is a format, so a new one needs a stored state. No combiner has a state.
FORMATS |= {
    f"weighting_{name}": partial(weighting_state, kind(**SETTINGS.get(name, {})))
    for name, kind in WEIGHTINGS.items()
}
FORMATS["weighting_custom"] = partial(weighting_state, compounding)
