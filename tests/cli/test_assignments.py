"""`sofia-kmeans INPUT… --assignments`, duplicate detection, and flag aliases."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

RNG = np.random.default_rng(0)
ROWS = (RNG.normal(size=(5, 40))[RNG.integers(5, size=300)] + RNG.normal(0, 0.3, (300, 40))).astype("f2")


@pytest.fixture
def shards(tmp_path):
    for name, shard in ("a.npy", ROWS[:100]), ("b.npy", ROWS[100:]):
        np.save(tmp_path / name, shard)
    return "a.npy", "b.npy"


def find_exact_duplicates(rows, radius):
    """Return, for each row, the earliest retained row within `radius`, or -1."""
    is_near, originals = cdist(rows, rows) <= radius, np.full(len(rows), -1)
    for row in range(len(rows)):
        originals[row] = next(iter(np.flatnonzero(is_near[row, :row] & (originals[:row] < 0))), -1)
    return originals


def test_one_command_trains_and_assigns(run_command, tmp_path, shards):
    result = run_command("sofia-kmeans", *shards, "--k", 5, "--seed", 0, "-o", "c.npy", "--assignments", "a.parquet")
    table, distances = pd.read_parquet(tmp_path / "a.parquet"), cdist(ROWS, np.load(tmp_path / "c.npy"))
    assert list(table) == ["id", "file", "row", "cluster", "distance"] and not result.out
    assert table.loc[101, ["id", "file", "row"]].tolist() == ["b.npy:1", "b.npy", 1]
    assert (table.cluster == distances.argmin(axis=1)).all()
    np.testing.assert_allclose(table.distance, distances.min(axis=1), rtol=1e-4)
    # With --model_in and no model output, the rows are only assigned.
    run_command("sofia-kmeans", *shards, "--model-in", "c.npy", "--assignments", "b.parquet")
    assert pd.read_parquet(tmp_path / "b.parquet").equals(table)


def test_directory_is_read_as_shards_in_numeric_order(run_command, tmp_path):
    (tmp_path / "shards").mkdir()
    for index in 2, 10:
        np.save(tmp_path / f"shards/{index}.npy", ROWS[:index])
    written = run_command("sofia-kmeans", "shards/", "--k", 2, "--assignments", "-").out.splitlines()
    assert [line.split(",")[0] for line in written[2:4]] == ["shards/2.npy:1", "shards/10.npy:0"]


def test_row_indices_span_blocks_and_include_bad_rows(run_command, tmp_path):
    rows = "# title\n1 1:1\n\nbad\n" + f"1 1:2 #{'x' * 400_000}\n" * 6
    run_command("sofia-kmeans", "--k", 2, "--max-bad-rows", 1, "--assignments", "a.csv", "--duplicates", 0, stdin=rows)
    table = pd.read_csv(tmp_path / "a.csv")
    assert table.row.tolist() == [*range(8)] and table.cluster.isna().tolist() == [False, True] + [False] * 6
    assert table.duplicate_of.fillna("").tolist() == [""] * 3 + ["<stdin>:2"] * 5


def test_assignments_use_table_ids_and_vw_tags(run_command, tmp_path):
    pd.DataFrame({"key": [7, 8, 9], "x": [0.5, 5.5, 0.6]}).to_parquet(tmp_path / "t.parquet")
    flags = "--k", 2, "--duplicates", 0.2, "--assignments"
    run_command("sofia-kmeans", "t.parquet", "--id", "key", *flags, "a.parquet")
    table = pd.read_parquet(tmp_path / "a.parquet")
    assert list(table) == ["key", "cluster", "distance", "duplicate_of"]
    assert table.duplicate_of.fillna(0).tolist() == [0, 0, 7]
    run_command("sofia-kmeans", *flags, "a.tsv", stdin="1 'a|f x\n1 |f y\n1 'c|f y\n")
    table = pd.read_csv(tmp_path / "a.tsv", sep="\t")
    assert table.id.tolist() == ["a", "<stdin>:1", "c"] and table.duplicate_of[2] == "<stdin>:1"


@pytest.mark.parametrize("layout", ["dense", "sparse"])
def test_duplicates_match_exact_search_at_any_memory_limit(run_command, tmp_path, layout):
    """A random walk has long chains of nearby rows, which cross cluster boundaries."""
    rng = np.random.default_rng(1)
    walk = np.zeros((1500, 70), np.float32)
    walk[:, [0, 20, 69]] = rng.normal(0, 0.3, (1500, 3)).cumsum(axis=0)
    if layout == "sparse":  # Rare columns keep the rows sparse.
        walk[np.arange(1500), rng.integers(21, 69, 1500)] = 0.1
    else:
        walk += rng.normal(0, 0.01, walk.shape)
    names = [f"{index}.npz" for index in range(5)]
    for name, shard in zip(names, np.split(walk, 5)):
        if layout == "sparse":
            sparse.save_npz(tmp_path / name, sparse.csr_array(shard))
        else:
            np.savez(tmp_path / name, shard)
    run_command("sofia-kmeans", *names, "--k", 12, "--seed", 1, "-o", "model.npz")
    expected = [f"{row // 300}.npz:{row % 300}" if row >= 0 else "" for row in find_exact_duplicates(walk, 0.5)]
    assert 300 < expected.count("") < 1200
    for flags in ("--threads", 1), ("--threads", 3, "--memory", "1M"):
        run_command(
            "sofia-kmeans", *names, "--model_in", "model.npz", "--assignments", "a.csv", "--duplicates", 0.5, *flags
        )
        assert pd.read_csv(tmp_path / "a.csv").duplicate_of.fillna("").tolist() == expected


def test_repeated_file_options_read_every_file(run_command, run_failing_command, tmp_path, shards):
    run_command("sofia-kmeans", "--training_file", "a.npy", "--training_file", "b.npy", "--k", 300, "-o", "m.npz")
    command = "sofia-kmeans", "--model_in", "m.npz", "--cluster_assignments_out", "out.npy"
    run_command(*command, "--test_file", "a.npy", "--test_file", "b.npy")
    assert len(np.unique(np.load(tmp_path / "out.npy"))) == 300
    assert "--test_file takes one path" in run_failing_command(*command, "--test_file", *shards, status=2)
    assert "a.npy would retrain" in run_failing_command(*command, "a.npy", "--test_file", "b.npy", status=2)
    assert "--test is specified twice" in run_failing_command(
        "sofia-fit", "a.npy", "--test", "a.npy", "--test", "b.npy", status=2
    )


def test_width_mismatch_is_rejected(run_command, run_failing_command, tmp_path, shards):
    np.save(tmp_path / "other.npy", ROWS[:, :32])
    for model in "m.npz", "m.npy", "m.txt":
        run_command("sofia-kmeans", *shards, "--k", 2, "-o", model)
        for command in ["sofia-map", model], ["sofia-kmeans", "--model_in", model]:
            assert "other.npy: the matrix has 32 columns, but the model has 40" in run_failing_command(
                *command, "other.npy"
            )


def test_centres_include_unused_sparse_columns(run_command, tmp_path):
    sparse.save_npz(tmp_path / "rows.npz", sparse.csr_array(np.eye(4, 6)))
    for model in "m.npy", "m.txt":
        run_command("sofia-kmeans", "rows.npz", "--k", 2, "-o", model)
        run_command("sofia-map", model, "rows.npz")
    assert np.load(tmp_path / "m.npy").shape == (2, 6)


def test_flag_aliases_and_fixed_seed_give_same_output(run_command, shards):
    old = "--training_file a.npy --k 3 --init_type kmeans_pp --L1_lambda 9 --random_seed 4 --model_out -"
    new = "a.npy --k 3 --init-type kmeans-pp --l1-lambda 9 --seed 4 -o -"
    assert run_command("sofia-kmeans", *old.split()).out == run_command("sofia-kmeans", *new.split()).out
    first, second = (run_command("sofia-kmeans", "a.npy", "--k", 9, "--init-type=random", "--seed", 0) for _ in "12")
    assert first.out == second.out


def test_precision_applies_to_tables(run_command, tmp_path, shards):
    run_command("sofia-kmeans", "a.npy", "--k", 2, "-o", "m", "--assignments", "a.csv", "--precision", 2)
    run_command("sofia-map", "m", "a.npy", "--to", "csv", "-o", "b.csv", "--precision", 2)
    values = [*pd.read_csv(tmp_path / "a.csv").distance, *pd.read_csv(tmp_path / "b.csv").feature_1]
    assert values == pytest.approx([float(f"{value:.2g}") for value in values], rel=1e-12)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--duplicates 0", "requires --assignments"),
        ("--assignments a2.npy", "must be a .parquet, .csv or .tsv file"),
        ("--assignments out.csv --test_file b.npy", "applies to the training rows"),
        ("--seed 1 --random_seed 2", "--seed 1 conflicts with --random_seed 2"),
    ],
)
def test_invalid_flag_combinations_are_rejected(run_failing_command, shards, flags, message):
    assert message in run_failing_command("sofia-kmeans", "a.npy", "--k", 2, *flags.split(), status=2)
