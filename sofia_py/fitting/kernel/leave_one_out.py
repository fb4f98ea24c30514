"""The leave-one-out loss of kernel ridge regression on a batch, and its two O(batch³) matrix operations.

Both operations compute one triangle and mirror it. At a few hundred rows LAPACK's inverse takes twice as long, and
SciPy holds the GIL while it runs.
"""

import numpy as np

from sofia_py.linear.head import softmax
from sofia_py.linear.task import PredictionTask
from sofia_py.runtime.jit.array_types import Array, Doubles, FloatMatrix, Ints, f32, u64
from sofia_py.runtime.jit.decorators import inline, kernel
from sofia_py.runtime.jit.linalg import multiply_panel
from sofia_py.runtime.jit.simd import (
    CACHE_LINE_LANES,
    FLOAT32_LANES,
    PANEL_COLUMNS,
    add_scaled,
    broadcast_like,
    load_vector,
    store_vector,
)

_PIVOT_COUNT = FLOAT32_LANES  # Swept together, so that their block fills one SIMD vector.
_TILE_ROWS = 64  # This many rows of both factors stay in the L1 cache.


class LeaveOneOutLoss:
    """For regression, rows × ln(mean squared error). For classes, twice the summed log loss of a softmax."""

    def __init__(self, task: PredictionTask, labels: Doubles, periods: Ints | None = None) -> None:
        """With `periods`, a row is left out with its entire period, so that no kernel learns per-period shocks."""
        self.periods = periods
        self.buffers: dict[int, tuple[FloatMatrix, FloatMatrix]] = {}  # The gradient's factors, by batch size.
        targets = task.compute_targets(labels)
        self.class_mask = targets > 0 if task.classes else None
        target_std = np.sqrt(targets.var(axis=0).mean()) or 1
        self.targets = ((targets - targets.mean(axis=0)) / target_std).astype(np.float32)
        class_counts = (targets > 0).sum(axis=0) + 0.5
        self.log_priors = np.log(
            class_counts / (len(labels) + 1 - class_counts) if task.output_count == 1 else class_counts
        )

    def compute_gradients(
        self, system: FloatMatrix, batch: Array, sharpness: float
    ) -> tuple[float, FloatMatrix, float]:
        """Return the loss, and its gradients for `system` (similarities plus noise; padded) and for ln `sharpness`."""
        count, output_count = len(batch), self.targets.shape[1]
        if count not in self.buffers:
            shape = count + 2 * output_count, count
            self.buffers[count] = allocate_padded(*shape), allocate_padded(*shape)
        left, right = (buffer[:, :count] for buffer in self.buffers[count])
        inverse = invert_positive_definite(system)[:, :count]
        duals = inverse @ self.targets[batch]
        if self.periods is None:
            diagonal = inverse.diagonal()[:, None]
            residuals = duals / diagonal  # The closed form of each row's leave-one-out residual.
            loss, residual_gradient, sharpness_gradient = self._compute_loss(residuals, batch, sharpness)
            residual_gradient = (residual_gradient / diagonal).astype(np.float32)
            np.multiply(inverse, (residual_gradient * residuals).sum(axis=1)[:, None], out=left[:count])
        else:  # The same, with a block of the inverse for each period in place of its diagonal.
            is_block = self.periods[batch] == self.periods[batch, None]
            blocks = invert_positive_definite(inverse * is_block)[:, :count]
            residuals = blocks @ duals
            loss, residual_gradient, sharpness_gradient = self._compute_loss(residuals, batch, sharpness)
            residual_gradient = blocks @ residual_gradient.astype(np.float32)
            products = residual_gradient @ residuals.T / 2
            left[:count] = (products + products.T) * is_block @ inverse
        dual_gradient = inverse @ residual_gradient / -2
        right[:count] = inverse
        left[count:], right[count:] = np.hstack([dual_gradient, duals]).T, np.hstack([duals, dual_gradient]).T
        return loss, compute_symmetric_product(*self.buffers[count], count), sharpness_gradient

    def _compute_loss(self, residuals: Array, batch: Array, sharpness: float) -> tuple[float, Array, float]:
        if self.class_mask is None:
            error = float(np.mean(residuals**2)) + 1e-8
            return len(batch) * np.log(error), 2 * residuals / error, 0.0
        scores, class_mask = sharpness * (self.targets[batch] - residuals), self.class_mask[batch]
        logits = scores + self.log_priors
        probabilities = softmax(logits) if logits.shape[1] > 1 else (1 + np.tanh(logits / 2)) / 2
        likelihoods = probabilities[class_mask] if logits.shape[1] > 1 else np.abs(probabilities - ~class_mask)
        loss, gradient = -2 * np.log(likelihoods + 1e-30).sum(), 2 * (probabilities - class_mask)
        return loss, -sharpness * gradient, float(np.vdot(gradient, scores))


def allocate_padded(row_count: int, column_count: int) -> FloatMatrix:
    """Return aligned zeros padded to whole panels. A row is an odd number of cache lines, to avoid set conflicts."""
    width = column_count + -column_count % max(PANEL_COLUMNS, FLOAT32_LANES) + CACHE_LINE_LANES
    buffer = np.zeros(row_count * width + CACHE_LINE_LANES, np.float32)
    offset = -buffer.ctypes.data // 4 % CACHE_LINE_LANES
    return buffer[offset : offset + row_count * width].reshape(row_count, width)


def invert_positive_definite(matrix: Array) -> FloatMatrix:
    """Return the inverse, laid out as by `allocate_padded`. Only the lower triangle of `matrix` is read."""
    count = len(matrix)
    swept = allocate_padded(count, count)
    np.negative(matrix, out=swept[:, :count])
    _sweep_pivots(swept, allocate_padded(_PIVOT_COUNT, swept.shape[1]))
    return swept


def compute_symmetric_product(left: FloatMatrix, right: FloatMatrix, column_count: int) -> FloatMatrix:
    """Return leftᵀ @ right, which must be symmetric. All three are laid out as by `allocate_padded`."""
    product = allocate_padded(column_count, column_count)
    _multiply_symmetric(left, right, product)
    return product


@kernel(fastmath=True)
def _multiply_symmetric(left: FloatMatrix, right: FloatMatrix, out: FloatMatrix) -> None:
    for start in range(0, len(left), _TILE_ROWS):
        _add_triangle(left[start : start + _TILE_ROWS], right[start : start + _TILE_ROWS], out)
    mirror_lower_triangle(out)


@kernel(fastmath=True)
def _sweep_pivots(matrix: FloatMatrix, rows: FloatMatrix) -> None:
    """Turn a negated matrix into its inverse with the sweep operator (Goodnight, 1979), one pivot block at a time.

    With the pivots' block D and their `rows` R, in which the identity stands for D, a step adds RᵀD⁻¹R.
    """
    count = len(matrix)
    block = count + -count % FLOAT32_LANES  # The `rows` hold D from this column on.
    for start in range(0, count, _PIVOT_COUNT):
        pivot_count = min(_PIVOT_COUNT, count - start)
        for r in range(pivot_count):
            matrix_row, row = matrix[start + r], rows[r]
            for j in range(start):
                row[j], matrix_row[j] = matrix_row[j], f32(0)
            for s in range(pivot_count):
                row[start + s], row[block + s] = f32(r == s), -matrix[start + max(r, s), start + min(r, s)]
        for j in range(u64(start), u64(count)):
            matrix_row = matrix[j][start:]
            for r in range(pivot_count if j >= u64(start + pivot_count) else 0):
                rows[r, j] = matrix_row[r]
            for r in range(pivot_count):
                matrix_row[r] = f32(0)
        _whiten_rows(rows[:pivot_count], block)
        _add_triangle(rows[:pivot_count], rows[:pivot_count], matrix)
    mirror_lower_triangle(matrix)


@inline
def _whiten_rows(rows: FloatMatrix, block: int) -> None:
    """Multiply the rows by the inverse of their block's Cholesky factor."""
    for r in range(len(rows)):
        scale = f32(1)
        for offset in range(block, -1, -FLOAT32_LANES):  # The block comes first, as it gives the scale.
            lanes = load_vector(rows[r], offset)
            for s in range(r):
                lanes = add_scaled(lanes, load_vector(rows[s], offset), -rows[s, block + r])
            if offset == block:
                store_vector(rows[r], offset, lanes)
                scale = f32(1) / np.sqrt(max(rows[r, block + r], f32(1e-12)))
            store_vector(rows[r], offset, add_scaled(broadcast_like(lanes, 0), lanes, scale))


@inline
def _add_triangle(left: FloatMatrix, right: FloatMatrix, out: FloatMatrix) -> None:
    for start in range(0, len(out), PANEL_COLUMNS):
        multiply_panel(left.T[start : len(out)], right, start, out[start:], start, True)


@inline
def mirror_lower_triangle(matrix: FloatMatrix) -> None:
    """Copy the lower triangle to the upper."""
    for i in range(u64(len(matrix))):
        matrix_row = matrix[i]
        for j in range(i + u64(1), u64(len(matrix))):
            matrix_row[j] = matrix[j, i]
