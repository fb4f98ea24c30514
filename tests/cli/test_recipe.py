"""End-to-end pipelines of k-means, feature mapping and Vowpal Wabbit, including those in the manual."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import roc_auc_score, root_mean_squared_error

from tests.tools import ROOT, run_markdown_examples

VW = sys.executable, "-m", "vowpalwabbit"


def run_classic_pipeline(run_command, tmp_path, data_directory, clustering_file, k, gamma, *vw_flags):
    training = "--init_type optimized_kmeans_pp --mini_batch_size 100 --iterations 500 --random_seed 1"
    run_command(
        "sofia-kmeans",
        "--k",
        k,
        *training.split(),
        "--training_file",
        data_directory / clustering_file,
        "--model_out",
        "m",
    )
    for split in "train", "validation":
        mapping = f"--cluster_mapping_type rbf_kernel --cluster_mapping_param {gamma} --cluster_mapping_threshold 0.01"
        files = "--model_in", "m", "--test_file", data_directory / f"{split}.libsvm.txt", "--cluster_mapping_out", split
        run_command("sofia-kmeans", *files, *mapping.split())
        run_command("libsvm2vw", split, f"{split}.vw")
    run_command(*VW, "-d", "train.vw", "-c", "-k", "--passes", 100, "--holdout_off", "-f", "vw", *vw_flags)
    run_command(*VW, "-d", "validation.vw", "-t", "-i", "vw", "-p", "predicted")
    return load_svmlight_file(data_directory / "validation.libsvm.txt")[1], np.loadtxt(tmp_path / "predicted")


def test_classic_pipeline_reaches_kin8nm_rmse(run_command, tmp_path, public_data_directory):
    results = run_classic_pipeline(
        run_command, tmp_path, public_data_directory / "kin8nm", "train.libsvm.txt", 2600, 0.42
    )
    assert root_mean_squared_error(*results) <= 0.090


def test_classic_pipeline_reaches_madelon_auc(run_command, tmp_path, public_data_directory):
    loss = "--loss_function", "logistic"
    results = run_classic_pipeline(
        run_command, tmp_path, public_data_directory / "madelon", "all.libsvm.txt", 2867, 0.627, *loss
    )
    assert roc_auc_score(*results) >= 0.955


def test_vw_receives_every_piped_row(run_command, sample_directory):
    rows = sample_directory / "arm.train.libsvm"
    mapping = f"sofia-kmeans --k 100 < '{rows}' > model; sofia-map model '{rows}' --gamma 0.5 --top-k 50"
    report = run_command(
        "bash", "-eo", "pipefail", "-c", f"{mapping} | libsvm2vw | python -m vowpalwabbit -d /dev/stdin"
    )
    assert "number of examples = 3000\n" in report.err + report.out


@pytest.mark.slow
def test_demo_features_reduce_rmse(run_command, sample_directory):
    output = run_command(sample_directory.parent / "bin/demo", env={"SOFIA_LAUNCHED": "1"}).out
    raw, mapped = map(float, re.findall(r"RMSE\W+([\d.]+)", output))
    assert mapped < 0.3 * raw


def run_manual_examples(run_command, tmp_path, page, heading=None):
    """Run the examples in one section of a page of the manual, or in the entire page if `heading` is None."""
    text = (ROOT / "docs" / page).read_text()
    if heading:
        text = text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    run_markdown_examples(run_command, tmp_path, text)


@pytest.mark.slow
def test_manual_pipeline_beats_least_squares_with_vw_and_liblinear(run_command, tmp_path, sample_directory):
    run_markdown_examples(run_command, tmp_path, (ROOT / "docs/pipeline.md").read_text().partition("\n## ")[0])
    rows, labels = load_svmlight_file(sample_directory / "solar.test.libsvm")
    rows = np.column_stack([rows.toarray(), np.ones(len(labels))])
    linear_error = root_mean_squared_error(labels, rows @ np.linalg.lstsq(rows, labels)[0])
    for learner in "vw", "liblinear":
        assert root_mean_squared_error(labels, np.loadtxt(tmp_path / f"{learner}.predictions")) < 0.75 * linear_error


@pytest.mark.slow
def test_manual_append_example_keeps_tags_and_reaches_auc(run_command, tmp_path, sample_directory):
    run_manual_examples(run_command, tmp_path, "pipeline.md", "Adding features to a VW job")
    lines = (sample_directory / "clicks.test.vw").read_text().splitlines()
    predicted = [line.split() for line in (tmp_path / "clicks.txt").read_text().splitlines()]
    assert [tag for _, tag in predicted] == [f"v{i}" for i in range(3001, 4001)]
    assert roc_auc_score([line[0] == "1" for line in lines], [float(p) for p, _ in predicted]) > 0.88


@pytest.mark.slow
def test_manual_embedding_examples_write_expected_outputs(run_command, tmp_path):
    import faiss

    run_manual_examples(run_command, tmp_path, "embeddings.md")
    rows, typical, sample = (
        pd.read_parquet(tmp_path / f"{name}.parquet") for name in ("clusters", "typical", "sample")
    )
    assert rows.duplicate_of.dropna().tolist() == [f"shards/0.npy:{row}" for row in range(100)]
    unique_rows = rows[:-100]
    assert set(unique_rows.loc[unique_rows.groupby("cluster").distance.idxmin()].id) <= set(typical.id)
    assert sample.groupby("cluster").size().equals(unique_rows.groupby("cluster").size().clip(upper=10))
    vectors = np.vstack([np.load(tmp_path / f"shards/{i}.npy") for i in range(3)])
    assert (np.load(tmp_path / "sample.npy") == vectors[np.sort(sample.index)]).all()
    index = faiss.read_index(str(tmp_path / "corpus.faiss"))
    assert (index.search(vectors[100:200].astype("f4"), 1)[1][:, 0] == np.arange(100, 200)).all()
