"""At any penalty, each solver reaches the optimum or reports that it did not converge."""

import numpy as np
import pytest
from scipy.optimize import minimize

from sofia_py.linear import iterative
from sofia_py.linear.examples import InMemoryExamples
from sofia_py.linear.iterative import LbfgsSolver
from sofia_py.linear.losses import LOSSES
from sofia_py.linear.ridge import RidgeSolver
from sofia_py.linear.task import PredictionTask
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.threads import limit_blas_threads
from tests.linear.test_solvers import to_sparse_matrix

PENALTIES = 1e-300, 1e-12, 1e-7, 1e-5, 1e-2, 1e12, 1e300
ROW_COUNT = 400


def make_one_hot_problem(levels, noise, scale=1.0):
    """Return rows with a singular covariance (two numbers, a constant, two one-hot blocks), and ±1 labels."""
    rng = np.random.default_rng(0)
    numbers, blocks = (
        rng.normal(size=(ROW_COUNT, 2)),
        [np.eye(n)[rng.integers(n, size=ROW_COUNT)] for n in (3, levels)],
    )
    scores = numbers @ [1, 0.3] + blocks[0][:, 0] + noise * rng.normal(size=ROW_COUNT)
    rows = np.column_stack([numbers * [1, scale], np.full(ROW_COUNT, 3.7), *blocks])
    return rows.astype(np.float32), np.sign(scores)


def compute_objective(loss, penalty, rows, labels, weights, bias):
    values, gradient, _ = LOSSES[loss](rows @ weights + bias, labels)
    gradients = np.append(gradient @ rows / ROW_COUNT + penalty * weights, gradient.mean())
    return values.mean() + penalty / 2 * weights @ weights, gradients


def find_reference_optimum(loss, penalty, rows, labels):
    """Return the minimum objective that SciPy finds, in float64 and on equally scaled columns."""
    rows = rows.astype(np.float64)
    scales = np.append(np.sqrt(np.square(rows).mean(axis=0) + penalty + 1e-9), 1)

    def evaluate_scaled(point):
        value, gradient = compute_objective(loss, penalty, rows, labels, (point / scales)[:-1], point[-1])
        return value, gradient / scales

    with limit_blas_threads():
        return minimize(
            evaluate_scaled, np.zeros(len(scales)), jac=True, method="L-BFGS-B", options={"maxiter": 100}
        ).fun


def solve_problem(name, penalty, rows, labels, layout=np.asarray):
    task, penalty_matrix = PredictionTask(("-1", "1")), np.ones(rows.shape[1])
    solver = (
        RidgeSolver(task, penalty_matrix) if name == "ridge" else LbfgsSolver(task, penalty_matrix, name, layout(rows))
    )
    solver.set_examples(InMemoryExamples(layout(rows), labels, np.ones(ROW_COUNT)))
    [head] = solver.solve_heads(penalty * ROW_COUNT, [len(penalty_matrix)])
    return head.weights[:, 0].astype(np.float64), head.biases[0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["ridge", *LOSSES])
@pytest.mark.parametrize("noise", [0, 1], ids=["separable", "noisy"])
@pytest.mark.parametrize(
    ("layout", "levels", "scale"),
    [(np.asarray, 2, 1), (np.asarray, 2, 1e4), (np.asarray, 20, 1), (to_sparse_matrix, 20, 1e4)],
    ids=["narrow", "unscaled", "sketched", "sparse"],
)
def test_solver_reaches_optimum_or_fails_at_every_penalty(monkeypatch, name, noise, layout, levels, scale):
    monkeypatch.setattr(iterative, "_MAX_RANK", 16)  # So that 20 levels are too many to decompose in full.
    rows, labels = make_one_hot_problem(levels, noise, scale)
    loss = "squared" if name == "ridge" else name
    for penalty in PENALTIES:
        try:
            head = solve_problem(name, penalty, rows, labels, layout)
        except SofiaError:
            assert levels > 2 and penalty < 1e-5, "a well-conditioned problem must converge"
        else:
            penalty = min(penalty, 1e30)  # float32 ends near there.
            actual = compute_objective(loss, penalty, rows, labels, *head)[0]
            assert actual <= 1.01 * find_reference_optimum(loss, penalty, rows, labels) + 1e-3, penalty


def test_solver_fails_at_max_passes(monkeypatch):
    monkeypatch.setattr(iterative, "MAX_SOLVER_PASSES", 3)
    with pytest.raises(SofiaError, match="did not converge in 3 passes"):
        solve_problem("logistic", 1e-6, *make_one_hot_problem(2, 0))
