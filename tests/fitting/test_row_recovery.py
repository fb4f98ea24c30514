"""Recovering training rows and labels from a model, by inverting its stored steps."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from sofia_py.evaluation import limits
from sofia_py.features.steps.crosses import FeatureCrosses, compute_bin_hashes
from sofia_py.features.steps.kriging import Kriging, project_rows
from sofia_py.features.steps.metric import InputWarp, LearnedMetric
from sofia_py.sklearn import SofiaClassifier, SofiaRegressor

TOLERANCE = 5e-4  # Of a column's range. A random point would rarely be this near to a row in every column.


def make_table(row_count, width):
    """Return rows in the unit cube, and labels with detail that only near rows predict."""
    rows = np.random.default_rng(row_count).random((row_count, width)).round(4).astype(np.float32)
    return rows, np.sin(9 * rows[:, 0] + 7 * rows[:, 1]) * np.cos(6 * rows[:, 2]) + rows[:, 3:].sum(axis=1) / 4


def invert_steps(points, steps):
    """Return the rows that a kernel's `steps` map to `points`. The other steps copy these tables unchanged."""
    for step in reversed(steps):
        if isinstance(step, LearnedMetric):
            points = points if step.mixing is None else points @ np.linalg.inv(step.mixing.astype(float))
            points = points / step.scales + step.means
        elif isinstance(step, InputWarp):
            points = np.column_stack([np.interp(*column) for column in zip(points.T, step.values, step.knots)])
    return points


def invert_projection(step):
    """Return the rows that map to the reference points. The projection may lose rank, so use Gauss-Newton steps."""
    outputs = step.reference_points @ np.linalg.pinv(step.projection.astype(float))
    rows = invert_steps(np.hsplit(outputs, len(step.views))[0], step.views[0])

    def project(points):
        return project_rows(step.views, step.projection, points.astype(np.float32))

    for _ in range(8):
        rows, shifts = rows.clip(0.01, 0.99), 1e-3 * np.eye(rows.shape[1])
        jacobians = np.stack([project(rows + shift) - project(rows) for shift in shifts], axis=2) / 1e-3
        rows = rows + np.matvec(np.linalg.pinv(jacobians), step.reference_points - project(rows))
    return rows


def recover_candidates(model):
    """Return the rows that the centres and the neighbours' reference points invert to, by source."""
    candidates = {}
    for feature_map in model.maps:
        if feature_map.dictionary is not None:
            candidates["centres"] = invert_steps(feature_map.dictionary.dense_vectors, feature_map.steps)
        elif feature_map.steps and isinstance(step := feature_map.steps[-1], Kriging):
            candidates["neighbours"] = invert_projection(step)
    return candidates


def count_rare_bin_rows(model, rows):
    """Return how many rows share a stored bin with fewer than four others. Its key and effect would reveal them."""
    is_exposed = np.zeros(len(rows), bool)
    for step in (step for feature_map in model.maps for step in feature_map.steps if isinstance(step, FeatureCrosses)):
        hashes = compute_bin_hashes(rows, step.columns, step.cuts, step.cut_offsets)
        for axes, keys in zip(np.split(step.axes, step.axis_offsets[1:]), np.split(step.keys, step.key_offsets[1:])):
            row_keys = hashes[axes].sum(axis=0, dtype=np.uint32)
            _, inverse, counts = np.unique(row_keys, return_inverse=True, return_counts=True)
            is_exposed |= np.isin(row_keys, keys) & (counts[inverse] < 5)
    return is_exposed.sum()


@pytest.mark.parametrize("stored_rows", [None, True])
@pytest.mark.parametrize(
    "row_count, width, is_classifier, source",
    [
        (60, 4, False, "centres"),
        (300, 6, True, "centres"),
        (2000, 3, False, "neighbours"),
        (2000, 4, True, "neighbours"),
    ],
)
def test_only_stored_rows_can_be_recovered(monkeypatch, row_count, width, is_classifier, source, stored_rows):
    if source == "neighbours":
        monkeypatch.setattr(limits, "MAX_KERNEL_CENTRES", 30)
    rows, labels = make_table(row_count, width)
    labels = (labels > np.median(labels)).astype(int) if is_classifier else labels
    estimator_class = SofiaClassifier if is_classifier else SofiaRegressor
    estimator = estimator_class(threads=1, stored_rows=stored_rows).fit(rows, labels)
    model = estimator.model_._stored_model
    candidates = recover_candidates(model)
    if not stored_rows:
        assert source in candidates and count_rare_bin_rows(model, rows) == 0
        assert KDTree(rows).query(np.vstack(list(candidates.values())), p=np.inf)[0].min() > TOLERANCE
        return
    distances, indices = KDTree(rows).query(candidates[source], p=np.inf)
    is_recovered = distances < TOLERANCE
    assert is_recovered.sum() > row_count / 5
    recovered_labels = estimator.predict(candidates[source][is_recovered])
    assert np.corrcoef(recovered_labels, labels[indices[is_recovered]])[0, 1] > 0.9


def test_default_model_blends_distinct_rows_of_an_oversampled_table():
    rows, labels = make_table(80, 4)
    estimator = SofiaRegressor(threads=1).fit(rows.repeat(6, axis=0), labels.repeat(6))
    centres = recover_candidates(estimator.model_._stored_model)["centres"]
    assert KDTree(rows).query(centres, p=np.inf)[0].min() > TOLERANCE
