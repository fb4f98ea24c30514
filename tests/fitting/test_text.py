"""Learning from free text."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

from sofia_py.evaluation import limits
from sofia_py.fitting import fit, stacking, text
from sofia_py.rows.matrix import SparseMatrix, lengths_to_offsets
from sofia_py.rows.tf_idf import TEXT_FOLD_COUNT
from sofia_py.sklearn import SofiaClassifier, SofiaRegressor

FILLER = [first + last for first in ("ba", "ko", "mi", "tu", "re", "so") for last in ("lan", "der", "pit", "gom")]


def make_sentences(rng, words):
    return [" ".join(rng.permutation([*rng.choice(FILLER, 9), word])) for word in words]


def test_fold_models_match_scikit_learn_ridge(monkeypatch):
    monkeypatch.setattr(text, "_TOLERANCE", 1e-6)
    rng = np.random.default_rng(0)
    rows = np.float32(rng.random((60, 30)) * (rng.random((60, 30)) < 0.3))
    weights, target, folds = rng.uniform(0.5, 2, 60), rng.normal(size=60), np.arange(60) % TEXT_FOLD_COUNT

    def to_sparse(block):
        return SparseMatrix(
            lengths_to_offsets((block != 0).sum(axis=1)), np.uint32(block.nonzero()[1]), block[block != 0], 15
        )

    columns = [[to_sparse(block[:25]), to_sparse(block[25:])] for block in (rows[:, :15], rows[:, 15:])]
    ridge = text._DualRidge(columns, weights, folds)
    coefficients = ridge.compute_primal(ridge.solve_dual(target, ridge.solve_dual(target, None, 5.0), 0.7))
    centred = rows - np.average(rows, axis=0, weights=weights)
    for fold in range(TEXT_FOLD_COUNT):
        expected = Ridge(0.7, fit_intercept=False).fit(centred, target, weights * (folds != fold))
        scores = rows @ np.vstack([column_weights for column_weights, _ in coefficients])[:, fold] + sum(
            bias[fold] for _, bias in coefficients
        )
        np.testing.assert_allclose(scores, expected.predict(centred), atol=1e-3)


def test_noise_text_does_not_degrade_predictions():
    """In-sample text scores would leak the label, and displace the informative column."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=600)})
    frame["note"] = [" ".join(map("".join, rng.choice(FILLER, (30, 2)))) for _ in frame.x]
    y = frame.x + rng.normal(size=600)
    model = SofiaRegressor(encoder="none").fit(frame[:400], y[:400])
    assert np.mean((model.predict(frame[400:]) - frame.x[400:]) ** 2) < 0.05


@pytest.mark.parametrize("max_scores", [100, 8])
def test_multiclass_labels_are_learned_from_text(monkeypatch, max_scores):
    monkeypatch.setattr(limits, "MAX_TEXT_SCORES", max_scores)
    rng = np.random.default_rng(0)
    classes = rng.choice(["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"], 500)
    frame = pd.DataFrame({"note": make_sentences(rng, classes)})
    model = SofiaClassifier(encoder="none").fit(frame[:400], classes[:400])
    assert model.score(frame[400:], classes[400:]) > 0.9


def test_stack_includes_softmax_on_text_class_scores(monkeypatch):
    components = []
    monkeypatch.setattr(
        fit, "fit_stack", lambda *arguments: components.extend(arguments[1]) or stacking.fit_stack(*arguments)
    )
    rng = np.random.default_rng(0)
    classes = rng.choice(["one", "two", "three"], 150)
    SofiaClassifier().fit(pd.DataFrame({"note": make_sentences(rng, classes), "x": rng.random(150)}), classes)
    assert (components[0].name, len(components[0].refit().head.weights)) == ("columns", 3)


def test_repeated_long_texts_are_learned_but_not_stored(tmp_path):
    rng = np.random.default_rng(0)
    templates, y = [" ".join(rng.choice(FILLER, 40)) for _ in range(6)], rng.integers(0, 6, 200)
    frame = pd.DataFrame({"note": np.array(templates)[y]})
    model = SofiaRegressor(encoder="none").fit(frame, y)
    assert model.score(frame, y) > 0.95
    model.model_.save(tmp_path / "model")
    assert not any(template[:40].encode() in (tmp_path / "model").read_bytes() for template in templates)
