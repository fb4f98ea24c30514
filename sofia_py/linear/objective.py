"""What a regression predicts, if not a mean by least squares: its objective, and the exposure that scales it."""

from dataclasses import dataclass

import numpy as np

from sofia_py.linear.losses import Loss, QuantileLoss, TweedieLoss, compute_tweedie_deviances
from sofia_py.rows.block import Rows
from sofia_py.rows.matrix import Matrix, select_dense_columns
from sofia_py.runtime.errors import SofiaError, mark_setting, quote_token
from sofia_py.runtime.jit.array_types import Array, Doubles

_TWEEDIE_POWERS = {"poisson": 1.0, "gamma": 2.0}
_DEFAULT_TWEEDIE_POWER, _DEFAULT_QUANTILE = 1.5, 0.5


@dataclass(frozen=True)
class Objective:
    """A loss as the user specifies it, and as predictions are scored."""

    name: str  # poisson, gamma, tweedie or quantile.
    parameter: float  # The Tweedie power, or the quantile.

    @staticmethod
    def from_settings(loss: str | None, tweedie_power: float | None, quantile: float | None) -> Objective | None:
        """Return the objective of valid settings, or None for any other `loss`."""
        parameters = {"tweedie": tweedie_power or _DEFAULT_TWEEDIE_POWER, "quantile": quantile or _DEFAULT_QUANTILE}
        parameters |= _TWEEDIE_POWERS
        return Objective(loss, float(parameters[loss])) if loss in parameters else None

    @property
    def is_quantile(self) -> bool:
        return self.name == "quantile"

    @property
    def metric_key(self) -> str:
        return "pinball" if self.is_quantile else "deviance"

    def validate_fields(self) -> None:
        is_tweedie = self.name in ("tweedie", *_TWEEDIE_POWERS) and 1 <= self.parameter <= 2
        if not (is_tweedie or (self.is_quantile and 0 < self.parameter < 1)):
            raise ValueError(f"objective must be a Tweedie power from 1 to 2 or a quantile, got {self}")

    def make_loss(self) -> Loss:
        """Return the differentiable loss that solvers minimise."""
        return QuantileLoss(self.parameter) if self.is_quantile else TweedieLoss(self.parameter)

    def validate_labels(self, min_label: float, source_name: str) -> None:
        """Raise `SofiaError` if the loss is undefined for `min_label`."""
        if not self.is_quantile and (min_label < 0 or (min_label == 0 and self.parameter == 2)):
            bound = "> 0" if self.parameter == 2 else ">= 0"
            raise SofiaError(
                f"{source_name}: {mark_setting('loss')} {self.name} requires labels {bound}, got {min_label:g}"
            )

    def compute_losses(self, labels: Doubles, predicted: Array) -> Doubles:
        """Return each row's deviance or pinball loss, shape (rows,)."""
        if not self.is_quantile:
            return compute_tweedie_deviances(labels, predicted, self.parameter)
        return np.maximum(self.parameter * (labels - predicted), (1 - self.parameter) * (predicted - labels))


@dataclass(frozen=True)
class Exposure:
    """A column that multiplies the predicted rate. Its value is feature × `scale` + `offset`."""

    column: int
    name: str
    offset: float = 0.0
    scale: float = 1.0

    def extract_values(self, matrix: Matrix, rows: Rows | None = None) -> Doubles:
        """Return the exposures, shape (rows,). Raise `SofiaError`, with a line of `rows`, unless all are positive."""
        features = select_dense_columns(matrix, np.array([self.column]))[:, 0]
        values = features.astype(np.float64) * self.scale + self.offset
        for row in np.flatnonzero(~(values > 0))[:1].tolist():
            actual = "a missing value" if np.isnan(values[row]) else f"{values[row]:g}"
            reason = f"exposure {quote_token(self.name.encode())} must be > 0, got {actual}"
            raise SofiaError(reason) if rows is None else rows.make_line_error(row, reason)
        return values

    def compute_offsets(self, matrix: Matrix) -> Array:
        """Return the term that the exposure adds to the scores, shape (rows, 1)."""
        return np.log(self.extract_values(matrix))[:, None]
