"""Tables of labels against tables of predictions, as data frames write them."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from sofia_py.evaluation.prediction_files import score_prediction_file
from sofia_py.io.file_source import LocalFileSource
from sofia_py.runtime.errors import SofiaError
from sofia_py.tables.opening import prepare_training_source
from sofia_py.tables.settings import TableSettings

RNG = np.random.default_rng(0)
IDS = [f"{number:04}" for number in RNG.permutation(60)]
VALUES = RNG.normal(size=60)
PREDICTED = VALUES + RNG.normal(size=60)
FRAUD, PROBABILITIES = VALUES > 0.8, expit(PREDICTED - 1)
NAMES = np.where(FRAUD, "fraud", "ok")
RMSE = metrics.root_mean_squared_error(VALUES, PREDICTED)


@pytest.fixture
def score_table(tmp_path):
    def score_table(labels, predictions, name="out.csv", index=False, header=True, label="y", **settings):
        truth = {"x": np.arange(60) % 7, "sku": IDS, "y": labels, "w": np.arange(60) % 3}
        pd.DataFrame(truth).to_csv(tmp_path / "truth.csv", index=False)
        frame = pd.DataFrame(predictions)
        if name.endswith("parquet"):
            frame.to_parquet(tmp_path / name)
        else:
            frame.to_csv(tmp_path / name, index=index, header=header)
        read_options = TableSettings(label=label, **settings)
        source = prepare_training_source(
            LocalFileSource([str(tmp_path / "truth.csv")], read_options), has_features=False
        )
        return score_prediction_file(source, str(tmp_path / name), 1 << 30)

    return score_table


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"sku": IDS, "prediction": PREDICTED}, {}),
        ({"sku": IDS, "prediction": PREDICTED}, {"name": "out.parquet"}),
        ({"sku": IDS, "y": PREDICTED}, {}),
        ({"y": VALUES, "y_hat": PREDICTED}, {"index": True}),
        ({"any": PREDICTED}, {"header": False}),
    ],
)
def test_prediction_column_is_detected(score_table, columns, options):
    assert score_table(VALUES, columns, **options)["rmse"] == pytest.approx(RMSE)


def test_rows_in_another_order_are_matched_by_id(score_table):
    shuffled = pd.DataFrame({"sku": map(int, IDS), "prediction": PREDICTED}).sort_values("prediction")
    assert score_table(VALUES, shuffled)["rmse"] == pytest.approx(RMSE)


def test_interval_columns_give_coverage(score_table):
    result = score_table(VALUES, {"prediction": PREDICTED, "lower": PREDICTED - 1, "upper": PREDICTED + 2})
    assert result["coverage"] == np.mean((VALUES >= PREDICTED - 1) & (VALUES <= PREDICTED + 2))


def test_integer_weights_equal_repeated_rows(score_table):
    repeated = (np.repeat(values, np.arange(60) % 3) for values in (VALUES, PREDICTED))
    result = score_table(VALUES, {"prediction": PREDICTED}, weight="w")
    assert result["r2"] == pytest.approx(metrics.r2_score(*repeated))


@pytest.mark.parametrize(
    "columns",
    [
        {"p_ok": 1 - PROBABILITIES, "p_fraud": PROBABILITIES},
        {"p_fraud": PROBABILITIES},
        {"P_OK": 1 - PROBABILITIES, "P Fraud": PROBABILITIES},
        {"fraud": PROBABILITIES, "ok": 1 - PROBABILITIES},
    ],
)
def test_probabilities_match_by_name_and_prediction_column_sets_classes(score_table, columns):
    result = score_table(NAMES, columns | {"prediction": np.where(PROBABILITIES > 0.2, "fraud", "ok")})
    assert result["positive_class"] == "fraud"
    assert result["recall"] == pytest.approx(metrics.recall_score(FRAUD, PROBABILITIES > 0.2))
    assert result["average_precision"] == pytest.approx(metrics.average_precision_score(FRAUD, PROBABILITIES))


def test_class_absent_from_truth_counts_as_misclassification(score_table):
    names, probabilities = np.array(["ant", "bee", "cat", "New York"]), softmax(RNG.normal(size=(60, 4)), axis=1)
    labels, predicted = names[np.arange(60) % 3 + 1], names[probabilities.argmax(axis=1)]
    result = score_table(
        labels, {"prediction": predicted} | {f"p_{name}": p for name, p in zip(names, probabilities.T)}
    )
    assert result["log_loss"] == pytest.approx(-np.log(probabilities[range(60), np.arange(60) % 3 + 1]).mean())
    assert result["accuracy"] == score_table(labels, {"guess": predicted})["accuracy"] == np.mean(predicted == labels)
    assert score_table(labels, {"any": np.roll(labels, 3)}, header=False)["accuracy"] == 1


def test_unnamed_scores_require_the_positive_class_to_be_the_last(score_table):
    result = score_table(np.where(FRAUD, "yes", "no"), {"score": PROBABILITIES})
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(FRAUD, PROBABILITIES))
    with pytest.raises(SofiaError, match='may be for "fraud" or for "ok"'):
        score_table(NAMES, {"score": PROBABILITIES})


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"prediction": PREDICTED}, {"label": None}, "specify its label column"),
        ({"a": PREDICTED, "b": VALUES}, {}, 'expected a column named "prediction"'),
        ({"prediction": PREDICTED}, {"id": "sku"}, 'expected ID column "sku"'),
        ({"sku": range(100, 160), "prediction": PREDICTED}, {"id": "sku"}, "differs from the label file in row 1"),
        ({"x": np.sort(np.arange(60) % 7), "prediction": PREDICTED}, {}, "differs from the label file in row 2"),
        ({"sku": [*IDS[1:], "new"], "prediction": PREDICTED}, {}, "does not match the rows one to one"),
        ({"prediction": NAMES}, {}, r'csv:2: "\w+" in column "prediction" is not a finite number'),
        ({"sku": IDS, "prediction": [*PREDICTED[1:], None]}, {}, "prediction 60 is missing"),
        ({"prediction": PREDICTED[1:]}, {}, "has 59 predictions"),
        ({"p_0": PROBABILITIES, "p_1": PROBABILITIES}, {}, "must sum to 1"),
    ],
)
def test_invalid_tables_raise_specific_errors(score_table, columns, options, message):
    with pytest.raises(SofiaError, match=message):
        score_table(VALUES, columns, **options)
