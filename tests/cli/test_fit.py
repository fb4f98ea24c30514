"""`sofia-fit` and `sofia-predict` from the command line."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from sklearn import datasets, metrics
from sklearn.linear_model import RidgeClassifier

import sofia_py
from sofia_py.io.formats.npy import make_labelled_records
from sofia_py.model.files import load_model


def write_libsvm(path, rows, labels):
    lines = (" ".join([str(y), *(f"{j}:{x:.5f}" for j, x in enumerate(row, 1))]) for row, y in zip(rows, labels))
    path.write_text("\n".join(lines) + "\n")


@pytest.fixture
def rings(tmp_path):
    """Write the files `train` and `test`, and return which test rows are positive."""
    for name, seed in ("train", 0), ("test", 1):
        rows, labels = datasets.make_circles(200, noise=0.15, factor=0.4, random_state=seed)
        write_libsvm(tmp_path / name, rows, np.where(labels, "+1", "-1.0"))
    return labels


def test_fit_predict_and_score_agree_on_classification(run_command, rings):
    result = run_command("sofia-fit", "train", "-o", "model", "--test", "test", "--json", "--cv", 2)
    assert "classifying 2 classes" in result.err
    test_metrics = json.loads(result.out)["test"]
    classes = run_command("sofia-predict", "model", "test").out.split()
    assert set(classes) == {"+1", "-1.0"}
    assert test_metrics["accuracy"] == np.mean((np.array(classes) == "+1") == rings) > 0.9
    output = run_command("sofia-predict", "model", "test", "--scores", "--precision", 9).out
    probabilities = np.array(output.split(), float)
    assert test_metrics["auc"] == pytest.approx(metrics.roc_auc_score(rings, probabilities))
    assert test_metrics["log_loss"] == pytest.approx(metrics.log_loss(rings, probabilities))
    rescored_metrics = json.loads(run_command("sofia-score", "test", "--json", stdin=output).out)
    assert {name: rescored_metrics[name] for name in test_metrics} == pytest.approx(test_metrics)


def test_regression_predictions_match_mapped_features(run_command, run_failing_command, sample_directory, tmp_path):
    train, test = sample_directory / "arm.train.libsvm", sample_directory / "arm.test.libsvm"
    assert "regression" in run_command("sofia-fit", train, "-o", "model", "--k", 300).err
    predicted = np.array(run_command("sofia-predict", "model", test).out.split(), float)
    run_command("sofia-map", "model", test, "-o", "mapped")
    features, labels = datasets.load_svmlight_file(tmp_path / "mapped", zero_based=False)
    head = load_model(str(tmp_path / "model")).head
    np.testing.assert_allclose(features @ head.weights[:, 0] + head.biases, predicted, atol=2e-3)
    assert metrics.r2_score(labels, predicted) > 0.8
    assert "regression model" in run_failing_command("sofia-predict", "model", test, "--scores", status=2)


def test_model_bytes_are_independent_of_threads_stdin_and_report(run_command, rings, tmp_path):
    run_command("sofia-fit", "train", "-o", "one", "--cv", 2, "--threads", 1, "--report", "page.html")
    run_command("sofia-fit", "-o", "three", "--cv", 2, "--threads", 3, stdin=(tmp_path / "train").read_bytes())
    assert (tmp_path / "one").read_bytes() == (tmp_path / "three").read_bytes()


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data)


def test_report_is_self_contained_and_escapes_names(run_command, rings, tmp_path):
    name = "<script>alert('é&amp;')<img src=x>"
    (tmp_path / "train").rename(tmp_path / name)
    run_command("sofia-fit", name, "-o", "model", "--cv", 2, "--test", "test", "--report", "page.html")
    page = ParsedPage((tmp_path / "page.html").read_text("utf-8"))
    assert not {"script", "img", "link"} & page.tags and not {"src", "href"} & page.attributes
    sections = {"ROC curve", "Confusion matrix", "Importance of each column", "Calibration"}
    assert {name, "feature 2", *sections} <= set(page.texts)


def test_multiclass_scores_give_one_probability_per_class(run_command, tmp_path):
    rows, labels = datasets.make_blobs(90, centers=3, cluster_std=0.3, random_state=0)
    write_libsvm(tmp_path / "train", rows, np.array([10, -2, 9])[labels])
    run_command("sofia-fit", "train", "-o", "model", "--encoder", "none", "--loss", "logistic")
    probabilities = np.loadtxt(run_command("sofia-predict", "model", "train", "--scores").out.splitlines())
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), np.array([2, 0, 1])[labels])


def test_predictions_stay_aligned_with_skipped_rows(run_command, rings):
    run_command("sofia-fit", "train", "-o", "model", "--cv", 2)
    result = run_command("sofia-predict", "model", "--max-bad-rows", 1, stdin="? 1:1\n1 1:x\n0\n 2:-1 4000000000:9\n")
    assert result.out.split() == ["-1.0", "?", "+1", "-1.0"]
    assert "skipped 1 bad row" in result.err


def test_wide_sparse_input_selects_linear_model(run_command, tmp_path):
    rng = np.random.default_rng(0)
    for name in "train", "test":
        labels = rng.integers(2, size=400)
        words = [{*rng.integers(100, 2**32, 20), *(2 * rng.integers(1, 30, 4) + y)} for y in labels]
        lines = (f"{y} " + " ".join(f"{word}:1" for word in row_words) for y, row_words in zip(labels, words))
        (tmp_path / name).write_text("\n".join(lines))
    summary = json.loads(run_command("sofia-fit", "train", "-o", "m", "--test", "test", "--json", "--report", "r").out)
    assert (summary["k"], summary["loss"]) == (0, "squared-hinge")
    assert summary["test"]["accuracy"] > 0.99
    summary = json.loads(run_command("sofia-fit", "train", "-o", "m", "--test", "test", "--json", "--k", 50).out)
    assert summary["k"] == 50 and summary["test"]["auc"] > 0.9


def test_sparse_text_dataset_reaches_high_auc(run_command, public_data_directory):
    train, test = (public_data_directory / "sparse_text" / f"{part}.libsvm" for part in ("train", "test"))
    assert json.loads(run_command("sofia-fit", train, "-o", "m", "--test", test, "--json").out)["test"]["auc"] > 0.998


def test_fit_uses_all_rows_when_input_exceeds_memory(run_command, tmp_path):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((300_000, 24), np.float32)
    labels = np.sin(2 * rows[:, 0]) * rows[:, 1] + 0.1 * rng.standard_normal(len(rows), np.float32)
    np.save(tmp_path / "all.npy", make_labelled_records(labels, rows))
    np.save(tmp_path / "rows.npy", rows[:2000])
    assert "uniform sample" in run_command("sofia-fit", "all.npy", "-o", "model", "--memory", "32M", "--k", 150).err
    assert load_model(str(tmp_path / "model")).info["rows"] == len(rows)
    predicted = np.array(run_command("sofia-predict", "model", "rows.npy").out.split(), float)
    assert metrics.root_mean_squared_error(labels[:2000], predicted) < 0.13


def test_linear_head_on_mapped_features_matches_ridge_classifier(run_command, sample_directory, tmp_path):
    train = sample_directory / "digits.train.libsvm"
    run_command("sofia-kmeans", "--training_file", train, "--k", 40, "--random_seed", 1, "--model_out", "centres")
    run_command("sofia-map", "centres", train, "-o", "mapped")
    flags = "--encoder", "none", "--loss", "squared", "--scale", "none", "--penalty", 0.002
    run_command("sofia-fit", "mapped", "-o", "model", *flags)
    features, labels = datasets.load_svmlight_file(tmp_path / "mapped")
    expected = RidgeClassifier(0.001 * len(labels)).fit(features.toarray(), labels).predict(features.toarray())
    np.testing.assert_array_equal(
        np.array(run_command("sofia-predict", "model", "mapped").out.split(), float), expected
    )


@pytest.mark.parametrize(
    ("text", "flags", "status", "message"),
    [
        ("", [], 1, "bad: training requires at least 2 rows, got no rows"),
        ("1 1:1\n0,2 1:2\n", [], 1, 'bad:2: "0,2" is not a single label'),
        ("1 1:1\n? 1:2\n", [], 1, "belong in --unlabeled"),
        ("1 1:1\n0 1:2\n", ["--test", "absent"], 1, "absent: No such file"),
        ("1 1:1\n0 1:2\n", ["--report", "no/folder.html"], 1, "No such file"),
        ("1 1:1\n0 1:2\n", ["--report", "bad"], 2, "bad"),
        ("1 1:1\n0 1:2\n", ["--cv", 1], 2, "--cv"),
    ],
)
def test_failed_fit_preserves_existing_model(run_failing_command, tmp_path, text, flags, status, message):
    (tmp_path / "bad").write_text(text)
    (tmp_path / "model").write_text("old")
    assert message in run_failing_command("sofia-fit", "bad", "-o", "model", *flags, status=status)
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == sorted([text, "old"])


def test_predict_rejects_model_without_head(run_failing_command, golden_directory):
    assert "has no linear head" in run_failing_command(
        "sofia-predict", golden_directory / "centers.txt", golden_directory / "rows.libsvm"
    )


def test_predict_applies_stored_threshold(run_command, rings):
    flags = "--validation", "test", "--threshold-for", "recall=1", "--positive", "-1"
    summary = json.loads(run_command("sofia-fit", "train", "-o", "model", "--json", *flags).out)
    flagged = np.array(run_command("sofia-predict", "model", "test").out.split()) == "-1.0"
    probabilities = 1 - np.array(run_command("sofia-predict", "model", "test", "--scores").out.split(), float)
    assert (flagged == (probabilities >= summary["threshold"])).all()
    assert metrics.recall_score(rings == 0, flagged) == summary["validation"]["recall"] == 1


def test_cli_values_and_intervals_match_api(run_command, tmp_path):
    x = np.random.default_rng(0).uniform(1, 2, (100, 1)).round(3)
    write_libsvm(tmp_path / "train", x, 1_700_000_123 + (600 * x[:, 0]).round())
    run_command("sofia-fit", "train", "-o", "model", "--cv", 2)
    result = run_command("sofia-predict", "model", "--interval", 0.8, stdin="0 1:1.5\n0 1:3\n")
    model, new_rows = sofia_py.load_model(tmp_path / "model"), [[1.5], [3]]
    expected = np.column_stack([model.predict(new_rows), model.predict_interval(new_rows, 0.8)])
    assert np.loadtxt(result.out.splitlines()).tolist() == expected.tolist()
    assert "1 of 2 rows are far outside the training range, in feature 1" in result.err
