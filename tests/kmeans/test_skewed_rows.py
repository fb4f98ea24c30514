"""The automatic method on skewed, uneven and duplicated rows, where a uniform sample misses rows that matter."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs

from sofia_py.kmeans.coreset import draw_coreset
from sofia_py.kmeans.far_rows import FarRows, RowGroup
from sofia_py.kmeans.settings import KMeansSettings
from sofia_py.kmeans.training import train_kmeans
from sofia_py.runtime.threads import use_threads
from sofia_py.sklearn import SofiaKMeans
from tests.kmeans.helpers import compute_objective, make_rng


def make_far_groups(rng, shape):
    """Return normal rows, of which ten groups of three are far from the rest."""
    rows = rng.normal(size=shape)
    rows[rng.choice(len(rows), 30, replace=False)] += rng.normal(0, 500, (10, shape[1])).repeat(3, axis=0)
    return rows


def make_uneven_groups(rng, shape):
    """Return 30 groups whose sizes follow Zipf's law."""
    return rng.normal(0, 10, (30, shape[1]))[rng.zipf(2, shape[0]) % 30] + rng.normal(size=shape)


DISTRIBUTIONS = {
    "log-normal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "student": lambda rng, shape: rng.standard_t(2, shape),
    "far groups": make_far_groups,
    "uneven groups": make_uneven_groups,
    "duplicated": lambda rng, shape: rng.pareto(2, (2000, shape[1]))[rng.zipf(1.3, shape[0]) % 2000],
}


def compute_objective_ratio(rows, centres):
    """Return the objective of `centres` relative to that of scikit-learn's default `KMeans`."""
    return compute_objective(rows, centres) / (KMeans(len(centres), random_state=0).fit(rows).inertia_ / len(rows))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("seed", range(3))
def test_objective_is_within_three_percent_of_scikit_learn(name, seed):
    rng = make_rng([seed, len(name)])
    shape, k = ((3000, 20_000, 120_000)[seed], int(rng.integers(2, 9))), int(rng.integers(4, 25))
    rows = DISTRIBUTIONS[name](rng, shape)
    assert compute_objective_ratio(rows, SofiaKMeans(k, random_state=seed).fit(rows).cluster_centers_) < 1.03


@pytest.mark.parametrize("name", ["log-normal", "far groups"])
@pytest.mark.parametrize("settings", [{"fast": True}, {"memory": 1 << 20}, {"fast": True, "memory": 1 << 20}], ids=str)
def test_subsets_include_rare_far_rows(name, settings):
    rows = DISTRIBUTIONS[name](make_rng(), (60_000, 4))
    assert compute_objective_ratio(rows, SofiaKMeans(15, **settings).fit(rows).cluster_centers_) < 1.05


@pytest.mark.parametrize("flags", [(), ("--fast",)])
def test_pipe_beyond_memory_gives_same_centres_as_file(run_command, tmp_path, flags):
    rows = make_far_groups(make_rng(), (30_000, 3)).round(3)
    text = "".join(f"0 1:{a} 2:{b} 3:{c}\n" for a, b, c in rows)
    (tmp_path / "rows.libsvm").write_text(text)
    command = "sofia-kmeans", "--k", 15, "--seed", 0, "--memory", "1M", *flags
    run_command(*command, "rows.libsvm", "--threads", 1, "-o", "file.npy")
    run_command(*command, "--threads", 3, "-o", "pipe.npy", stdin=text)
    np.testing.assert_array_equal(np.load(tmp_path / "pipe.npy"), np.load(tmp_path / "file.npy"))
    assert compute_objective_ratio(rows, np.load(tmp_path / "pipe.npy")) < 1.05


def test_coreset_has_every_far_row_and_unbiased_weights():
    rows, weights = make_far_groups(make_rng(), (20_000, 3)).astype(np.float32), make_rng(1).uniform(1, 3, 20_000)
    is_far, estimates = np.linalg.norm(rows, axis=1) > 50, []
    for seed in range(20):
        indices, new_weights = draw_coreset(rows, np.arange(len(rows)), weights, 500, make_rng(seed))
        assert len(indices) == 500 and new_weights.sum() == pytest.approx(weights.sum())
        np.testing.assert_array_equal(new_weights[is_far[indices]], weights[is_far])
        estimates.append(new_weights @ (np.abs(rows[indices, 0]) < 1))
    assert np.mean(estimates) == pytest.approx(weights @ (np.abs(rows[:, 0]) < 1), rel=0.02)


@pytest.mark.parametrize("subtotal_count", [1, 4])
def test_far_rows_are_independent_of_subtotals(subtotal_count):
    distances = make_rng().integers(400, size=1200).astype(np.float32)  # Many distances tie.
    total = FarRows(25)
    for part in np.split(distances, subtotal_count):
        subtotal = FarRows(25)
        for tile in np.split(part, len(part) // 20):
            subtotal += FarRows(20, [RowGroup(tile[:, None], None, np.zeros(20, np.int64), tile)])
        total += subtotal
    total.prune_groups()
    np.testing.assert_array_equal(total.concatenate_field("distances"), distances[distances > np.sort(distances)[-26]])


def test_rare_distinct_rows_outside_coreset_are_found():
    rows = np.zeros((50_000, 1), np.float32)
    rows[:25_000], rows[-3:, 0] = 100, [49, 50, 51]
    centres = train_kmeans(rows, KMeansSettings(5, fast=True), make_rng()).vectors
    assert sorted(centres[:, 0]) == [0, 49, 50, 51, 100]


@pytest.mark.parametrize(("k", "width"), [(3, 2), (8, 4), (12, 30), (40, 10), (80, 150)])
def test_separated_groups_reach_optimum(k, width):
    for seed in range(3):
        sizes = make_rng(seed).integers(5, 200, k)
        rows, groups = make_blobs(sizes, width, center_box=(-200, 200), random_state=seed)
        optimum = compute_objective(rows, [rows[groups == j].mean(axis=0) for j in range(k)])
        assert SofiaKMeans(k, random_state=seed).fit(rows).inertia_ / len(rows) <= 1.0001 * optimum


@pytest.mark.slow
def test_small_groups_outside_warm_start_get_centres():
    """The small groups are no farther from the mean than the large ones, so importance sampling misses some."""
    sizes = [3] * 10 + [1000] * 70
    rows, groups = make_blobs(sizes, 128, center_box=(-200, 200), random_state=0)
    optimum = compute_objective(rows, [rows[groups == j].mean(axis=0) for j in range(80)])
    assert SofiaKMeans(80).fit(rows).inertia_ / len(rows) <= 1.001 * optimum


def test_coreset_training_is_independent_of_thread_count():
    rows, results = make_rng().lognormal(0, 2, (120_000, 10)).astype(np.float32), []
    for thread_count in 1, 3:
        with use_threads(thread_count):
            results.append(train_kmeans(rows, KMeansSettings(10), make_rng()).vectors)
    np.testing.assert_array_equal(*results)
