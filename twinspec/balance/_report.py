"""The metrics of one balanced step, by term."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from twinspec.balance._terms import (
    LossTerm,
    check_activations,
    non_finite_step_error,
    raise_if_non_finite,
)
from twinspec.files import replace_atomically

FORMAT = "gradtwin balance report"
FORMAT_VERSION = 1

_COLUMNS = ("raw", "normalized", "ema", "activation", "weights")


class Projection(NamedTuple):
    """What `protect_main` did to the gradient of one term that is not main.

    Attributes:
        projected: Whether it conflicted with the main gradient, and so was projected.
        cosine_before: Its cosine with the main gradient.
        cosine_after: That cosine after the projection, which is `max(cosine_before, 0)`.

    Examples:
        >>> import torch
        >>> from torch_impl.balance import Balancer, LossTerm
        >>> balancer = Balancer([LossTerm("fit", main=True), LossTerm("aux")], combiner="protect_main")
        >>> x = torch.ones(2, requires_grad=True)
        >>> report = balancer.backward({"fit": x[0], "aux": 4 * x[1] - 3 * x[0]}, [x], step=0)
        >>> report.projections["aux"]
        Projection(projected=True, cosine_before=-0.6, cosine_after=0.0)
    """

    projected: Any
    cosine_before: Any
    cosine_after: Any


@dataclass(frozen=True)
class BalanceReport:
    """The losses, weights and gradient metrics of one step. Its properties give them by term name.

    The metrics are floats in torch. In JAX they are scalar arrays and the report is a pytree, so a
    report that `scan` or `vmap` has stacked has those leading axes in each metric.

    A metric that does not exist, such as an absent term's loss, is NaN. If a step computed only the
    gradient of the weighted sum, `grad_norms`, `cosines` and `projections` are empty. Under `jit` they
    hold NaN instead, since the pytree's structure cannot vary from step to step.

    Attributes:
        terms: The balancer's terms.
        step: The optimizer step.
        table: The values of `raw`, `normalized`, `ema`, `activation` and `weights`, as `[5, terms]`.
        norms: The values of `grad_norms`, as `[terms]`, or None.
        cosine_matrix: The values of `cosines`, as `[terms, terms]`, or None.
        projection_table: Each term's cosines before and after `protect_main`, as `[terms, 2]`, or None.
        aux: In JAX with `has_aux=True`, the second result of `loss_fn`.
        sound: In JAX, whether the step's losses, weights and gradient were finite. In torch it is True.

    Examples:
        >>> import json, pathlib, torch
        >>> from torch_impl.balance import Balancer, LossTerm
        >>> balancer = Balancer([LossTerm("fit"), LossTerm("aux", weight=0.5)])
        >>> x = torch.ones(2, requires_grad=True)
        >>> losses = {"fit": x[0], "aux": 3 * x[0] + 4 * x[1]}
        >>> report = balancer.backward(losses, [x], step=0, diagnostics=True)
        >>> report.check()
        >>> report.total, report.grad_norms, report.cosines["fit"]["aux"]
        (4.5, {'fit': 1.0, 'aux': 5.0}, 0.6)
        >>> json.loads(report.to_json())["raw"] == report.to_dict()["raw"] == {"fit": 1, "aux": 7}
        True
        >>> report.save("report.json")
        >>> json.loads(pathlib.Path("report.json").read_text())["weights"]
        {'fit': 1.0, 'aux': 0.5}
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
        """The losses as given, summed over micro-batches and averaged over the ranks that have them."""
        return self._by_term(_row(self.table, 0))

    @property
    def normalized(self) -> dict[str, Any]:
        """The normalised losses, `raw / scale`."""
        return self._by_term(_row(self.table, 1))

    @property
    def ema(self) -> dict[str, Any]:
        """The exponential moving average of `normalized`, with a decay of 0.95."""
        return self._by_term(_row(self.table, 2))

    @property
    def activation(self) -> dict[str, Any]:
        """The value of each term's schedule at `step`."""
        return self._by_term(_row(self.table, 3))

    @property
    def weights(self) -> dict[str, Any]:
        """The factor on each normalised loss, before the combiner. It is 0 for an absent term."""
        return self._by_term(_row(self.table, 4))

    @property
    def total(self) -> Any:
        """The weighted loss, `sum(weights * normalized)` over the active terms."""
        losses, weights = _row(self.table, 1), _row(self.table, 4)
        if isinstance(weights, list):
            return math.fsum(w * x for w, x in zip(weights, losses, strict=True) if w)
        return (weights * weights.__array_namespace__().where(weights != 0, losses, 0)).sum(-1)

    @property
    def grad_norms(self) -> dict[str, Any]:
        """The norms of the unweighted gradients, at the shared parameters or features; 0 if inactive."""
        return self._by_term(self.norms)

    @property
    def cosines(self) -> dict[str, dict[str, Any]]:
        """`cosines[a][b]` is the cosine between two terms' gradients, and 0 if either is zero."""
        rows = self._rows(self.cosine_matrix)
        return {name: self._by_term(row) for name, row in rows.items()}

    @property
    def projections(self) -> dict[str, Projection]:
        """What `protect_main` did to each term but the main one. It is empty for other combiners."""
        rows = self._rows(self.projection_table)
        return {
            term.name: Projection(_item(row, 0) < _item(row, 1), _item(row, 0), _item(row, 1))
            for term in self.terms
            if not term.main and (row := rows.get(term.name)) is not None
        }

    def check(self) -> None:
        """Raises the error that a step under `jax.jit` could not raise. Call it outside `jit`.

        Raises:
            ValueError: If an active loss or a gradient was not finite, or if a schedule or a weighting
                gave a value that is negative or not finite. It names the term where there is one.
        """
        count = len(self.terms)
        table = np.asarray(self.table).reshape(-1, 5, count)
        _, losses, _, activations, weights = np.moveaxis(table, 1, 0)
        for extreme in activations.min(axis=0, initial=0), activations.max(axis=0, initial=0):
            check_activations(self.terms, extreme)
        raise_if_non_finite("loss", self.terms, ((weights != 0) & ~np.isfinite(losses)).any(axis=0))
        if self.norms is not None:
            raise_if_non_finite(
                "gradient",
                self.terms,
                np.isinf(np.asarray(self.norms).reshape(-1, count)).any(axis=0),
            )
        if np.isnan(weights).any() and not np.all(self.sound):
            raise ValueError(
                "a weight is NaN: the weighting gave one that is not 0 or more, or update is "
                "False and the state was saved without its last weights"
            )
        if not np.all(self.sound):
            raise non_finite_step_error()

    def to_dict(self) -> dict[str, Any]:
        """Converts the report of one step to JSON's types.

        Returns:
            A dictionary of `format`, `format_version`, `step`, and these by term name: `units`, `raw`,
            `normalized`, `ema`, `activation`, `weights`, `grad_norms`, `cosines` and `projections`. A
            metric that is not finite is None.
        """
        metrics = {name: getattr(self, name) for name in (*_COLUMNS, "grad_norms", "cosines")}
        projections = {
            name: _plain(one._asdict()) | {"projected": bool(one.projected)}
            for name, one in self.projections.items()
        }
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "step": int(self.step),
            "units": {term.name: term.unit for term in self.terms},
            **_plain(metrics),
            "projections": projections,
        }

    def to_json(self) -> str:
        """Converts the report of one step to JSON.

        Returns:
            `to_dict()` as indented JSON text.
        """
        return json.dumps(self.to_dict(), indent=2, allow_nan=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes `to_json()` to a file, atomically.

        Args:
            path: The file to create or replace.
        """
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


def _plain(metrics: Any) -> Any:
    if isinstance(metrics, dict):
        return {name: _plain(value) for name, value in metrics.items()}
    return float(metrics) if math.isfinite(metrics) else None
