"""The leave-one-out loss compared with explicit refits, and its gradients with finite differences."""

import numpy as np
import pytest

from sofia_py.features.encoders import ENCODERS
from sofia_py.features.steps.metric import InputWarp
from sofia_py.fitting.kernel.ard import ArdKernels, InputWarps
from sofia_py.fitting.kernel.leave_one_out import LeaveOneOutLoss, compute_symmetric_product, invert_positive_definite
from sofia_py.fitting.kernel.metric import Adam, compute_batch_gradients
from sofia_py.fitting.plan import KERNEL_SPECS
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.columns import Tile

RNG = np.random.default_rng(0)
ROWS = np.column_stack([RNG.normal(size=(60, 2)), RNG.lognormal(size=60), RNG.integers(2, size=60)]).astype("f4")
VALUES = np.sin(2 * ROWS[:, 0].astype(float)) + ROWS[:, 3] + 0.3 * RNG.normal(size=60)


def make_perturbed_kernels(scale="learned"):
    rng, warps = np.random.default_rng(1), InputWarps(ROWS, scale)
    kernels = ArdKernels(KERNEL_SPECS, warps)
    for values in kernels.parameters.values():
        values += 0.2 * rng.normal(size=values.shape)
    return kernels


@pytest.mark.parametrize("periods", [None, np.arange(60) % 7], ids=["rows", "periods"])
def test_loss_matches_explicit_leave_one_out_refits(periods):
    system = np.exp(-np.square(ROWS[:, None] - ROWS).sum(axis=2, dtype=float)) + 0.1 * np.eye(60)
    targets, errors = (VALUES - VALUES.mean()) / VALUES.std(), []
    for row in range(60):
        rest = np.arange(60) != row if periods is None else periods != periods[row]
        errors.append(targets[row] - system[row, rest] @ np.linalg.solve(system[rest][:, rest], targets[rest]))
    loss = LeaveOneOutLoss(PredictionTask(), VALUES, periods).compute_gradients(
        system.astype(np.float32), np.arange(60), 1.0
    )[0]
    assert loss == pytest.approx(60 * np.log(np.mean(np.square(errors))), abs=0.01)


@pytest.mark.parametrize(("classes", "periods"), [(0, None), (2, None), (3, None), (3, np.arange(60) % 7)])
def test_gradients_match_finite_differences(classes, periods):
    labels = np.argsort(np.argsort(VALUES)) * classes // 60 * 1.0 if classes else VALUES
    objective = LeaveOneOutLoss(PredictionTask(tuple(map(str, range(classes)))), labels, periods)
    kernels, shared = make_perturbed_kernels(), {"noise": np.full(1, -1.5), "sharpness": np.full(1, 0.5)}
    gradients = compute_batch_gradients(kernels, shared, objective, np.arange(60))[1]
    for name, parameter in (kernels.parameters | shared).items():
        for values, gradient in zip(parameter.reshape(len(parameter), -1), gradients[name]):
            differences = np.empty(values.shape)
            for index, initial in np.ndenumerate(values.copy()):
                losses = []
                for step in 0.01, -0.01:
                    values[index] = initial + step
                    losses.append(compute_batch_gradients(kernels, shared, objective, np.arange(60))[0])
                values[index], differences[index] = initial, (losses[0] - losses[1]) / 0.02
            # The gradient rounds off the Laplacian's cusp, so it is a little short.
            assert np.linalg.norm(gradient.ravel() - differences) <= 0.06 * np.linalg.norm(differences) + 0.01, name


@pytest.mark.parametrize("scale", ["learned", "none", "standard", "rank"])
def test_exported_steps_reproduce_learned_similarities(scale):
    kernels = make_perturbed_kernels(scale)
    learned = kernels.forward(kernels.warps.positions, np.zeros((60, 60), np.float32)).similarities
    for fitted, similarities in zip(kernels.export_kernels(), np.tril(learned) / kernels.amplitudes.sum()):
        tile = Tile(ROWS)
        for step in fitted.steps:
            tile = step.transform(tile)
        distances = np.square(tile.matrix[:, None] - tile.matrix).sum(axis=2)
        stored = fitted.amplitude * ENCODERS[fitted.encoder](fitted.gamma).encode_squared_distances(distances)
        np.testing.assert_allclose(np.tril(stored), similarities, atol=1e-4)


def test_warp_matches_numpy_interpolation():
    knots = np.array([[-1, 0, 0.5, 2], [0, 1, 1, 1], [3, 3, 3, 3]], np.float32)
    values = np.array([[5, 6, 9, 9.5], [-1, 1, 1, 1], [2, 2, 2, 2]], np.float32)
    rows = np.vstack([3 * ROWS[:, :3], knots.T])
    expected = np.column_stack([np.interp(rows[:, j], knots[j], values[j]) for j in range(3)])
    np.testing.assert_allclose(InputWarp(knots, values).transform(Tile(rows)).matrix, expected, atol=1e-5)


def test_irrelevant_columns_are_dropped_and_absorbed_into_noise():
    rows = np.random.default_rng(0).normal(size=(300, 200)).astype("f4")
    kernels = ArdKernels(KERNEL_SPECS[:1], InputWarps(rows, "standard"))
    kernels.parameters["scales"][0] = np.log(np.where(np.arange(200) < 3, 0.7, 0.02))
    expected = kernels.forward(kernels.warps.positions, np.zeros((300, 300), np.float32)).similarities[0]
    columns, noise = kernels.drop_irrelevant_columns()
    assert columns.tolist() == [0, 1, 2]
    (fitted,) = kernels.export_kernels(columns)
    points = fitted.steps[0].transform(Tile(rows[:, columns].copy())).matrix
    similarities = kernels.amplitudes * np.exp(-fitted.gamma * np.square(points[:, None] - points).sum(axis=2))
    np.testing.assert_allclose(np.tril(similarities) + noise * np.eye(300), np.tril(expected), rtol=0.1, atol=1e-6)
    assert noise == pytest.approx(np.exp(-0.7) * (1 - np.exp(-2 * 197 * 0.02**2)), rel=0.02)


@pytest.mark.parametrize("count", [1, 31, 32, 33, 150])
def test_inverse_and_symmetric_product_match_numpy(count):
    points = np.random.default_rng(0).normal(size=(count, 3))
    matrix = np.exp(-np.square(points[:, None] - points).sum(axis=2)) + 0.01 * np.eye(count)
    expected, inverse = np.linalg.inv(matrix), invert_positive_definite(matrix.astype("f4"))
    np.testing.assert_allclose(inverse[:, :count], expected, atol=1e-4 * expected.max())
    square = compute_symmetric_product(inverse, inverse, count)[:, :count]
    np.testing.assert_allclose(square, expected @ expected, atol=1e-4 * expected.max() ** 2)


def test_adam_update_matches_reference_with_prior():
    rng = np.random.default_rng(0)
    initial, parameters = rng.normal(size=3), {"amplitude": np.zeros(3, np.float32)}
    parameters["amplitude"] += initial
    optimiser, expected, mean, square = Adam(parameters, 4), initial.copy(), 0, 0
    for count, loss_gradient in enumerate(rng.normal(size=(5, 3)), 1):
        optimiser.apply_gradients({"amplitude": loss_gradient}, 2.0, 0.5)
        gradient = 2 * loss_gradient + optimiser.prior_precisions["amplitude"] * (expected - initial)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient**2
        expected -= 0.5 * 0.08 * mean / (1 - 0.9**count) / np.sqrt(square / (1 - 0.99**count))
    np.testing.assert_allclose(parameters["amplitude"], expected, atol=1e-5)
