"""`--duplicates` compares what rows hold, including what preprocessing drops. Outliers are found from assignments."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score


@pytest.fixture
def find_duplicates(run_command, tmp_path):
    """Return a function from records and flags to the original of each duplicate, by row index."""

    def find_originals(records, radius, *flags):
        lines = (json.dumps({"id": f"r{index}"} | record) for index, record in enumerate(records))
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        run_command("sofia-kmeans", "rows.jsonl", *flags, "--assignments", "out.csv", "--duplicates", radius)
        originals = pd.read_csv(tmp_path / "out.csv").duplicate_of.dropna()
        return {index: int(original[1:]) for index, original in originals.items()}

    return find_originals


def test_words_without_features_distinguish_documents(find_duplicates):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefghijklmnop"), 8)) for _ in range(1000)]
    texts = [" ".join(rng.choice(words[:200], 30)) for _ in range(300)]
    texts += [f"{words[0]} {words[1]} " + " ".join(words[start : start + 4]) for start in range(300, 340, 4)]
    texts += ["👍", "👎", "", "", texts[300], texts[0] + "!", f"{texts[1]} {words[999]}"]
    records, flags = [{"text": text} for text in texts], ("--id", "id", "--k", 4, "--seed", 0)
    assert find_duplicates(records, 0, *flags) == {314: 300}
    assert find_duplicates(records, 0.5, *flags) == {314: 300, 315: 0, 316: 1}


def test_missing_number_matches_only_missing_number(find_duplicates):
    pairs = [
        (1.5, 0.5),
        (3.5, 9.5),
        (2.5, 5.5),
        (None, 5.5),
        (None, 5.5),
        (None, None),
        (None, None),
    ]  # The mean is 2.5.
    assert find_duplicates([{"x": x, "y": y} for x, y in pairs], 0.1, "--id", "id", "--k", 2) == {4: 3}


def test_missing_vectors_are_not_duplicates(find_duplicates):
    vectors = [*np.random.default_rng(0).normal(size=(40, 8)).round(2).tolist(), None, None]
    records = [{"vector": vector, "size": 1.5 + (index == 5)} for index, vector in enumerate([*vectors, vectors[3]])]
    assert find_duplicates(records, 0.01, "--id", "id", "--k", 3) == {42: 3}


def test_unseen_categories_are_not_duplicates(find_duplicates):
    training = [{"colour": colour, "x": x} for colour in ("red", "blue") for x in (0.5, 1.5, 2.5)] * 5
    find_duplicates(training, 0, "--id", "id", "--k", 2, "-o", "model.npz")
    records = [{"colour": colour, "x": 0.5} for colour in ("red", "green", "pink", None, "red")]
    assert find_duplicates(records, 0, "--model_in", "model.npz") == {4: 0}


def test_missing_integer_id_is_rejected(run_failing_command, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"id":1,"x":0.5}\n{"id":null,"x":4.5}\n{"id":3,"x":4.5}\n')
    command = "sofia-kmeans", "rows.jsonl", "--id", "id", "--k", 2, "--assignments", "out.csv", "--duplicates", 0
    assert "rows.jsonl:2: the id is missing; --duplicates requires one" in run_failing_command(*command)


def test_outlier_recipe_finds_anomalies_that_have_their_own_centres(run_command, tmp_path):
    """The manual's score: the distance to the nearest centre of the large clusters."""
    rng = np.random.default_rng(0)
    normal = rng.normal(0, 2, (4, 6))[rng.integers(4, size=2790)] + rng.normal(size=(2790, 6))
    anomalies = rng.normal(0, 8, (7, 6)).repeat(30, axis=0) + rng.normal(0, 0.7, (210, 6))
    np.save(tmp_path / "rows.npy", np.vstack([normal, anomalies]))
    run_command("sofia-kmeans", "rows.npy", "--k", 20, "--seed", 0, "--nearest", 20, "--assignments", "out.csv")
    rows, is_anomaly = pd.read_csv(tmp_path / "out.csv"), np.arange(3000) >= 2790
    sizes = rows.cluster.value_counts()
    large_clusters = sizes.index[sizes.cumsum() - sizes < 0.8 * len(rows)]
    is_large = rows.filter(regex="^cluster").isin(large_clusters).to_numpy()
    scores = rows.filter(regex="^distance").where(is_large).min(axis=1)
    assert roc_auc_score(is_anomaly, rows.distance) < 0.8 < 0.98 < roc_auc_score(is_anomaly, scores)
