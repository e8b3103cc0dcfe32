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
from experiments.helmholtz._problem import TERMS, draw_batches, error_field, initial_layers
from torch_impl.balance import COMBINERS, WEIGHTINGS, Balancer

_BACKENDS = {"torch": _torch_run.train, "jax": _jax_run.train}
_DEFAULT_METHODS = [("fixed", "sum"), ("annealing", "sum"), ("annealing", "upgrad")]
_LOG_EVERY = 200
_METHODS_DRAWN = 6


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Train a physics-informed network with plain and with balanced losses."""

    out: Path = Path("runs/helmholtz")
    """Folder for the results."""
    backend: Literal["torch", "jax"] = "torch"
    weighting: tuple[str, ...] = ()
    """Any of fixed, gradient_statistics, relobralo_style, relobralo and annealing; or all."""
    combiner: tuple[str, ...] = ()
    """Any of sum, protect_main, pcgrad, upgrad, config and mgda; or all. Each goes with each
    weighting. With neither flag, plain training is compared with two methods."""
    steps: int = 40_000
    seed: int = 0
    """The first seed."""
    seeds: int = 1
    """How many seeds each method is run with."""
    quick: bool = False
    """A few steps, in under a minute."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "seeds")

    def methods(self) -> list[tuple[str, str]]:
        if not (self.weighting or self.combiner):
            return _DEFAULT_METHODS
        weightings = WEIGHTINGS if "all" in self.weighting else self.weighting or ("fixed",)
        combiners = COMBINERS if "all" in self.combiner else self.combiner or ("sum",)
        return list(dict.fromkeys(itertools.product(weightings, combiners)))


class Run(NamedTuple):
    error: float
    field: np.ndarray
    history: list[dict[str, Any]]


def main(settings: Settings) -> None:
    if settings.quick:
        settings = replace(settings, steps=min(settings.steps, 2 * _LOG_EVERY))
    for method in settings.methods():
        Balancer(TERMS, *method, settings.seed)  # a mistyped name fails before any training
    folder = RunFolder(settings.out, settings)
    seeds = range(settings.seed, settings.seed + settings.seeds)
    runs = {
        " + ".join(method): [_train(settings, folder, *method, seed) for seed in seeds]
        for method in settings.methods()
    }
    errors = {name: [run.error for run in each] for name, each in runs.items()}
    medians = {name: statistics.median(each) for name, each in errors.items()}
    print_table(
        "Relative L2 error",
        ("method", "median", *(f"seed {seed}" for seed in seeds)),
        [(name, *(f"{x:.4f}" for x in (medians[name], *each))) for name, each in errors.items()],
    )
    first, *others = runs
    drawn = [first, *sorted(others, key=medians.__getitem__)][:_METHODS_DRAWN]
    results = {name: {"median_error": medians[name], "errors": errors[name]} for name in runs}
    folder.finish(results, _draw({name: runs[name][0] for name in drawn}))


def _train(settings: Settings, folder: RunFolder, weighting: str, combiner: str, seed: int) -> Run:
    rng = np.random.default_rng(seed)
    start = initial_layers(rng)
    batches = progress(
        draw_batches(rng, settings.steps, _LOG_EVERY),
        f"{weighting} + {combiner}, seed {seed}",
        total=-(-settings.steps // _LOG_EVERY),
    )
    history = []
    for report, layers in _BACKENDS[settings.backend](start, batches, weighting, combiner, seed):
        figures, (field, error) = report.to_dict(), error_field(layers)
        record = {key: figures[key] for key in ("step", "raw", "weights", "grad_norms")}
        history.append(
            record | {"cosine": figures["cosines"]["residual"]["boundary"], "error": error}
        )
        folder.log(weighting=weighting, combiner=combiner, seed=seed, **history[-1])
    return Run(error, field, history)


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
    errors.set(xlabel="step", title="relative L2 error")
    errors.legend()
    weights.set(xlabel="step", title="weight of the boundary loss")
    cosines.set(xlabel="step", title="cosine between the two gradients", ylim=(-1, 1))
    return figure


if __name__ == "__main__":
    run_script(Settings, main)
