"""The dictionary trainers."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from scipy.special import expit, rel_entr
from scipy.stats import kstest

from sofia_py.dictionary.trainers import TRAINERS
from sofia_py.dictionary.trainers.base import create_trainer
from sofia_py.dictionary.trainers.networks import (
    AUTOENCODER_SPARSITY_WEIGHT,
    RBM_SPARSITY_WEIGHT,
    AutoencoderTrainer,
    RbmTrainer,
    SigmoidLayer,
)
from sofia_py.dictionary.trainers.sparse_coding import OmpTrainer
from sofia_py.rows.matrix import SparseMatrix
from sofia_py.runtime.errors import SofiaError
from sofia_py.runtime.threads import use_threads

NETWORKS = ["rbm", "autoencoder"]


def train_dictionary(method, rows, k, seed=0, thread_count=1, **flags):
    with use_threads(thread_count):
        return create_trainer(method, k, **flags).train_on_matrix(rows, np.random.default_rng(seed))


def get_short_training_flags(method):
    return {} if method in ("random", "samples") else {"iterations": 25}


def make_planted_data(k, width, nonzeros, count=4000, seed=0):
    """Return atoms, and noisy rows that combine `nonzeros` of them with random signs."""
    rng = np.random.default_rng(seed)
    atoms = rng.standard_normal((k, width))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    used = rng.random((count, k)).argsort(axis=1) < nonzeros
    codes = used * rng.uniform(1, 3, (count, k)) * rng.choice([-1, 1], (count, k))
    return atoms, (codes @ atoms + 0.02 * rng.standard_normal((count, width))).astype(np.float32)


def compute_best_cosines(atoms, dictionary):
    return abs(atoms @ dictionary.vectors.T).max(axis=1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("method", "nonzeros", "flags"), [("omp", 1, {}), ("omp", 3, {"nonzeros": 3}), ("sparse-coding", 3, {})]
)
def test_training_recovers_planted_dictionary(method, nonzeros, flags, seed):
    atoms, rows = make_planted_data(50, 20, nonzeros, seed=seed)
    assert compute_best_cosines(atoms, train_dictionary(method, rows, 50, seed, **flags)).min() > 0.99
    assert compute_best_cosines(atoms, train_dictionary("samples", rows, 50, seed)).min() < 0.9


def test_dead_and_duplicate_atoms_are_reseeded():
    atoms, rows = make_planted_data(10, 20, 1)
    start = atoms.astype(np.float32)
    start[3], start[5], start[8] = start[0], -start[1], 0
    assert (
        compute_best_cosines(
            atoms, OmpTrainer(10, iterations=100).refine_atoms(start, rows, np.random.default_rng(0))
        ).min()
        > 0.99
    )


def test_reported_objective_is_mean_over_rows():
    rows = make_planted_data(10, 20, 2, count=1000)[1]
    dictionary = train_dictionary("omp", rows, 10)
    errors = np.square(rows).sum(axis=1) - np.square(rows @ dictionary.vectors.T).max(axis=1)
    assert dictionary.training["objective"] == pytest.approx(errors.mean(), rel=1e-3)


def test_autoencoder_gradient_matches_finite_differences():
    rng, target = np.random.default_rng(0), 0.1
    layer = SigmoidLayer(rng.normal(size=(6, 4)), rng.normal(size=6), rng.normal(size=4))
    rows = rng.normal(size=(15, 4))

    def compute_activations():
        return expit(rows @ layer.weights.T + layer.biases)

    def compute_loss():
        means = compute_activations().mean(axis=0)
        error = np.square(compute_activations() @ layer.weights + layer.visible_biases - rows).sum() / len(rows)
        return (
            error / 2 + AUTOENCODER_SPARSITY_WEIGHT * (rel_entr(target, means) + rel_entr(1 - target, 1 - means)).sum()
        )

    gradients = (
        AutoencoderTrainer(6).compute_gradient(layer, rows, compute_activations().mean(axis=0), target, 0).gradients
    )
    for values, gradient in zip(layer, gradients, strict=True):
        for index in np.ndindex(values.shape):
            losses, value = [], values[index]
            for values[index] in value + 1e-6, value - 1e-6, value:
                losses.append(compute_loss())
            assert gradient[index] == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-6)


@pytest.mark.parametrize(
    ("method", "target", "max_error", "max_reported"),
    [
        ("rbm", 0.05, 0.145, 0.23),
        ("rbm", 0.15, 0.046, 0.19),
        ("autoencoder", 0.05, 0.09, 0.09),
        ("autoencoder", 0.15, 0.034, 0.033),
    ],
)
def test_networks_reach_target_error_and_activation(method, target, max_error, max_reported):
    """Evaluated on held-out rows far from the origin, through the stored weights and biases.

    The bounds are fractions of the variance, about a tenth above what training reaches.
    """
    rows = make_planted_data(20, 16, 2, count=5000)[1] * 30 + 100
    training_rows, held_out = rows[:4000], rows[4000:].astype(np.float64)

    dictionary = train_dictionary(method, training_rows, 60, activation=target, iterations=1000)
    weights = dictionary.vectors * dictionary.gains[:, None]
    hidden = expit(held_out @ weights.T + dictionary.biases)
    means, centred = hidden.mean(axis=0), held_out - held_out.mean(axis=0)
    reconstructed = (hidden - means) @ weights
    reconstructed *= np.vdot(reconstructed, centred) / np.vdot(
        reconstructed, reconstructed
    )  # The output's scale is not stored.
    assert np.square(reconstructed - centred).sum() < max_error * np.square(centred).sum()
    assert dictionary.training["reconstruction error"] < max_reported * training_rows.var(axis=0).sum()
    assert means.mean() == pytest.approx(target, rel=0.35)
    assert target / 2 < means.min() < means.max() < 2.5 * target


def test_rbm_gradient_matches_expected_contrastive_divergence():
    """Compare with the exact mean over the eight states of three hidden units."""
    rng, target = np.random.default_rng(0), 0.1
    weights, biases, visible_biases = layer = SigmoidLayer(
        rng.normal(size=(3, 4)), rng.normal(size=3), rng.normal(size=4)
    )
    rows, states = rng.normal(size=(5, 4)), np.array(list(np.ndindex(2, 2, 2)))
    hidden, reconstructed = expit(rows @ weights.T + biases), states @ weights + visible_biases
    probabilities = np.where(states, hidden[:, None], 1 - hidden[:, None]).prod(axis=2).mean(axis=0)
    reconstructed_hidden, means = expit(reconstructed @ weights.T + biases), hidden.mean(axis=0)
    expected = (
        (probabilities * reconstructed_hidden.T) @ reconstructed - hidden.T @ rows / len(rows),
        probabilities @ reconstructed_hidden - means + RBM_SPARSITY_WEIGHT * (means - target),
        probabilities @ reconstructed - rows.mean(axis=0),
    )
    gradients = RbmTrainer(3).compute_gradient(layer, rows.repeat(20_000, axis=0), means, target, 0).gradients
    for gradient, exact in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(gradient, exact, atol=0.01)


@pytest.mark.parametrize("method", NETWORKS)
def test_networks_reject_constant_rows(method):
    with pytest.raises(SofiaError, match="non-zero variance"):
        train_dictionary(method, np.ones((50, 4), np.float32), 3)


@pytest.mark.parametrize("method", TRAINERS.names)
def test_atoms_depend_on_the_seed_and_not_on_threads(method):
    rows = make_planted_data(10, 12, 2, count=1500)[1]
    serial, threaded, other_seed = (
        train_dictionary(method, rows, 20, seed, count, **get_short_training_flags(method)).vectors
        for seed, count in [(0, 1), (0, 3), (1, 1)]
    )
    np.testing.assert_array_equal(serial, threaded)
    assert serial.shape == (20, 12) and not np.array_equal(serial, other_seed)
    assert np.allclose(np.linalg.norm(serial, axis=1), 1, atol=1e-5) == (method != "kmeans")


@pytest.mark.parametrize("method", TRAINERS.names)
def test_sparse_and_dense_rows_give_same_atoms(method):
    rows = make_planted_data(10, 30, 1, count=300)[1]
    rows[abs(rows) < 0.4] = 0
    csr = csr_matrix(rows)
    sparse = SparseMatrix(csr.indptr.astype(np.int64), csr.indices.astype(np.uint32), csr.data, 30)
    expected = train_dictionary(method, rows, 8, **get_short_training_flags(method)).vectors
    np.testing.assert_allclose(
        train_dictionary(method, sparse, 8, **get_short_training_flags(method)).vectors, expected, atol=1e-3
    )


def test_random_atoms_point_in_uniform_directions():
    """On a sphere in three dimensions each coordinate is uniform."""
    atoms = train_dictionary("random", np.ones((1, 3), np.float32), 5000).vectors
    assert all(kstest(column, "uniform", (-1, 2)).pvalue > 0.001 for column in atoms.T)


def test_samples_skip_zero_rows_and_repeated_directions():
    rows = np.float32([[0, 0], [3, 4], [6, 8], [0, 2], [0, 2], [-1, 0]])
    np.testing.assert_allclose(
        sorted(train_dictionary("samples", rows, 3).vectors.tolist()), [[-1, 0], [0, 1], [0.6, 0.8]]
    )
    with pytest.raises(SofiaError, match=r"directions \(3\), got 4"):
        train_dictionary("samples", rows, 4)
