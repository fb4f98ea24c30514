"""Linear heads compared with scikit-learn and float64 NumPy."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from sklearn import linear_model, svm
from sklearn.preprocessing import StandardScaler

from sofia_py.features.steps.scaling import compute_column_moments
from sofia_py.fitting.fit import fit_linear_head
from sofia_py.linear.examples import InMemoryExamples
from sofia_py.linear.head import fit_calibration
from sofia_py.linear.iterative import SOLVER_BYTES_PER_WEIGHT, LbfgsSolver
from sofia_py.linear.losses import LOSSES
from sofia_py.linear.ridge import RidgeSolver
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.matrix import SparseMatrix


def to_sparse_matrix(dense):
    csr = csr_matrix(dense)
    return SparseMatrix(csr.indptr.astype(np.int64), csr.indices.astype(np.uint32), csr.data, dense.shape[1])


def make_problem(row_count=400, width=30, classes=0, density=1.0):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(row_count, width)) + rng.normal(size=(row_count, 1))
    rows = (rows * (rng.random(rows.shape) < density)).astype(np.float32)
    outputs = rows @ rng.normal(size=(width, classes or 1)) + 2 * rng.normal(size=(row_count, classes or 1))
    return rows, outputs.argmax(axis=1).astype(float) if classes else 100 + outputs[:, 0]


@pytest.mark.parametrize("layout", [np.asarray, to_sparse_matrix])
@pytest.mark.parametrize("width", [30, 250])
def test_ridge_matches_sklearn(layout, width):
    rows, labels = make_problem(2500, width, density=0.5)
    head = fit_linear_head(layout(rows), labels, penalty=0.1, scale="none").head
    expected = linear_model.Ridge(0.1 * len(rows) / 2).fit(rows.astype(float), labels)
    np.testing.assert_allclose(head.predict(rows), expected.predict(rows), atol=1e-3)


def test_penalty_scaling_matches_standardised_features():
    rows, labels = make_problem()
    rows = rows * np.logspace(-4, 4, 30, dtype=np.float32)
    standard = StandardScaler().fit_transform(rows.astype(float))
    expected = linear_model.Ridge(0.5 * len(rows) / 2).fit(standard, labels).predict(standard)
    np.testing.assert_allclose(fit_linear_head(rows, labels, penalty=0.5).head.predict(rows), expected, atol=1e-3)


def test_single_factorisation_solves_every_feature_prefix():
    rows, labels = make_problem()
    ridge = RidgeSolver(PredictionTask(), np.ones(30))
    ridge.set_examples(InMemoryExamples(rows, labels, np.ones(400)))
    for width, head in zip([30, 11, 1], ridge.solve_heads(6.0, [30, 11, 1])):
        expected = linear_model.Ridge(3.0).fit(rows[:, :width].astype(float), labels)
        np.testing.assert_allclose(head.weights[:, 0], expected.coef_, atol=1e-5)
        np.testing.assert_allclose(head.biases[0], expected.intercept_, atol=1e-4)


def make_sklearn_classifier(loss, strength):
    if loss == "logistic":
        return linear_model.LogisticRegression(alpha=strength, tol=1e-9, max_iter=5000)
    # LIBLINEAR penalises the bias, unless its column is large.
    return svm.LinearSVC(C=1 / strength, dual=False, tol=1e-10, intercept_scaling=100, max_iter=5000)


@pytest.mark.parametrize("loss", ["squared-hinge", "logistic"])
@pytest.mark.parametrize(("layout", "width"), [(np.asarray, 30), (np.asarray, 500), (to_sparse_matrix, 500)])
@pytest.mark.parametrize("classes", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_classifier_objective_matches_sklearn(loss, layout, width, classes):
    rows, labels = make_problem(400, width, classes, density=0.3)
    head = fit_linear_head(layout(rows), labels, loss=loss, penalty=0.02, scale="none", folds=2).head

    def compute_objective(signs, weights, bias):
        margins = signs * (rows @ weights + bias)
        losses = np.log1p(np.exp(-margins)) if loss == "logistic" else np.maximum(0, 1 - margins) ** 2
        return losses.mean() + 0.01 * weights @ weights

    for output, label in enumerate(range(classes) if classes > 2 else [1]):
        signs = np.where(labels == label, 1, -1)
        reference = make_sklearn_classifier(loss, 0.02 * len(rows)).fit(rows.astype(float), signs)
        actual = compute_objective(signs, head.weights[:, output], head.biases[output])
        assert actual == pytest.approx(compute_objective(signs, reference.coef_[0], reference.intercept_[0]), rel=3e-3)


@pytest.mark.parametrize("layout", [np.asarray, to_sparse_matrix])
def test_solving_outputs_in_groups_matches_joint_solution(layout):
    rows, labels = make_problem(classes=5)
    task, heads = PredictionTask(tuple("01234")), []
    for memory_bytes in 1 << 30, 2 * 31 * SOLVER_BYTES_PER_WEIGHT:
        solver = LbfgsSolver(task, np.ones(30), "logistic", layout(rows))
        solver.memory_bytes = memory_bytes
        solver.set_examples(InMemoryExamples(layout(rows), labels, np.ones(400)))
        solver.solve_heads(80.0, [30])
        heads += solver.solve_heads(8.0, [30])
    assert len(solver.solutions) == 2  # The zero solution and the latest one.
    np.testing.assert_allclose(heads[1].weights, heads[0].weights, atol=0.03)
    np.testing.assert_allclose(heads[1].biases, heads[0].biases, atol=0.03)


def test_solvers_accept_full_penalty_matrix():
    rows, labels = make_problem()
    penalty_matrix = np.eye(30) + np.cov(rows[:50].T)
    centred = rows - rows.mean(axis=0, dtype=float)
    expected = np.linalg.solve(centred.T @ centred + 20 * penalty_matrix, centred.T @ labels)
    for solver in (
        RidgeSolver(PredictionTask(), penalty_matrix),
        LbfgsSolver(PredictionTask(), penalty_matrix, "squared", rows),
    ):
        solver.set_examples(InMemoryExamples(rows, labels, np.ones(400)))
        np.testing.assert_allclose(solver.solve_heads(40.0, [30])[0].weights[:, 0], expected, atol=0.01)


@pytest.mark.parametrize("layout", [np.asarray, to_sparse_matrix])
def test_sample_weights_match_sklearn(layout):
    rows, labels = make_problem()
    weights = np.arange(400.0) % 3
    expected = linear_model.Ridge(5.0).fit(rows.astype(float), labels, weights)
    for solver in (
        RidgeSolver(PredictionTask(), np.ones(30)),
        LbfgsSolver(PredictionTask(), np.ones(30), "squared", layout(rows)),
    ):
        solver.set_examples(InMemoryExamples(layout(rows), labels, weights))
        np.testing.assert_allclose(solver.solve_heads(10.0, [30])[0].weights[:, 0], expected.coef_, atol=0.01)


def test_selected_penalty_tracks_noise_variance():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(300, 100)).astype(np.float32)
    signal, noise = rows @ rng.normal(size=100) / 10, rng.normal(size=300)
    for noise_scale in 0.3, 1.5:
        bayes_penalty = 2 * noise_scale**2 * 100 / 300  # The Bayes penalty, for weights of variance 1 / 100.
        assert (
            bayes_penalty / 4
            < fit_linear_head(rows, signal + noise_scale * noise).model.info["penalty"]
            < bayes_penalty * 4
        )


def test_non_contiguous_rows_give_equal_weights():
    rows, labels = make_problem(classes=3)
    records = np.column_stack([labels, rows]).astype(np.float32)
    heads = [fit_linear_head(matrix, labels).head for matrix in (rows, records[:, 1:])]
    np.testing.assert_allclose(heads[0].weights, heads[1].weights, atol=1e-3)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_derivatives_match_finite_differences(name):
    scores, targets = np.linspace(-30.03, 30.03, 200), np.resize([-1.0, 1.0], 200)
    centre, above, below = (LOSSES[name](scores + step, targets) for step in (0, 1e-5, -1e-5))
    for order in 0, 1:
        np.testing.assert_allclose(centre[order + 1], (above[order] - below[order]) / 2e-5, atol=1e-5)


@pytest.mark.parametrize("layout", [np.asarray, to_sparse_matrix])
def test_column_moments_are_accurate_with_large_offset(layout):
    rows = make_problem(density=0.5)[0]
    rows[:, 0], rows[:, 1] = 1e6 + np.arange(400) % 2, 7
    moments = compute_column_moments(layout(rows))
    np.testing.assert_allclose(moments.mean, rows.mean(axis=0, dtype=float))
    np.testing.assert_allclose(moments.variance, rows.var(axis=0, dtype=float))


@pytest.mark.parametrize("classes", [2, 5])
def test_calibration_recovers_true_probabilities(classes):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(20_000, classes))
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    scores = (logits if classes > 2 else np.diff(logits)) / 37
    assert np.abs(fit_calibration(scores, labels).compute_probabilities(scores) - expected).mean() < 0.01


def test_calibration_smooths_probabilities_of_separable_classes():
    scores = np.resize([-1.0, 1.0], 20)[:, None]
    probabilities = fit_calibration(scores, np.resize([0, 1], 20)).compute_probabilities(scores)
    assert probabilities[1, 1] == pytest.approx(21 / 22, abs=0.01)  # Laplace's rule of succession.
