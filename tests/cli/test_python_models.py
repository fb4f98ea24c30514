"""The Python API and the command-line tools give the same results, and read each other's models."""

import io

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sofia_py import load_model, read_libsvm, write_libsvm
from sofia_py.sklearn import SofiaClassifier, SofiaDictionary, SofiaKMeans, SofiaRegressor

OUTPUT_RTOL = 1e-8  # The tools print 9 significant digits.


@pytest.fixture
def write_split(sample_directory, tmp_path):
    """Return a function that writes 200 sample rows each to `train` and `test`, and returns X, y and the test X."""

    def write_files(name):
        X, y = read_libsvm(sample_directory / f"{name}.train.libsvm")
        write_libsvm(tmp_path / "train", X[:200], y[:200])
        write_libsvm(tmp_path / "test", X[200:400], y[200:400])
        return X[:200], y[:200], X[200:400]

    return write_files


def parse_stdout(result):
    return np.loadtxt(io.StringIO(result.out))


@pytest.mark.parametrize("name", ["centres.txt", "centres.libsvm", "centres.npz"])
def test_kmeans_estimator_matches_cli(run_command, write_split, tmp_path, name):
    X, _, test = write_split("digits")
    run_command("sofia-kmeans", "--training_file", "train", "--k", 12, "--random_seed", 5, "--model_out", name)
    python_estimator, cli_estimator = SofiaKMeans(12, random_state=5).fit(X), SofiaKMeans.from_model(tmp_path / name)
    assert cli_estimator.n_clusters == 12
    assert_array_equal(python_estimator.cluster_centers_, cli_estimator.cluster_centers_)
    python_estimator.model_.save(tmp_path / "python")
    assigned = run_command(
        "sofia-kmeans", "--model_in", "python", "--test_file", "test", "--cluster_assignments_out", "-"
    )
    for estimator in python_estimator, cli_estimator:
        assert_array_equal(estimator.predict(test), parse_stdout(assigned)[:, 0])


def test_partial_fit_matches_model_in(run_command, write_split, tmp_path):
    X, _, test = write_split("arm")
    python_estimator = SofiaKMeans(12, random_state=5).fit(X)
    python_estimator.model_.save(tmp_path / "old")
    run_command(
        "sofia-kmeans", "--model_in", "old", "--training_file", "test", "--random_seed", 5, "--model_out", "new"
    )
    assert_array_equal(
        python_estimator.partial_fit(test).cluster_centers_, np.loadtxt(tmp_path / "new")[:, 1:].astype("f4")
    )


@pytest.mark.parametrize(
    ("parameters", "training", "mapping"),
    [
        ({}, "", ""),
        ({"standardize": True, "gamma": 0.02, "top_k": 3}, "--standardize", "--gamma 0.02 --top-k 3"),
        (
            {"method": "omp", "train_nonzeros": 2, "iterations": 9, "whiten": True, "nonzeros": 4},
            "--method omp --nonzeros 2 --iterations 9 --whiten",
            "--nonzeros 4",
        ),
        (
            {"method": "samples", "unit_rows": True, "encoder": "sparse-coding", "l1_penalty": 0.1, "split": False},
            "--method samples --unit-rows",
            "--encoder sparse-coding --lambda 0.1 --no-split",
        ),
    ],
)
def test_dictionary_estimator_matches_cli(run_command, write_split, tmp_path, parameters, training, mapping):
    X, _, test = write_split("digits")
    python_estimator = SofiaDictionary(16, **parameters).fit(X)
    python_estimator.model_.save(tmp_path / "python")
    run_command("sofia-map", "python", "test", "-o", "python.npy")
    run_command("sofia-dict", "train", "--k", 16, "-o", "dictionary", *training.split())
    run_command("sofia-map", "dictionary", "test", "--save", "cli", "-o", "cli.npy", *mapping.split())
    expected = np.load(tmp_path / "cli.npy")
    assert expected.any()
    assert_array_equal(np.load(tmp_path / "python.npy"), expected)
    for estimator in python_estimator, SofiaDictionary.from_model(tmp_path / "cli"):
        assert_array_equal(estimator.transform(test), expected)
    assert_allclose(python_estimator.transform(test.toarray()), expected, atol=1e-5)


def test_regressor_matches_cli(run_command, write_split, tmp_path):
    X, y, test = write_split("arm")
    python_estimator = SofiaRegressor(cv=2).fit(X, y)
    python_estimator.model_.save(tmp_path / "python")
    run_command("sofia-fit", "train", "--cv", 2, "-o", "cli")
    for name in "python", "cli":
        cli_predictions = parse_stdout(run_command("sofia-predict", name, "test", "--precision", 9))
        assert_allclose(python_estimator.predict(test), cli_predictions, rtol=OUTPUT_RTOL)
        assert_allclose(SofiaRegressor.from_model(tmp_path / name).predict(test), cli_predictions, rtol=OUTPUT_RTOL)
    run_command("sofia-map", "cli", "test", "-o", "features.npy")
    assert_array_equal(load_model(tmp_path / "cli").transform(test), np.load(tmp_path / "features.npy"))


def test_classifier_matches_cli(run_command, write_split, tmp_path):
    X, y, test = write_split("digits")
    python_estimator = SofiaClassifier(cv=2).fit(X, y)
    python_estimator.model_.save(tmp_path / "python")
    run_command("sofia-fit", "train", "--cv", 2, "-o", "cli")
    for name in "python", "cli":
        classes = parse_stdout(run_command("sofia-predict", name, "test"))
        probabilities = parse_stdout(run_command("sofia-predict", name, "test", "--scores", "--precision", 9))
        for estimator in python_estimator, SofiaClassifier.from_model(tmp_path / name):
            assert_array_equal(estimator.predict(test), classes)
            assert_allclose(estimator.predict_proba(test), probabilities, rtol=OUTPUT_RTOL)


@pytest.mark.parametrize("names", [["yes", "no"], ["pear", "Fig", "apple"]])
def test_string_labels_use_csv2libsvm_codes(run_command, tmp_path, names):
    frame = pd.DataFrame(np.repeat(np.eye(len(names)), 10, axis=0)).add_prefix("x")
    labels = np.repeat(names, 10)
    frame.assign(label=labels).to_csv(tmp_path / "table.csv", index=False)
    SofiaClassifier(encoder="none").fit(frame, labels).model_.save(tmp_path / "model")
    run_command("csv2libsvm", "table.csv", "--label", "label", "-o", "rows")
    assert_array_equal(parse_stdout(run_command("sofia-predict", "model", "rows")), read_libsvm(tmp_path / "rows")[1])
    assert run_command("sofia-dict", "--describe", "model").out


def test_zero_based_model_matches_cli(run_command, write_split, tmp_path):
    X, y, _ = write_split("arm")
    write_libsvm(tmp_path / "train", X, y, zero_based=True)
    run_command("sofia-fit", "train", "--encoder", "none", "-o", "model")
    cli_predictions = parse_stdout(run_command("sofia-predict", "model", "train", "--precision", 9))
    assert_allclose(load_model(tmp_path / "model", zero_based=True).predict(X), cli_predictions, rtol=OUTPUT_RTOL)
