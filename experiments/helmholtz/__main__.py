"""Solves the Helmholtz problem with each chosen method, and draws the errors, weights and cosines."""

import itertools
import statistics
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from experiments._run import RunFolder, print_table, progress, require_positive, run_script
from experiments.helmholtz import _jax_run, _torch_run
from experiments.helmholtz._problem import (
    TERMS,
    draw_batches,
    draw_fixed_batch,
    error_field,
    initial_layers,
)
from torch_impl.balance import COMBINERS, WEIGHTINGS, Balancer

_BACKENDS = {"torch": _torch_run, "jax": _jax_run}
_DEFAULT_METHODS = [("fixed", "sum"), ("annealing", "sum"), ("annealing", "pcgrad")]
_LOG_EVERY = 200
_METHODS_DRAWN = 6


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Train a physics-informed network with plain and with balanced losses."""

    out: Path = Path("runs/helmholtz")
    """Folder for the results."""
    backend: Literal["torch", "jax"] = "torch"
    weighting: tuple[str, ...] = ()
    """Any of fixed, gradient_statistics, relobralo_style, relobralo, annealing, gradient_norms,
    gradnorm, uncertainty and dwa; or all."""
    combiner: tuple[str, ...] = ()
    """Any of sum, protect_main, pcgrad, upgrad, config and mgda; or all. Each goes with each
    weighting. With neither flag, plain training is compared with two methods."""
    steps: int = 40_000
    lbfgs_steps: int = 0
    """After Adam's steps, take this many of L-BFGS on fixed points, under frozen weights. Try 3000."""
    seed: int = 0
    """The first seed."""
    seeds: int = 1
    """How many seeds each method is run with."""
    quick: bool = False
    """A few steps, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "seeds")
        if self.lbfgs_steps < 0:
            raise ValueError(f"--lbfgs-steps is {self.lbfgs_steps}; it must be 0 or more")

    def methods(self) -> list[tuple[str, str]]:
        if not (self.weighting or self.combiner):
            return _DEFAULT_METHODS
        weightings = WEIGHTINGS if "all" in self.weighting else self.weighting or ("fixed",)
        combiners = COMBINERS if "all" in self.combiner else self.combiner or ("sum",)
        return list(dict.fromkeys(itertools.product(weightings, combiners)))


class Run(NamedTuple):
    error: float
    adam_error: float
    field: np.ndarray
    history: list[dict[str, Any]]


def main(settings: Settings) -> None:
    if settings.quick:
        steps, lbfgs_steps = min(settings.steps, 2 * _LOG_EVERY), min(settings.lbfgs_steps, 20)
        settings = replace(settings, steps=steps, lbfgs_steps=lbfgs_steps)
    for method in settings.methods():
        Balancer(TERMS, *method, settings.seed)  # a mistyped name fails before any training
    folder = RunFolder(settings.out, settings)
    seeds = range(settings.seed, settings.seed + settings.seeds)
    runs = {
        " + ".join(method): [_train(settings, folder, *method, seed) for seed in seeds]
        for method in settings.methods()
    }
    results = {name: _summarize(each) for name, each in runs.items()}
    titles = {"adam_": "Relative L2 error after Adam"} | (
        {"": "And after L-BFGS"} if settings.lbfgs_steps else {}
    )
    for stage, title in titles.items():
        rows = [
            (name, *(f"{x:.4f}" for x in (found[f"median_{stage}error"], *found[f"{stage}errors"])))
            for name, found in results.items()
        ]
        print_table(title, ("method", "median", *(f"seed {seed}" for seed in seeds)), rows)
    first, *others = runs
    drawn = [first, *sorted(others, key=lambda name: results[name]["median_error"])]
    folder.finish(results, _draw({name: runs[name][0] for name in drawn[:_METHODS_DRAWN]}))


def _summarize(runs: list[Run]) -> dict[str, Any]:
    errors, adam_errors = [run.error for run in runs], [run.adam_error for run in runs]
    return {
        "median_error": statistics.median(errors),
        "errors": errors,
        "median_adam_error": statistics.median(adam_errors),
        "adam_errors": adam_errors,
    }


def _train(settings: Settings, folder: RunFolder, weighting: str, combiner: str, seed: int) -> Run:
    rng = np.random.default_rng(seed)
    start = initial_layers(rng)
    batches = progress(
        draw_batches(rng, settings.steps, _LOG_EVERY),
        f"{weighting} + {combiner}, seed {seed}",
        total=-(-settings.steps // _LOG_EVERY),
    )
    history, backend = [], _BACKENDS[settings.backend]
    for latest in backend.train(start, batches, weighting, combiner, seed):
        report, layers, state = latest
        metrics, (field, adam_error) = report.to_dict(), error_field(layers)
        record = {key: metrics[key] for key in ("step", "raw", "weights", "grad_norms")}
        history.append(
            record | {"cosine": metrics["cosines"]["residual"]["boundary"], "error": adam_error}
        )
        folder.log(weighting=weighting, combiner=combiner, seed=seed, **history[-1])
    error = adam_error
    if settings.lbfgs_steps:
        layers = backend.finish_with_lbfgs(
            layers, draw_fixed_batch(rng), weighting, state, settings.lbfgs_steps
        )
        field, error = error_field(layers)
    return Run(error, adam_error, field, history)


def _draw(runs: dict[str, Run]) -> Figure:
    figure = Figure(figsize=(max(11, 3.4 * len(runs)), 6.4), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False)[:, 0]
    errors, weights, cosines = bottom.subplots(1, 3)
    for axes, (name, run) in zip(
        top.subplots(1, len(runs), squeeze=False)[0], runs.items(), strict=True
    ):
        image = axes.imshow(
            abs(run.field), extent=(-1, 1, -1, 1), origin="lower", cmap="magma", vmin=0
        )
        top.colorbar(image, ax=axes, label="absolute error")
        axes.set(title=f"{name}: {run.error:.4f}")
        steps = [record["step"] for record in run.history]
        errors.semilogy(steps, [record["error"] for record in run.history], label=name)
        weights.semilogy(steps, [record["weights"]["boundary"] for record in run.history])
        cosines.plot(steps, [record["cosine"] for record in run.history], ".", markersize=3)
    errors.set(xlabel="step", title="relative L2 error under Adam")
    errors.legend()
    weights.set(xlabel="step", title="weight of the boundary loss")
    cosines.set(xlabel="step", title="cosine between the two gradients", ylim=(-1, 1))
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
