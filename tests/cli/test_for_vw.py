"""`sofia-fit --for-vw`, with its generated commands run on Vowpal Wabbit."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.metrics import log_loss, mean_pinball_loss, mean_poisson_deviance, roc_auc_score, root_mean_squared_error

from sofia_py import load_model

VW_SHELL_FUNCTION = 'vw() { python -m vowpalwabbit --quiet "$@"; }\n'
X = np.random.default_rng(0).uniform(-1, 1, (900, 3))
RADIUS = np.hypot(X[:, 0], X[:, 1])  # Not linear in X.
NOISY_RADIUS = np.random.default_rng(1).normal(RADIUS, 0.1)


def run_vw_pipeline(run_command, tmp_path, train, test, *flags):
    """Return the generated commands, and VW's predictions for `test` after running them."""
    commands = run_command("sofia-fit", train, "--for-vw", "-o", "the map", *flags).out
    predict = f"sofia-map 'the map' '{test}' | libsvm2vw --labels none | vw -d /dev/stdin -t -i model.vw -p p"
    run_command("bash", "-eo", "pipefail", "-c", VW_SHELL_FUNCTION + commands + predict)
    return commands, np.loadtxt(tmp_path / "p")


def write_train_and_test(tmp_path, labels, order=slice(None)):
    dump_svmlight_file(X[:600][order], labels[:600][order], str(tmp_path / "train"), zero_based=False)
    dump_svmlight_file(X[600:], labels[600:], str(tmp_path / "test"), zero_based=False)


@pytest.mark.parametrize("labels", [5e4 * NOISY_RADIUS - 3e6, (NOISY_RADIUS > 0.8) * 1], ids=["value", "class"])
def test_emulator_scores_match_vw(run_command, tmp_path, labels):
    write_train_and_test(tmp_path, labels)
    commands, predicted = run_vw_pipeline(run_command, tmp_path, "train", "test", "--k", 100)
    model = load_model(tmp_path / "the map")
    emulated = model.predict(X[600:]) if model.classes is None else model.predict_proba(X[600:])[:, 1]
    if model.classes is None:
        error = root_mean_squared_error(labels[600:], predicted)
        assert error == pytest.approx(root_mean_squared_error(labels[600:], emulated), rel=0.03)
        assert error < 1.15 * 5e4 * 0.1  # The noise.
    else:
        assert roc_auc_score(labels[600:], predicted) == pytest.approx(roc_auc_score(labels[600:], emulated), abs=0.005)
        assert roc_auc_score(labels[600:], predicted) > 0.95
        assert log_loss(labels[600:], 1 / (1 + np.exp(-predicted))) == pytest.approx(
            log_loss(labels[600:], emulated), rel=0.02
        )
    assert "sort" not in commands


def test_vw_predicts_the_emulated_quantile(run_command, tmp_path):
    write_train_and_test(tmp_path, labels := 500 * NOISY_RADIUS)
    flags = "--k", 100, "--loss", "quantile", "--quantile", 0.9
    predicted = run_vw_pipeline(run_command, tmp_path, "train", "test", *flags)[1]
    emulated, optimal = load_model(tmp_path / "the map").predict(X[600:]), 500 * (RADIUS[600:] + 0.128)
    losses = [mean_pinball_loss(labels[600:], values, alpha=0.9) for values in (predicted, emulated, optimal)]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
    assert losses[0] < 1.25 * losses[2]
    assert (labels[600:] < predicted).mean() == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("scale", [0.3, 3000])
def test_vw_predicts_the_emulated_poisson_mean(run_command, tmp_path, scale):
    write_train_and_test(tmp_path, labels := np.random.default_rng(2).poisson(scale * np.exp(2 * NOISY_RADIUS)))
    predicted = run_vw_pipeline(run_command, tmp_path, "train", "test", "--k", 100, "--loss", "poisson")[1]
    emulated, optimal = load_model(tmp_path / "the map").predict(X[600:]), scale * np.exp(2 * RADIUS[600:] + 0.02)
    losses = [mean_poisson_deviance(labels[600:], values) for values in (predicted, emulated, optimal)]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)
    assert losses[0] < 1.3 * losses[2]


@pytest.mark.parametrize(
    ("labels", "hint"),
    [
        (1.7e9 + 70 * NOISY_RADIUS, "subtract 17000000"),
        (1e-6 * NOISY_RADIUS, "multiply the labels by 1e7"),
        (NOISY_RADIUS, None),
    ],
    ids=["offset", "tiny", "plain"],
)
def test_labels_beyond_vw_precision_are_rejected_with_hint(run_command, tmp_path, labels, hint):
    pd.DataFrame({"x": X[:, 0], "y": X[:, 1], "z": labels})[:300].to_csv(tmp_path / "t.csv", index=False)
    flags = "--label", "z", "--for-vw", "--k", 20, "--gamma", 1, "-o", "map"
    stderr = run_command("sofia-fit", "t.csv", *flags, status=int(bool(hint))).err
    assert (hint or "") in stderr
    assert (tmp_path / "map").exists() == (hint is None)


@pytest.mark.slow
def test_commands_require_input_path_and_do_not_truncate_it(run_command, tmp_path):
    write_train_and_test(tmp_path, RADIUS)
    rows = (tmp_path / "train").rename(tmp_path / "train.vw").read_bytes()
    fit = "sofia-fit --for-vw --k 20 --gamma 1 -o map"
    piped = run_command(*fit.split(), stdin=rows)
    assert "set ROWS" in piped.err
    assert "ROWS" in run_command("bash", "-c", VW_SHELL_FUNCTION + piped.out, status=127).err
    assert not (tmp_path / "model.vw").exists()
    run_command("bash", "-c", VW_SHELL_FUNCTION + run_command("bash", "-c", f"{fit} < train.vw").out)
    assert (tmp_path / "train.vw").read_bytes() == rows
    assert (tmp_path / "mapped.train.vw").read_text().count("\n") == 600


@pytest.mark.slow
def test_sorted_non_consecutive_classes_are_shuffled_and_learned(run_command, tmp_path):
    labels = np.array([0, 2, 3])[np.digitize(RADIUS, [0.6, 0.9])]
    write_train_and_test(tmp_path, labels, np.argsort(labels[:600]))
    commands, predicted = run_vw_pipeline(run_command, tmp_path, "train", "test", "--k", 60)
    assert "| LC_ALL=C sort" in commands and "shuf" not in commands and "--oaa 4" in commands
    assert (predicted - 1 == labels[600:]).mean() > 0.85


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--weight", "count")])
def test_commands_preserve_csv_dialect_and_weights(run_command, tmp_path, flags):
    side = np.where(X[:, 2] > 0, "côté", "dos")
    sold = np.where((RADIUS > 0.8) == (X[:, 2] > 0), "yes", "no")
    table = pd.DataFrame({"x": X[:, 0], "y": X[:, 1], "side": side, "count": np.arange(900) % 3 + 1, "sold": sold})
    table[:600].to_csv(tmp_path / "train", sep=";", index=False, encoding="cp1252")
    table[600:].to_csv(tmp_path / "test", sep=";", index=False)
    flags = *flags, "--label", "sold", "--encoding", "cp1252", "--k", 100
    predicted = run_vw_pipeline(run_command, tmp_path, "train", "test", *flags)[1]
    assert roc_auc_score(sold[600:] == "yes", predicted) > 0.95
    prefixes = [line.partition("|")[0].split() for line in (tmp_path / "train.vw").read_text().splitlines()]
    assert [prefix[1:] for prefix in prefixes[:3]] == ([["1"], ["2"], ["3"]] if "count" in flags else [[], [], []])


@pytest.mark.slow
@pytest.mark.parametrize("bin_edges", [[0.4], [0.4, 1.1]], ids=["two", "three"])
def test_vw_applies_same_row_and_class_weights_as_emulator(run_command, tmp_path, bin_edges):
    labels = np.digitize(np.random.default_rng(2).normal(RADIUS, 0.25), bin_edges)
    table = pd.DataFrame({"x": X[:, 0], "y": X[:, 1], "count": (np.arange(900) % 3) * 1e4, "kind": labels})
    table[:600].to_csv(tmp_path / "train", index=False)
    table[600:].to_csv(tmp_path / "test", index=False)
    flags = "--label", "kind", "--weight", "count", "--class-weight", "balanced", "--k", 30
    predicted = run_vw_pipeline(run_command, tmp_path, "train", "test", *flags)[1]
    predicted = predicted > 0 if len(bin_edges) == 1 else predicted - 1
    assert (predicted[labels[600:] == 0] == 0).mean() > 0.6
    assert (predicted == load_model(tmp_path / "the map").predict(table[600:])).mean() > 0.9


def test_explicit_settings_are_used_for_any_thread_count(run_command, tmp_path):
    write_train_and_test(tmp_path, RADIUS)
    command = "sofia-fit", "train", "--for-vw", "--k", 40, "--gamma", 0.5, "--json", "-o", "map"
    first, second = (run_command(*command, "--threads", threads).out for threads in (1, 3))
    assert first == second
    assert (json.loads(first)["k"], json.loads(first)["maps"][0]["gamma"]) == (40, 0.5)


def test_rejects_fractional_classes_and_unsupported_flags(run_failing_command, tmp_path):
    write_train_and_test(tmp_path, (RADIUS > 0.8) / 2)
    command = "sofia-fit", "train", "--for-vw", "-o", "map"
    assert "train: VW requires small integer class labels" in run_failing_command(*command)
    assert "--encoder omp does not apply to --for-vw" in run_failing_command(*command, "--encoder", "omp", status=2)
    assert "--report" in run_failing_command(*command, "--report", "page.html", status=2)
    assert not (tmp_path / "map").exists()


def test_vw_reaches_high_auc_on_madelon_with_stored_rows(run_command, tmp_path, public_data_directory):
    train, test = (public_data_directory / "madelon" / f"{part}.libsvm.txt" for part in ("train", "validation"))
    predicted = run_vw_pipeline(run_command, tmp_path, train, test, "--stored-rows")[1]
    assert roc_auc_score(load_svmlight_file(test)[1], predicted) >= 0.965
