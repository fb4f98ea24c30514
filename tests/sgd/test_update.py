import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

from sofia_py.rows.matrix import SparseMatrix
from sofia_py.sgd.settings import LEARNERS, ROMMA_RADIUS, SCHEDULES, SgdSettings
from sofia_py.sgd.training import compute_learning_rates, compute_step_targets
from sofia_py.sgd.update import SgdLearner


def make_learner(rows, settings, bias=True, hash_width=None):
    csr = csr_array(rows)
    indptr, indices = csr.indptr.astype(np.int64), csr.indices.astype(np.uint32)
    matrix = SparseMatrix(indptr, indices + np.uint32(1), csr.data.astype(np.float32), rows.shape[1] + 1)
    return SgdLearner(matrix, np.zeros(hash_width or matrix.width, np.float32), settings, bias, hashed=bool(hash_width))


def apply_reference_step(w, x, y, i, settings):
    """Return the weights after one step of the textbook update, on dense vectors."""
    name, p, lam = settings.learner, w @ x, settings.lambda_
    eta = {"pegasos": 1 / (lam * i), "basic": 10 / (i + 10), "constant": 0.02}[settings.schedule]
    shrunk = w * max(1 - eta * lam, 1e-7)

    def project_weights(w, lam):
        return w / max(1, np.linalg.norm(w) * np.sqrt(lam))

    if name in ("sgd-svm", "pegasos"):
        return project_weights(shrunk + eta * y * x * (y * p < 1), lam * (name == "pegasos"))
    if name in ("logreg", "logreg-pegasos"):
        return project_weights(shrunk + eta * y * x * np.exp(-np.logaddexp(0, y * p)), lam * (name != "logreg"))
    if name == "least-mean-squares":
        return project_weights(shrunk + eta * (y - p) * x, lam)
    if name == "margin-perceptron":
        return w + eta * y * x * (y * p <= settings.perceptron_margin_size)
    if not x.any() or y * p >= 1:
        return w
    if name == "passive-aggressive":
        tau = min(settings.passive_aggressive_c, (1 - y * p) / (x @ x))
        return project_weights(w + tau * y * x, settings.passive_aggressive_lambda)
    if not w.any():
        return y * x
    norm_product = (x @ x) * (w @ w)
    delta = norm_product - p * p
    if delta <= 1e-9 * norm_product or norm_product < y * p:
        return w
    return project_weights((norm_product - y * p) / delta * w + (w @ w) * (y - p) / delta * x, ROMMA_RADIUS**-2)


def make_problem(steps, width=12):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(40, width)) * (rng.random((40, width)) < 0.5)).astype(np.float32)
    rows[0], rows[1] = 0, rows[2]
    labels = rng.choice([-1.0, 1.0, 3.0], 40)
    first, second = rng.integers(40, size=(2, steps))
    second[(labels[first] == labels[second]) | (rng.random(steps) < 0.4)] = -1
    return rows, labels, first, second


def assert_matches_reference(learner, dense, labels, first, second):
    settings, w = learner.settings, np.zeros(dense.shape[1])
    for i, (a, b) in enumerate(zip(first, second), 1):
        x, y = (dense[a], labels[a]) if b < 0 else (dense[a] - dense[b], labels[a] - labels[b])
        w = apply_reference_step(w, x, y if settings.learner == "least-mean-squares" else np.sign(y), i, settings)
    rates = compute_learning_rates(settings, np.arange(1.0, len(first) + 1))
    for batch in slice(0, 70), slice(70, None):
        steps = first[batch], second[batch]
        learner.run_steps(*steps, compute_step_targets(labels, *steps, settings), rates[batch])
    assert w.any()
    np.testing.assert_allclose(learner.get_weights(), w, rtol=0, atol=1e-8 * np.abs(w).max())


@pytest.mark.parametrize(("name", "schedule", "bias"), list(itertools.product(LEARNERS, SCHEDULES, [1, 0])))
def test_update_matches_numpy_reference(name, schedule, bias):
    rows, *steps = make_problem(300)
    learner = make_learner(rows, SgdSettings(name, schedule=schedule), bias)
    assert_matches_reference(learner, np.column_stack([np.full(40, float(bias)), rows]), *steps)


@pytest.mark.parametrize(
    "settings",
    [
        SgdSettings("passive-aggressive", passive_aggressive_c=0.05),
        SgdSettings("passive-aggressive", passive_aggressive_lambda=3),
        SgdSettings("margin-perceptron", perceptron_margin_size=0),
        SgdSettings("pegasos", schedule="constant", lambda_=60),  # The scale underflows again and again.
        SgdSettings("logreg", schedule="constant", lambda_=30),
        SgdSettings("romma"),  # No plane separates the rows, so the weights grow to their limit.
    ],
)
def test_bounded_steps_and_scale_folding_match_reference(settings):
    rows, *steps = make_problem(3000)
    learner = make_learner(rows, settings)
    assert_matches_reference(learner, np.column_stack([np.ones(40), rows]), *steps)
    assert learner.get_squared_norm() == pytest.approx(learner.get_weights() @ learner.get_weights(), rel=1e-8)


@pytest.mark.parametrize("name", LEARNERS)
def test_hashed_steps_match_steps_on_expanded_rows(name):
    def hash_pair(i, j):
        word = (i << 32 | j) * 0x9E3779B97F4A7C15 % 2**64
        return 1 + (((word ^ word >> 32) * 0xBF58476D1CE4E5B9 % 2**64 >> 32) * 15 >> 32)

    rows, *steps = make_problem(200, width=6)
    padded, expanded = np.column_stack([np.ones(40), rows]), np.zeros((40, 16))
    for i, j in itertools.combinations_with_replacement(range(7), 2):
        expanded[:, j and hash_pair(i, j)] += padded[:, i] * padded[:, j]
    assert_matches_reference(make_learner(rows, SgdSettings(name), hash_width=16), expanded, *steps)


def test_underflowed_weight_is_reactivated():
    rows, first = np.eye(3, dtype=np.float32), np.repeat([0, 1, 0, 2], [5, 200, 1, 28])
    learner = make_learner(rows, SgdSettings("sgd-svm", schedule="constant", lambda_=60), bias=False)
    learner.run_steps(first, np.full(234, -1), np.ones(234), np.full(234, 0.02))
    np.testing.assert_allclose(learner.get_weights(), [0, 0.02 * 1e-7**28, 0.02 * 1e-7**29, 0.02], rtol=1e-6)


def test_equal_features_of_pair_cancel_exactly():
    learner = make_learner(np.array([[1e15, 3.0], [1e15, 1.0]]), SgdSettings("passive-aggressive"))
    learner.run_steps(np.array([0]), np.array([1]), np.ones(1), np.ones(1))
    assert learner.get_weights().tolist() == [0, 0, 0.5]


def test_weights_stay_accurate_over_100_million_steps():
    """While every margin is under 1, the SVM's weights are exactly the mean of yx / λ."""
    settings, batch = SgdSettings("sgd-svm", lambda_=4), 10**5
    rows = np.array([[0.3, 0], [0, 0.7]], np.float32)
    learner, first, second = make_learner(rows, settings, bias=False), np.arange(batch) % 2, np.full(batch, -1)
    signs, iterations = 1.0 - 2 * first, np.arange(1.0, batch + 1)
    for completed in range(0, 10**8, batch):
        learner.run_steps(first, second, signs, compute_learning_rates(settings, iterations + completed))
    np.testing.assert_allclose(learner.get_weights()[1:], (rows[0] - rows[1]) / 2 / 4, rtol=1e-9)
    assert learner.get_squared_norm() == pytest.approx(learner.get_weights() @ learner.get_weights(), rel=1e-9)
