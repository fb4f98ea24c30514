"""Ridge regression from a Gram matrix that is accumulated batch by batch, in one pass over the rows."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sofia_py.linear.examples import Examples
from sofia_py.linear.head import LinearHead
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.matrix import Matrix, as_dense
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles
from sofia_py.runtime.threads import limit_blas_threads, map_in_order

_PANEL_COLUMNS = 192
_BLOCK_SIZE = _PANEL_COLUMNS // 3  # The factorisation's diagonal blocks are solved slowly, so they are kept small.
_TILE_ROWS = 2048


class GramMatrix:
    """The lower triangle of AᵀA, where a row of A is an example's √weight × (features, targets, 1).

    Threads share one triangle, a panel each, so memory does not grow with their number.
    """

    def __init__(self, size: int) -> None:
        self.products = np.zeros((size, size))

    def __iadd__(self, other: GramMatrix | tuple[Matrix, DoubleMatrix, Doubles] | None) -> GramMatrix:
        if other is None:
            return self
        if isinstance(other, GramMatrix):
            self.products += other.products
            return self
        features, targets, weights = other
        for start in range(0, len(features), _TILE_ROWS):
            tile = slice(start, start + _TILE_ROWS)
            rows = np.column_stack([as_dense(features[tile]), targets[tile], np.ones(len(targets[tile]))])
            rows *= np.sqrt(weights[tile, None])
            list(map_in_order(partial(self._add_panel, rows), range(0, rows.shape[1], _PANEL_COLUMNS)[::-1]))
        return self

    def _add_panel(self, rows: DoubleMatrix, start: int) -> None:
        stop = start + _PANEL_COLUMNS
        self.products[start:stop, :stop] += rows[:, start:stop].T @ rows[:, :stop]


def _select_weighted_rows(
    task: PredictionTask, features: Matrix, labels: Doubles, weights: Doubles
) -> tuple[Matrix, Array, Array]:
    selection = slice(None) if weights.all() else np.flatnonzero(weights)
    return features[selection], task.compute_targets(labels[selection]), weights[selection]


class RidgeSolver:
    """A direct solver for Σ (w·f + b − y)² + strength / 2 · wᵀRw. `penalty_matrix` is R, or its diagonal."""

    makes_passes = False

    def __init__(self, task: PredictionTask, penalty_matrix: Array) -> None:
        self.task, self.penalty_matrix = task, penalty_matrix
        self.gram: GramMatrix | None = None

    def set_examples(self, examples: Examples, added: Examples | None = None) -> None:
        """Accumulate the Gram matrix. If `examples` are the previous ones plus `added`, read only `added`."""
        select_rows = partial(_select_weighted_rows, self.task)
        make_gram = partial(GramMatrix, len(self.penalty_matrix) + self.task.output_count + 1)
        if added is None or self.gram is None:
            self.gram = None  # Free the old matrix before the new one is allocated.
            self.gram = examples.sum_batches(select_rows, make_gram, self.task.output_count)
        else:
            self.gram += added.sum_batches(select_rows, make_gram, self.task.output_count)

    def start_trial(self, deadline: float) -> None:
        """Do nothing: a direct solver has no approximate mode."""

    def clear_examples(self) -> None:
        self.gram = None

    def solve_heads(self, strength: float, widths: Sequence[int]) -> list[LinearHead]:
        """Return one head per width, on that many leading features, from a single factorisation."""
        assert self.gram is not None
        width, means = max(widths), self.gram.products[-1] / self.gram.products[-1, -1]
        feature_means, target_means = means[:width], means[len(self.penalty_matrix) : -1]
        with limit_blas_threads():
            try:
                factor, right_sides = np.hsplit(self._factorise_system(strength, width), [width])
            except np.linalg.LinAlgError:
                raise SofiaError(
                    f"collinear features make the system singular; raise {mark_setting('penalty')}"
                ) from None
            solutions = np.hstack([right_sides * (np.arange(width) < count)[:, None] for count in widths])
            for start in range(0, width, _BLOCK_SIZE)[::-1]:
                block, later = slice(start, start + _BLOCK_SIZE), slice(start + _BLOCK_SIZE, None)
                residuals = solutions[block] - factor[block, later] @ solutions[later]
                solutions[block] = np.linalg.solve(factor[block, block], residuals)
        rounded = np.hsplit(solutions.astype(np.float32), len(widths))
        return [self.task.build_head(w[:count], target_means - feature_means @ w) for w, count in zip(rounded, widths)]

    def _factorise_system(self, strength: float, width: int) -> DoubleMatrix:
        """Return the upper Cholesky factor U of the normal equations, followed by U⁻ᵀ times their right-hand sides.

        The factorisation is blocked, since NumPy would copy the whole matrix twice. SciPy holds the GIL, and importing
        it takes a seventh of a small fit.
        """
        assert self.gram is not None
        products, outputs = self.gram.products, slice(len(self.penalty_matrix), -1)
        # The bias is eliminated first, which centres the features and the targets.
        factor = np.empty((1 + width, width + self.task.output_count))
        factor[0] = np.append(products[-1, :width], products[-1, outputs]) / np.sqrt(products[-1, -1])
        for start in range(0, width, _BLOCK_SIZE):
            stop = min(start + _BLOCK_SIZE, width)
            block = slice(start, stop)
            diagonal = np.diag_indices(stop - start)
            rows = np.vstack([products[start:width, block], products[outputs, block]])
            rows -= factor[: 1 + start, start:].T @ factor[: 1 + start, block]
            # This ridge is larger than the rounding error of the centring, so collinear columns still factorise.
            rows[diagonal] += 1e-14 * products.diagonal()[block] + 1e-300
            if self.penalty_matrix.ndim == 1:
                rows[diagonal] += strength / 2 * self.penalty_matrix[block]
            else:
                rows[: width - start] += np.float64(strength / 2) * self.penalty_matrix[start:width, block]
            diagonal_factor, below = np.linalg.cholesky(rows[: stop - start]), rows[stop - start :]
            off_diagonal = np.linalg.solve(diagonal_factor, below.T)
            factor[1 + start : 1 + stop, start:] = np.hstack([diagonal_factor.T, off_diagonal])
        return factor[1:]
