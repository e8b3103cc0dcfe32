"""The balancer and slab AdamW under Hugging Face's Trainer and Lightning's, and in TensorBoard."""

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer
from torch import nn
from torch.testing import assert_close
from torch.utils.tensorboard import SummaryWriter

from torch_impl import hf
from torch_impl import lightning as callbacks
from torch_impl.balance import Balancer, LossTerm, Ramp
from torch_impl.optim import SlabAdamW

TERMS = [LossTerm("a"), LossTerm("b", weight=2, schedule=Ramp(0, 3))]
ROWS = [
    {"x": x}
    for x in torch.randn(24, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 2)
        self.double()

    def forward(self, x):
        hidden = self.layers(x)
        a, b = (self.head(hidden) - x[:, :2] * x.new_tensor([30, 1])).square().mean(0)
        return {"a": a, "b": b, "hidden": hidden}


def series(folder):
    """What TensorBoard's own reader finds, which must be one run."""
    reader = EventMultiplexer().AddRunsFromDirectory(str(folder))
    reader.Reload()
    ((run, tags),) = reader.Runs().items()
    return {tag: {x.step: x.value for x in reader.Scalars(run, tag)} for tag in tags["scalars"]}


def hf_trainer(folder, size=2, **arguments):
    model = Net()
    settings = transformers.TrainingArguments(
        folder,
        max_steps=8,
        save_steps=5,
        logging_steps=4,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=4 // size,
        disable_tqdm=True,
        use_cpu=True,
        **{"report_to": "none"} | arguments,
    )
    return hf.BalancedTrainer(
        model,
        settings,
        train_dataset=ROWS,
        optimizers=(SlabAdamW(model, lr=0.01), None),
        balancer=Balancer(TERMS, "gradnorm", "pcgrad"),
        features=lambda outputs: outputs["hidden"],
    )


@pytest.mark.parametrize("restores", [False, True])
def test_the_trainer_resumes_with_its_balancer_and_micro_batches_change_nothing(tmp_path, restores):
    whole = hf_trainer(tmp_path / "whole")
    loss = whole.train().training_loss
    resumed = hf_trainer(tmp_path / "resumed", restore_callback_states_from_checkpoint=restores)
    resumed.train(str(tmp_path / "whole/checkpoint-5"))
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert resumed.balancer.state_dict() == whole.balancer.state_dict()
    assert whole.balancer.state_dict()["calls"] == 8
    unsplit = hf_trainer(tmp_path / "unsplit", size=4)
    assert unsplit.train().training_loss == pytest.approx(loss)
    assert_close(unsplit.model.state_dict(), whole.model.state_dict())
    outputs = whole.model(torch.stack([row["x"] for row in ROWS]))
    expected = (outputs["a"] + 2 * outputs["b"]).item()
    assert whole.evaluate(ROWS)["eval_loss"] == pytest.approx(expected)


def test_under_autocast_the_features_are_those_that_the_heads_used(tmp_path):
    norms = []
    for bf16 in False, True:
        trainer = hf_trainer(tmp_path, bf16=bf16)
        trainer.model.float()
        trainer.train_dataset = [{"x": row["x"].float()} for row in ROWS]
        trainer.train()
        norms.append(trainer.last_report.grad_norms)
    assert norms[1] == pytest.approx(norms[0], rel=0.05)
    assert norms[1] != norms[0]


def test_a_second_run_starts_with_a_fresh_balancer(tmp_path):
    trainer = hf_trainer(tmp_path)
    trainer.train()
    trainer.train()
    assert trainer.balancer.state_dict()["calls"] == 8


def test_a_checkpoint_without_the_balancer_gets_a_warning(tmp_path):
    first = hf_trainer(tmp_path)
    first.remove_callback(hf.BalancerCallback)
    first.train()
    with pytest.warns(UserWarning, match="weights are not restored"):
        hf_trainer(tmp_path).train(str(tmp_path / "checkpoint-5"))


def test_the_trainers_logger_gets_the_statistics_and_the_weights(tmp_path, capsys):
    trainer = hf_trainer(tmp_path, report_to="tensorboard")
    trainer.add_callback(hf.SlabStatsCallback(trainer))
    trainer.train()
    found = series(tmp_path)
    for name, value in trainer.optimizer.optimizer.last_stats.flatten("train/").items():
        assert (list(found[name]), found[name][8]) == ([4, 8], pytest.approx(value))
    assert list(found["train/loss"]) == [4, 8]
    assert found["train/weight/b"][8] == pytest.approx(trainer.last_report.weights["b"])
    assert "update_ratio" not in capsys.readouterr().out


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.balancer = Net(), Balancer(TERMS, "uncertainty", "upgrad")
        self.automatic_optimization = False

    def configure_optimizers(self):
        return SlabAdamW(self.net, lr=0.01)

    def configure_callbacks(self):
        return [callbacks.BalancerCallback(self.balancer), callbacks.SlabStatsCallback()]

    def training_step(self, batch):
        losses, optimizer = self.net(**batch), self.optimizers()
        hidden = losses.pop("hidden")
        optimizer.zero_grad()
        self.balancer.backward(losses, self, step=self.global_step, features=hidden)
        optimizer.step()


def fit(folder, epochs, resume=None):
    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        logger=TensorBoardLogger(folder, default_hp_metric=False),
        callbacks=[ModelCheckpoint(folder, "saved")],
        log_every_n_steps=3,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(ROWS, 4), ckpt_path=resume)
    return module, trainer.optimizers[0]


@pytest.mark.slow
def test_lightning_resumes_with_its_balancer_and_logs_the_statistics(tmp_path):
    whole, optimizer = fit(tmp_path / "whole", 2)
    fit(tmp_path / "first", 1)
    resumed, _ = fit(tmp_path / "second", 2, tmp_path / "first/saved.ckpt")
    assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert resumed.balancer.state_dict() == whole.balancer.state_dict()
    found, expected = series(tmp_path / "whole"), optimizer.last_stats.flatten()
    assert {name: x[11] for name, x in found.items()} == pytest.approx(expected)
    assert {tuple(x) for x in found.values()} == {(2, 5, 8, 11)}


def test_the_documented_call_gives_one_run_with_a_series_for_each_statistic(tmp_path):
    model = Net()
    optimizer = SlabAdamW(model)
    with SummaryWriter(tmp_path) as writer:
        for step in range(2):
            model(ROWS[step]["x"][None])["a"].backward()
            stats = optimizer.step_with_stats()
            for name, value in stats.flatten().items():
                writer.add_scalar(name, value, step)
    assert {name: x[1] for name, x in series(tmp_path).items()} == pytest.approx(stats.flatten())
    assert len(list(tmp_path.rglob("*"))) == 1


def total_norm(stats):
    return sum(slab.grad_norm**2 for slab in stats.slabs.values()) ** 0.5


def test_the_trainers_statistics_have_the_norms_before_clipping(tmp_path):
    trainer = hf_trainer(tmp_path, max_grad_norm=0.01)
    trainer.add_callback(hf.SlabStatsCallback(trainer))
    trainer.train()
    logged = [log["grad_norm"] for log in trainer.state.log_history if "grad_norm" in log]
    assert total_norm(trainer.optimizer.optimizer.last_stats) == pytest.approx(logged[-1], rel=1e-4)
    assert logged[-1] > 0.1


def test_lightnings_statistics_have_the_norms_before_clipping():
    class Clipped(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2))

        def configure_optimizers(self):
            return SlabAdamW(self, stats_every=1)

        def training_step(self, batch):
            return self.weight @ batch[0]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"gradient_clip_val": 1.0, "callbacks": [callbacks.SlabStatsCallback()]}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, **quiet, **options)
    trainer.fit(Clipped(), torch.utils.data.DataLoader(torch.tensor([[3.0, 4.0]])))
    assert total_norm(trainer.optimizers[0].last_stats) == pytest.approx(5)


def test_the_trainers_own_optimizer_gets_the_statistics_of_a_slab_adamw(tmp_path):
    found = []
    for is_own in True, False:
        trainer = hf_trainer(tmp_path / str(is_own), max_grad_norm=0.01, learning_rate=0.01)
        trainer.optimizer = None if is_own else SlabAdamW(trainer.model, 0.01, weight_decay=0)
        trainer.add_callback(callback := hf.SlabStatsCallback(trainer, by="role"))
        trainer.add_callback(transformers.integrations.TensorBoardCallback())
        trainer.train()
        found.append(callback.last_stats.flatten(by=["group", "slab", "role"]))
    assert found[0] == pytest.approx(found[1], rel=1e-6)
    charts = [name for name in series(tmp_path / "True") if "weight_norm" in name]
    assert sorted(charts) == [f"train/weight_norm/all/{x}" for x in ("bias", "head", "other")]


def test_lightning_logs_the_statistics_of_any_optimizer(tmp_path):
    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.ones(2))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

        def training_step(self, batch):
            return self.bias @ batch[0]

    lightning.Trainer(
        accelerator="cpu",
        max_epochs=1,
        log_every_n_steps=2,
        gradient_clip_val=1.0,
        logger=TensorBoardLogger(tmp_path, default_hp_metric=False),
        callbacks=[callbacks.SlabStatsCallback(by="role")],
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(Plain(), torch.utils.data.DataLoader(torch.tensor([[3.0, 4.0]] * 3)))
    found = series(tmp_path)
    assert found["grad_norm/all/bias"] == {1: pytest.approx(5)}
    assert found["update_ratio_l2/all/bias"] == {1: pytest.approx(0.1 / (0.94**2 + 0.92**2) ** 0.5)}


@pytest.mark.parametrize("name", ["LBFGS", "fused AdamW in float16"])
def test_lightning_logs_a_whole_step_and_its_unscaled_gradient(tmp_path, name):
    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.tensor([3.0, 4.0]))

        def configure_optimizers(self):
            if name == "LBFGS":
                return torch.optim.LBFGS(self.parameters())
            return torch.optim.AdamW(self.parameters(), 0.5, fused=True)

        def training_step(self, batch):
            return self.bias.square().sum() / 2

    module = Plain()
    lightning.Trainer(
        accelerator="cpu",
        max_steps=1,
        log_every_n_steps=1,
        plugins=[]
        if name == "LBFGS"
        else MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu")),
        logger=TensorBoardLogger(tmp_path, default_hp_metric=False),
        callbacks=[callbacks.SlabStatsCallback(by="slab")],
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(module, torch.utils.data.DataLoader([0]))
    found, moved = series(tmp_path), (module.bias - torch.tensor([3, 4])).norm().item()
    assert found["grad_norm/shared"] == {0: pytest.approx(5)}
    assert found["update_ratio_l2/shared"] == {0: pytest.approx(moved / 5)}


@pytest.mark.parametrize("size", [1, 3, 8])
def test_the_evaluation_loss_takes_each_term_over_the_examples_that_have_it(tmp_path, size):
    def losses(y, inputs):
        x = inputs["input"][:, 0]
        return {"a": x.mean(), "b": x[x > 5].mean() if (x > 5).any() else None}

    trainer = hf.BalancedTrainer(
        nn.Linear(1, 1),
        transformers.TrainingArguments(tmp_path, per_device_eval_batch_size=size, use_cpu=True),
        balancer=Balancer(TERMS),
        compute_losses=losses,
        count_items=lambda inputs: {"a": len(inputs["input"]), "b": (inputs["input"] > 5).sum()},
    )
    rows = [{"input": [float(n)]} for n in range(8)]
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(3.5 + 2 * 6.5)


def test_a_loss_that_a_stock_model_was_not_asked_for_is_not_taken_for_absent(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    trainer = hf.BalancedTrainer(
        transformers.MixtralForCausalLM(config),
        transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True),
        train_dataset=[{"input_ids": [3, 1, 4], "labels": [3, 1, 4]}],
        balancer=Balancer([LossTerm("loss"), LossTerm("aux_loss")]),
    )
    with pytest.raises(ValueError, match="lack 'aux_loss'"):
        trainer.train()
