"""The iterative solver: preconditioned L-BFGS for any loss and any feature count, with one data pass per step."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np

from sofia_py.features.steps.scaling import compute_column_moments
from sofia_py.linear.examples import Examples
from sofia_py.linear.head import LinearHead
from sofia_py.linear.lbfgs import LbfgsIterate, minimise_lbfgs
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.matrix import Matrix, SparseMatrix
from sofia_py.runtime.errors import SofiaError, mark_setting
from sofia_py.runtime.jit.array_types import Array, DoubleMatrix, Doubles, FloatMatrix, Floats, Indices, Ints, u64
from sofia_py.runtime.jit.decorators import kernel
from sofia_py.runtime.memory import reserve_job_memory
from sofia_py.runtime.progress import log, track_progress
from sofia_py.runtime.threads import limit_blas_threads, map_in_order

MAX_SOLVER_PASSES, _MAX_TRIAL_PASSES = 1000, 300
SOLVER_BYTES_PER_WEIGHT = 190  # Half of this is the L-BFGS history.
# The solver stops when the expected decrease is below this fraction of the objective. A trial of a penalty only
# has to rank it among the others, so it stops sooner.
_TOLERANCE, _TRIAL_TOLERANCE = 1e-4, 1e-3
_MAX_PENALTY = 1e30  # A larger one would overflow float32, and this one already zeroes every weight.
_MIN_MEMORY_BYTES = 48 << 20  # This fits in the memory that a tool may use beyond its budget.

_MAX_RANK, _MIN_RANK = 384, 16  # The number of principal directions in the preconditioner.
_SKETCH_BYTES = 32  # Per feature and direction, while the sketch is computed.
_SKETCH_ROWS = 4096
# Gradients are float32, and the preconditioner divides their rounding error by a direction's variance. One-hot
# and constant columns have directions of no variance, so each variance is raised by this fraction of its scale.
_DAMPING = 1e-5


class SolverCoordinates:
    """The coordinates v in which the features are centred and the penalty wᵀRw is ‖v‖², and their preconditioner.

    `penalty_matrix` is R, or its diagonal. The transform is folded into the weights, so features are never copied and
    sparse ones stay sparse. `vectors` hold v, with shape (outputs, features + 1) and the bias last.
    """

    def __init__(self, features: Matrix, penalty_matrix: Array, memory: int) -> None:
        moments = compute_column_moments(features)
        self.means = moments.mean
        self.transform = penalty_matrix**-0.5 if penalty_matrix.ndim == 1 else _invert_cholesky_factor(penalty_matrix)
        # Centring a float32 gradient leaves an error in proportion to the column's mean.
        variances = moments.variance + np.square(_DAMPING * moments.mean)
        rank = max(memory // 3, 32 << 20) // (_SKETCH_BYTES * max(len(penalty_matrix), 1))
        rank = min(max(rank, 1), _MAX_RANK)
        max_useful_rank = max(len(features) // 4, _MIN_RANK)  # A small sample cannot estimate more directions reliably.
        self.directions: Array | None = None  # None stands for the axes.
        if isinstance(features, SparseMatrix):
            self.variances = variances / penalty_matrix
        elif len(penalty_matrix) <= rank:
            self.directions, self.variances = self._decompose_covariance(features, variances)
        else:
            self.directions, self.variances = self._sketch_covariance(features, min(rank, max_useful_rank))

    def to_weights(self, vectors: Array) -> tuple[FloatMatrix, Array]:
        """Return the weights, of shape (features, outputs), and the biases for the untransformed features."""
        slopes = vectors[:, :-1]
        slopes = slopes * self.transform if self.transform.ndim == 1 else slopes @ self.transform.T
        weights = np.ascontiguousarray(slopes.T, np.float32)
        return weights, vectors[:, -1] - self.means @ weights

    def transform_gradient(self, weight_gradient: Array, bias_gradient: Array) -> FloatMatrix:
        """Return a gradient of shape (outputs, features), with its bias gradient, in these coordinates."""
        centred = weight_gradient - np.outer(bias_gradient, self.means)
        return np.column_stack([self._transform_rows(centred), bias_gradient]).astype(np.float32)

    def apply_preconditioner(self, penalty: float, vectors: Array, curvature: Array) -> FloatMatrix:
        """Return `vectors` divided by the approximate Hessian, curvature · covariance + penalty."""
        curvature = np.maximum(curvature, 1e-3)[:, None]
        gains = (1 / np.maximum(curvature * self.variances + penalty, 1e-30)).astype(np.float32)
        slopes = vectors[:, :-1]
        if self.directions is None:
            slopes = slopes * gains
        elif len(self.variances) == len(self.means):
            slopes = (((slopes @ self.directions) * gains) @ self.directions.T).astype(np.float32)
        else:
            residual_gain = gains[:, :1]  # Directions outside the sketch get its minimum variance.
            slopes = slopes * residual_gain + ((slopes @ self.directions) * (gains - residual_gain)) @ self.directions.T
        return np.column_stack([slopes, (vectors[:, -1:] / curvature).astype(np.float32)])

    def _transform_rows(self, rows: Array) -> Array:
        transform = self.transform.astype(rows.dtype, copy=False)
        return rows * transform if transform.ndim == 1 else rows @ transform

    def _decompose_covariance(self, features: FloatMatrix, variances: Array) -> tuple[Array, Array]:
        """Return the eigenvectors and eigenvalues of the damped covariance. `variances` are the columns' own."""
        rows = features[_sample_sketch_rows(features)] - self.means
        covariance = rows.T @ rows / len(rows)
        is_underestimated = covariance.diagonal() < variances / 4  # A rare level may be in none of these rows.
        covariance += np.diag(np.where(is_underestimated, variances, _DAMPING * variances))
        eigenvalues, directions = np.linalg.eigh(self._transform_rows(self._transform_rows(covariance).T))
        return directions, np.maximum(eigenvalues, 1e-15 * eigenvalues.max(initial=0))

    def _sketch_covariance(self, features: FloatMatrix, rank: int) -> tuple[FloatMatrix, Array]:
        """Return the covariance's leading eigenvectors and ascending eigenvalues, from a Nyström sketch."""
        row_indices, means = _sample_sketch_rows(features), self.means.astype(np.float32)
        probes = _orthonormalise_columns(self._transform_rows(features[row_indices[:rank]] - means).T)[0]

        def multiply_batch(batch: Array) -> Array:
            rows = self._transform_rows(features[batch] - means)
            return rows.T @ (rows @ probes / np.float32(len(row_indices)))

        batch_rows = min(rank, 256)
        reserve_job_memory("a sketch", len(means) * (8 * batch_rows + 4 * rank))
        batches = np.split(row_indices, range(batch_rows, len(row_indices), batch_rows))
        sketch = sum(map_in_order(multiply_batch, batches), np.zeros(probes.shape))
        eigenvalues, eigenvectors = np.linalg.eigh(probes.T @ sketch)
        mask = eigenvalues > 1e-7 * eigenvalues.max(initial=0)
        directions, variances = _orthonormalise_columns(sketch @ (eigenvectors[:, mask] / np.sqrt(eigenvalues[mask])))
        if not len(variances):
            return np.zeros((len(means), 1), np.float32), np.zeros(1)
        return directions, np.maximum(variances, _DAMPING * variances[-1])


def _sample_sketch_rows(features: FloatMatrix) -> Array:
    return np.random.default_rng(0).permutation(len(features))[:_SKETCH_ROWS]


def _orthonormalise_columns(columns: Array) -> tuple[FloatMatrix, Array]:
    """Return a tall matrix's left singular vectors and squared singular values, without the negligible ones."""
    columns = columns.astype(np.float64, copy=False)
    eigenvalues, eigenvectors = np.linalg.eigh(columns.T @ columns)
    mask = eigenvalues > 1e-10 * eigenvalues.max(initial=0)
    return (columns @ (eigenvectors[:, mask] / np.sqrt(eigenvalues[mask]))).astype(np.float32), eigenvalues[mask]


def _invert_cholesky_factor(penalty_matrix: Array) -> Array:
    from scipy.linalg import cholesky, lapack

    with limit_blas_threads():
        return lapack.dtrtri(cholesky(penalty_matrix.astype(np.float64)), overwrite_c=True)[0]


@dataclass(frozen=True)
class BatchLossTotals:
    """One batch's contribution to `LossTotals`."""

    sums: DoubleMatrix
    # For dense rows, the gradient in the weights: (outputs, features). For sparse rows that could be far larger than
    # the batch, so this is the gradient in the scores, (rows, outputs), and `LossTotals` multiplies it out.
    gradient: Array
    sparse: SparseMatrix | None = None


class LossTotals:
    """The loss and its derivatives, summed over the rows of a pass."""

    def __init__(self, width: int, output_count: int) -> None:
        self.sums = np.zeros((3, output_count))  # The loss, and its gradient and Hessian in the scores.
        self.dense, self.sparse = np.zeros((output_count, width)), np.zeros((width, output_count))

    def __iadd__(self, other: LossTotals | BatchLossTotals | None) -> LossTotals:
        if other is None:
            return self
        self.sums += other.sums
        if isinstance(other, LossTotals):
            self.dense += other.dense + other.sparse.T
        elif other.sparse is None:
            self.dense += other.gradient
        else:
            rows = other.sparse
            _add_sparse_gradient(rows.indptr, rows.indices, rows.values, other.gradient, self.sparse)
        return self


@kernel(fastmath=True)
def _add_sparse_gradient(
    indptr: Ints, indices: Indices, values: Floats, gradient: DoubleMatrix, out: DoubleMatrix
) -> None:
    for i in range(len(gradient)):
        for entry in range(u64(indptr[i]), u64(indptr[i + 1])):
            for output in range(gradient.shape[1]):
                out[indices[entry], output] += values[entry] * gradient[i, output]


def _compute_batch_totals(
    task: PredictionTask, outputs: slice, loss: str, head: LinearHead, batch: Matrix, labels: Doubles, weights: Doubles
) -> BatchLossTotals:
    unweighted_terms = task.get_loss(loss)(head.compute_scores(batch), task.compute_loss_targets(labels, outputs))
    terms = np.multiply(unweighted_terms, weights[:, None])
    if isinstance(batch, SparseMatrix):
        return BatchLossTotals(terms.sum(axis=1), terms[1], batch)
    return BatchLossTotals(terms.sum(axis=1), terms[1].T.astype(np.float32) @ batch)


class LbfgsSolver:
    """A solver for Σ loss(w·f + b, y) + strength / 2 · wᵀRw per output. `penalty_matrix` is R, or its diagonal.

    `features` are those of some or all of the examples. The preconditioner estimates their covariance, at the highest
    rank that `memory` allows. The outputs are independent, and are solved in groups that fit in memory.
    """

    makes_passes = True

    def __init__(
        self,
        task: PredictionTask,
        penalty_matrix: Array,
        loss: str,
        features: Matrix,
        memory: int = 0,
        max_passes: int | None = None,
    ) -> None:
        self.task, self.loss, self.coordinates = task, loss, SolverCoordinates(features, penalty_matrix, memory)
        self.solutions = {
            math.inf: np.zeros((task.output_count, len(penalty_matrix) + 1), np.float32)
        }  # For warm starts.
        self.examples: Examples | None = None
        self.tolerance, self.deadline = _TOLERANCE, math.inf
        self.max_passes, self.memory_bytes = max_passes or MAX_SOLVER_PASSES, max(memory // 2, _MIN_MEMORY_BYTES)

    def set_initial_weights(self, weights: FloatMatrix, max_passes: int) -> LbfgsSolver:
        """Start from `weights` with no bias, stop after `max_passes`, and return self. R must be diagonal."""
        vectors = [weights.T / self.coordinates.transform, (self.coordinates.means @ weights)[:, None]]
        self.solutions, self.max_passes = {1.0: np.hstack(vectors).astype(np.float32)}, max_passes
        return self

    def set_examples(self, examples: Examples, added: Examples | None = None) -> None:
        """Set the training examples, and end any trial."""
        self.examples, self.tolerance, self.deadline = examples, _TOLERANCE, math.inf

    def start_trial(self, deadline: float) -> None:
        """Solve approximately until `set_examples`. Discard earlier solutions, which were fitted to validation rows."""
        self.tolerance, self.deadline = _TRIAL_TOLERANCE, deadline
        self.solutions = {math.inf: self.solutions[math.inf]}

    def clear_examples(self) -> None:
        self.examples = None

    def solve_heads(self, strength: float, widths: Sequence[int]) -> list[LinearHead]:
        """Return one head, on all features. Raise `SofiaError` on non-convergence, unless an approximation suffices."""
        assert self.examples is not None
        strength = min(strength, _MAX_PENALTY * self.examples.total_weight)
        nearest = min(self.solutions, key=lambda solved: abs(math.log(solved) - math.log(strength)))
        penalty, start = strength / self.examples.total_weight, self.solutions[nearest]
        group_size = max(self.memory_bytes // (SOLVER_BYTES_PER_WEIGHT * start.shape[1]), 1)
        groups = [slice(first, first + group_size) for first in range(0, len(start), group_size)]
        vectors, passes, converged = zip(*(self._solve_outputs(penalty, outputs, start[outputs]) for outputs in groups))
        if not all(converged) and (self.tolerance, self.max_passes) == (_TOLERANCE, MAX_SOLVER_PASSES):
            raise SofiaError(
                f"the solver did not converge in {max(passes)} passes; raise {mark_setting('penalty')} "
                f"above {penalty:.3g}, or pass {mark_setting('scale')} standard"
            )
        if len(groups) > 1:  # Memory is short, so only the latest solution is kept as a warm start.
            self.solutions = {solved: vector for solved, vector in self.solutions.items() if solved == math.inf}
        self.solutions[strength] = solution = np.vstack(vectors)
        del start, vectors
        weights, biases = zip(*(self.coordinates.to_weights(solution[outputs]) for outputs in groups))
        return [self.task.build_head(np.hstack(weights), np.concatenate(biases))]

    def _solve_outputs(self, penalty: float, outputs: slice, start: Array) -> tuple[Array, int, bool]:
        """Return the solutions for `outputs`, the number of passes, and whether they converged."""
        evaluate = partial(self._evaluate_objective, penalty, outputs)
        precondition = partial(self.coordinates.apply_preconditioner, penalty)
        tolerance, max_passes = self.tolerance, min(self.max_passes, _MAX_TRIAL_PASSES)
        if self.tolerance == _TOLERANCE:
            tolerance, max_passes = _TOLERANCE * self.task.get_loss(self.loss).tolerance_factor, self.max_passes
        iterates = minimise_lbfgs(evaluate, precondition, start, tolerance)
        with track_progress(f"penalty {penalty:.3g}", unit="pass") as advance:
            for passes, (iterate, has_converged) in enumerate(islice(iterates, max_passes), 1):  # noqa: B007
                advance(objective=iterate.value.sum())
                log.debug("penalty %g, pass %d: %.7g", penalty, passes, iterate.value.sum())
                if passes > 2 and time.monotonic() > self.deadline:
                    break
        return iterate.weights, passes, has_converged

    def _evaluate_objective(self, penalty: float, outputs: slice, vectors: Array) -> LbfgsIterate:
        assert self.examples is not None
        weights, biases = self.coordinates.to_weights(vectors)
        batch_function = partial(_compute_batch_totals, self.task, outputs, self.loss, LinearHead(weights, biases))
        totals = self.examples.sum_batches(batch_function, partial(LossTotals, *weights.shape), len(vectors))
        loss, bias_gradient, curvature = totals.sums / self.examples.total_weight
        weight_gradient = (totals.dense + totals.sparse.T) / self.examples.total_weight
        gradient = self.coordinates.transform_gradient(weight_gradient, bias_gradient)
        penalised = vectors[:, :-1]
        gradient[:, :-1] += penalty * penalised
        squared_norms = np.einsum("ij,ij->i", penalised, penalised, dtype=np.float64)
        return LbfgsIterate(vectors, loss + penalty / 2 * squared_norms, gradient, curvature)
