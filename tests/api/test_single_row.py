"""A single row takes the small-batch path, and must get the same prediction as in a larger batch."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sofia_py import SofiaError, load_model
from sofia_py.features.feature_map import FeatureMap
from sofia_py.features.steps.tabular import GatherColumns
from sofia_py.linear.head import LinearHead
from sofia_py.model.model import StoredModel
from sofia_py.model.prediction import compute_model_scores
from sofia_py.rows.columns import ModelColumns, Tile
from sofia_py.sklearn import SofiaClassifier, SofiaRegressor

RNG = np.random.default_rng(0)
NUMBERS = RNG.normal(size=(300, 3))
LEVELS = RNG.integers(3, size=300)
LABELS = NUMBERS.sum(axis=1) + LEVELS
WITH_MISSING = np.where(RNG.random(300) < 0.3, np.nan, NUMBERS[:, 0])
TABLES = {
    "matrix": NUMBERS,
    "missing values and an offset": pd.DataFrame({"a": WITH_MISSING, "b": 9e8 + NUMBERS[:, 1]}),
    "codes": pd.DataFrame({"a": WITH_MISSING, "code": pd.Categorical(10 - 7 * LEVELS)}),
    "booleans and missing codes": pd.DataFrame(
        {"is": LEVELS > 0, "code": pd.Categorical(WITH_MISSING.round().clip(-1, 1))}
    ),
    "names": pd.DataFrame({"name": np.array(["x", "1.5", "z"])[LEVELS], "a": WITH_MISSING}),
}


@pytest.mark.parametrize("name", TABLES)
def test_single_row_prediction_matches_batch(name):
    model = SofiaRegressor(encoder="none").fit(TABLES[name], LABELS).model_
    rows = np.asarray(TABLES[name])[:20]
    assert all(model._small_batch_reader.read_tile(row[None]) is not None for row in rows)
    np.testing.assert_allclose([model.predict(row[None])[0] for row in rows], model.predict(rows), atol=1e-5)


@pytest.mark.parametrize("settings", [{"k": 40}, {"k": 20, "encoder": "triangle"}, {"k": 20, "scale": "standard"}])
def test_single_row_probabilities_match_batch(settings):
    model = SofiaClassifier(**settings, cv=2).fit(NUMBERS, np.digitize(LABELS, [0, 2])).model_
    single_row_results = [model.predict_proba(row[None])[0] for row in NUMBERS[:20]]
    np.testing.assert_allclose(single_row_results, model.predict_proba(NUMBERS[:20]), atol=1e-4)


@pytest.mark.parametrize("name", ["blend", "neighbours"])
def test_concurrent_single_row_scores_match_batch(name):
    model = load_model(Path(__file__).parents[1] / f"cli/released/2/{name}.npz")._stored_model
    rows = np.random.default_rng(0).integers(-1, 5, (400, len(model.columns))).astype(np.float32)
    with ThreadPoolExecutor(4) as threads:
        single_row_results = np.vstack(
            list(threads.map(lambda row: compute_model_scores(model, Tile(row[None])), rows))
        )
    batch_results = compute_model_scores(model, Tile(rows))
    np.testing.assert_allclose(single_row_results, batch_results, atol=1e-3 * batch_results.std())


def test_gather_keeps_no_state_between_rows():
    gather = FeatureMap(None, steps=(GatherColumns(np.array([0, 0, 1]), np.array([1, 2, 0])),))
    head = LinearHead(np.array([[10], [1]], np.float32), np.zeros(1))
    model = StoredModel(ModelColumns(np.arange(1, 4, dtype=np.uint32)), (gather,), head)
    rows = np.array([[0, 1, 5], [1, 0, 0], [0, 0, 0]], np.float32)
    assert [compute_model_scores(model, Tile(row[None])).item() for row in rows] == [25, 10, 0]


def test_irregular_cells_fall_back_to_general_reader():
    model = SofiaRegressor(encoder="none").fit(TABLES["names"], LABELS).model_
    for row in ["new", 1.0], [None, 1.0], [" x", 1.0], ["x", "1.0"], ["x", None]:
        batch = np.array([row, row], object)
        assert model.predict(batch[:1]) == pytest.approx(model.predict(batch)[0])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_non_finite_or_huge_value_is_rejected(value):
    model = SofiaRegressor(encoder="none").fit(NUMBERS, LABELS).model_
    with pytest.raises(SofiaError, match=r"X\[0, 1\]"):
        model.predict(np.array([[0, value, 0]]))


def test_loaded_model_shares_steps_and_scores_match_features(tmp_path):
    frame = TABLES["names"].assign(b=NUMBERS[:, 1])
    SofiaRegressor(k=30).fit(frame, np.sin(2 * NUMBERS[:, 1]) * LEVELS - 5).model_.save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    head = model._stored_model.head
    assert any(term.shared_step_count for term in model._stored_model.terms)
    expected = model.transform(frame).astype(float) @ head.weights[:, 0] + head.biases
    np.testing.assert_allclose(model.predict(frame), expected, atol=1e-4)
