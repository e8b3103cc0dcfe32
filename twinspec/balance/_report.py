"""What one balanced step did, by term."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from twinspec.balance._terms import LossTerm, check_activations, non_finite_step, refuse_non_finite
from twinspec.files import replace_atomically

FORMAT = "gradtwin balance report"
FORMAT_VERSION = 1

_COLUMNS = ("raw", "normalized", "ema", "activation", "weights")


class Projection(NamedTuple):
    """What `protect_main` did to one auxiliary gradient. The cosines are with the main gradient."""

    projected: Any
    cosine_before: Any
    cosine_after: Any


@dataclass(frozen=True)
class BalanceReport:
    """The figures are floats in torch, and scalar arrays in JAX, where the report is a pytree.

    In reports that `scan` or `vmap` has stacked, each figure has their leading axes.

    A figure that does not exist, such as an absent term's loss, is NaN. If a step took only the
    gradient of the sum, `grad_norms`, `cosines` and `projections` are empty; under `jit`, where
    that varies from step to step, they are NaN.

    Attributes:
        table: The rows `raw`, `normalized`, `ema`, `activation` and `weights`.
        norms: Behind `grad_norms`.
        cosine_matrix: Behind `cosines`.
        projection_table: Behind `projections`.
        aux: In JAX, what `loss_fn` returned beside the losses.
        sound: In JAX, whether the gradient is finite.
    """

    terms: tuple[LossTerm, ...]
    step: Any
    table: Float[Any, "5 terms"]
    norms: Float[Any, "terms"] | None = None
    cosine_matrix: Float[Any, "terms terms"] | None = None
    projection_table: Float[Any, "terms 2"] | None = None
    aux: Any = None
    sound: Any = True

    @property
    def raw(self) -> dict[str, Any]:
        """The losses as given, summed over micro-batches and averaged over ranks."""
        return self._by_term(_row(self.table, 0))

    @property
    def normalized(self) -> dict[str, Any]:
        """`raw / scale`."""
        return self._by_term(_row(self.table, 1))

    @property
    def ema(self) -> dict[str, Any]:
        """The running mean of `normalized`."""
        return self._by_term(_row(self.table, 2))

    @property
    def activation(self) -> dict[str, Any]:
        """The schedule's value at `step`."""
        return self._by_term(_row(self.table, 3))

    @property
    def weights(self) -> dict[str, Any]:
        """The factor on each normalised loss, before the combiner."""
        return self._by_term(_row(self.table, 4))

    @property
    def total(self) -> Any:
        """`sum(weights * normalized)` over the active terms: the loss whose gradient `sum` gives."""
        losses, weights = _row(self.table, 1), _row(self.table, 4)
        if isinstance(weights, list):
            return math.fsum(w * x for w, x in zip(weights, losses, strict=True) if w)
        return (weights * weights.__array_namespace__().where(weights != 0, losses, 0)).sum(-1)

    @property
    def grad_norms(self) -> dict[str, Any]:
        """Of the normalised, unweighted losses, over the shared parameters or the features; 0 if inactive."""
        return self._by_term(self.norms)

    @property
    def cosines(self) -> dict[str, dict[str, Any]]:
        """`cosines[a][b]` is between two terms' gradients, and 0 if either is 0."""
        rows = self._rows(self.cosine_matrix)
        return {name: self._by_term(row) for name, row in rows.items()}

    @property
    def projections(self) -> dict[str, Projection]:
        """For each auxiliary term, under `protect_main`."""
        rows = self._rows(self.projection_table)
        return {
            term.name: Projection(_item(row, 0) < _item(row, 1), _item(row, 0), _item(row, 1))
            for term in self.terms
            if not term.main and (row := rows.get(term.name)) is not None
        }

    def check(self) -> None:
        """Raise if an active loss or gradient was not finite. For steps under `jit`, which cannot."""
        count = len(self.terms)
        table = np.asarray(self.table).reshape(-1, 5, count)
        _, losses, _, activations, weights = np.moveaxis(table, 1, 0)
        for extreme in activations.min(axis=0, initial=0), activations.max(axis=0, initial=0):
            check_activations(self.terms, extreme)
        refuse_non_finite("loss", self.terms, ((weights != 0) & ~np.isfinite(losses)).any(axis=0))
        if self.norms is not None:
            refuse_non_finite(
                "gradient",
                self.terms,
                np.isinf(np.asarray(self.norms).reshape(-1, count)).any(axis=0),
            )
        if np.isnan(weights).any() and not np.all(self.sound):
            raise ValueError(
                "a weight is no number: the weighting gave one that is not 0 or more, or update is "
                "False and the state was saved without its last weights"
            )
        if not np.all(self.sound):
            raise non_finite_step()

    def to_dict(self) -> dict[str, Any]:
        """The report in JSON's types. A figure that is not finite becomes None."""
        figures = {name: getattr(self, name) for name in (*_COLUMNS, "grad_norms", "cosines")}
        projections = {
            name: _plain(one._asdict()) | {"projected": bool(one.projected)}
            for name, one in self.projections.items()
        }
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "step": int(self.step),
            "units": {term.name: term.unit for term in self.terms},
            **_plain(figures),
            "projections": projections,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_json()`."""
        with replace_atomically(Path(path)) as partial:
            partial.write_text(self.to_json() + "\n", encoding="utf-8")

    def _by_term(self, row: Any) -> dict[str, Any]:
        return {} if row is None else {t.name: _item(row, i) for i, t in enumerate(self.terms)}

    def _rows(self, matrix: Any) -> dict[str, Any]:
        return {} if matrix is None else {t.name: _row(matrix, i) for i, t in enumerate(self.terms)}


def _row(matrix: Any, index: int) -> Any:
    return matrix[index] if isinstance(matrix, list) else matrix[..., index, :]


def _item(row: Any, index: int) -> Any:
    return row[index] if isinstance(row, list | tuple) else row[..., index]


def _plain(figures: Any) -> Any:
    if isinstance(figures, dict):
        return {name: _plain(value) for name, value in figures.items()}
    return float(figures) if math.isfinite(figures) else None
