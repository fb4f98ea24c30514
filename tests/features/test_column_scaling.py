"""Detection of columns in different units, and the step that scales them."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_digits, load_iris, load_wine, make_blobs

from sofia_py.features.steps.column_scaling import ColumnHistograms
from sofia_py.rows.columns import Tile
from sofia_py.rows.matrix import as_dense, as_sparse

RNG = np.random.default_rng(0)
NORMAL, INDICATORS = RNG.normal(size=(500, 4)), RNG.random((500, 30)) < 0.1
MIXED = np.column_stack(
    [
        RNG.normal(2000, 10, 500),
        RNG.lognormal(10, 2, 500),
        INDICATORS[:, 0],
        INDICATORS[:, 1] * RNG.normal(0, 1e-3, 500),
        -RNG.poisson(0.2, 500),
        np.full(500, 7),
        np.zeros(500),
    ]
).astype(np.float32)
ONE_UNIT = {
    "pixels": load_digits().data,
    "few images": load_digits().data[:100],
    "lengths": load_iris().data,
    "indicators": INDICATORS,
    "standardised and indicators": np.hstack([NORMAL, INDICATORS]),
    "heavy tails": RNG.lognormal(0, 2, (500, 5)),
    "outlier": np.vstack([NORMAL, [1e6, 0, 0, 0]]),
    "separated clusters": make_blobs(500, centers=[[0, 0], [300, 0], [600, 0]], random_state=0)[0],
    "word counts": RNG.multinomial(300, (weights := 1 / np.arange(1, 1001)) / weights.sum(), 200),
    "constant": np.ones((5, 2)),
    "zeros": np.zeros((5, 2)),
}
DIFFERENT_UNITS = {
    "mixed": MIXED,
    "chemistry": load_wine().data,
    "one large": NORMAL * [1, 1, 1, 100],
    "one small": NORMAL * [1, 1, 1, 0.01],
    "age and indicators": np.column_stack([RNG.integers(18, 80, 500), INDICATORS]),
    "income and words": np.column_stack([RNG.normal(5e4, 1e4, 200), ONE_UNIT["word counts"]]),
}


def build_histograms(rows, weights=None):
    return ColumnHistograms.from_rows(rows.astype(np.float32), weights, np.empty(0, np.int64))


@pytest.mark.parametrize("name", [*ONE_UNIT, *DIFFERENT_UNITS])
def test_different_units_are_detected(name):
    assert build_histograms((ONE_UNIT | DIFFERENT_UNITS)[name]).have_different_units() == (name in DIFFERENT_UNITS)


def test_linear_scaling_matches_numpy():
    rows = MIXED[:499].astype(np.float64)
    actual = build_histograms(rows).fit_scaling(compresses_tails=False).transform(Tile(MIXED * 3)).matrix
    expected = (3 * MIXED - np.median(rows, axis=0))[:, :2] / (1.5 * rows.std(axis=0)[:2])
    np.testing.assert_allclose(actual[:, :2], expected, rtol=1e-5, atol=1e-6)
    np.testing.assert_array_equal(actual[:, 2], 3 * MIXED[:, 2])
    assert np.sqrt(np.mean(actual[INDICATORS[:, 1], 3] ** 2)) == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("compresses_tails", [False, True])
def test_scaling_is_invertible_and_keeps_zeros_sparse(compresses_tails):
    step = build_histograms(MIXED).fit_scaling(compresses_tails)
    assert step.get_output_width(7) == 7
    dense = step.transform(Tile(MIXED)).matrix
    sparse = step.transform(Tile(as_sparse(MIXED).filter_entries(MIXED.ravel() != 0))).matrix
    np.testing.assert_array_equal(as_dense(sparse), dense)
    assert len(sparse.values) == np.count_nonzero(dense) <= np.count_nonzero(MIXED[:, :5])
    np.testing.assert_allclose(step.inverse_transform(dense), MIXED, rtol=1e-3, atol=1e-7)
    assert (dense[:, 1].max() < 5) == compresses_tails


def test_weights_equal_repeated_rows():
    counts = np.random.default_rng(1).integers(1, 4, len(MIXED))
    weighted = build_histograms(MIXED, counts.astype(float)).fit_scaling(compresses_tails=True)
    repeated = build_histograms(MIXED.repeat(counts, axis=0)).fit_scaling(compresses_tails=True)
    np.testing.assert_allclose([weighted.knots, weighted.values], [repeated.knots, repeated.values])


@pytest.mark.parametrize("name", ["columns", "offsets", "knots", "values"])
def test_descending_arrays_are_rejected(name):
    step = build_histograms(MIXED).fit_scaling(compresses_tails=False)
    with pytest.raises(ValueError, match=name):
        replace(step, **{name: getattr(step, name)[::-1]}).get_output_width(7)
