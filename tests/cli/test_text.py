"""Free-text and vector columns in the command-line tools."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import adjusted_rand_score

TOPICS = {
    "food": "bread butter cheese soup salad pasta",
    "sport": "goal match team coach league score",
    "中文": "电影 导演 演员 剧情 票房 观众",
}


@pytest.fixture
def reviews(tmp_path):
    rng = np.random.default_rng(0)
    topics, common = rng.choice(list(TOPICS), 240), ["the", "and", "with", "very", "was", "this", "that"]
    texts = [
        " ".join(rng.permutation([*rng.choice(TOPICS[topic].split(), 5), *rng.choice(common, 4)])) for topic in topics
    ]
    frame = pd.DataFrame({"review": texts, "price": rng.uniform(0, 0.1, 240).round(3), "topic": topics})
    frame.to_csv(tmp_path / "reviews.csv", index=False)
    return frame


WORDS = "Amber Birch Cedar Delta Ember Fjord Grove Harbor Island Juniper Kestrel Lagoon"
PHRASES = [f"{first} {second}" for first in WORDS.split() for second in WORDS.split()]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (PHRASES, "is text: "),
        ([f"{n} {phrase} St." for n, phrase in enumerate(PHRASES)], "is text: "),
        ([f"这家店的{chr(0x4E00 + n)}很好吃" for n in range(144)], "is text: "),
        ([f"the {phrase} was not what I had hoped for" for phrase in PHRASES[:12]], "is text: "),
        (PHRASES * 4, "is text: 144 values that repeat"),
        (PHRASES[:12] * 12, "is a category"),
        ([f"{phrase.replace(' ', '.')}@example.com" for phrase in PHRASES], "is not a feature"),
        ([f"https://example.com/{phrase.replace(' ', '-')}" for phrase in PHRASES], "is not a feature"),
        ([f"AB {n:04} XY" for n in range(144)], "is not a feature"),
        ([f"{n * 7919:040x}" * 4 for n in range(144)], "is not a feature"),
    ],
)
def test_text_is_distinguished_from_categories_and_ids(run_command, tmp_path, cells, kind):
    pd.DataFrame({"cell": cells, "x": np.arange(len(cells)) / 7}).to_csv(tmp_path / "t.csv", index=False)
    command = "sofia-kmeans", "t.csv", "--k", 2, "--list-columns", "-o", "model.npz"
    assert f'"cell" {kind}' in run_command(*command).err
    assert '"cell" is text' in run_command(*command, "--text", "cell").err


def test_fit_learns_from_text_and_reports_important_words(run_command, tmp_path, reviews):
    reviews.assign(topic=reviews.topic == "food").to_parquet(tmp_path / "t.parquet")
    flags = "--label", "topic", "--k", 20, "--json", "--report", "report.html"
    summary = json.loads(run_command("sofia-fit", "t.parquet", *flags, "-o", "model").out)
    assert list(summary["importances"]) == ["review", "price"]
    assert "cheese" in (tmp_path / "report.html").read_text()
    assert b"cheese" not in (tmp_path / "model").read_bytes()
    run_command("sofia-predict", "model", "reviews.csv", "-o", "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet").prediction.tolist() == (reviews.topic == "food").tolist()


def test_text_is_fitted_on_sample_under_low_memory_limit(run_command, tmp_path, reviews):
    pd.concat([reviews] * 30).assign(price=np.arange(7200) % 97).to_csv(tmp_path / "many.csv", index=False)
    stderr = run_command(
        "sofia-fit", "many.csv", "--label", "topic", "--encoder", "none", "--memory", "2M", "-o", "model"
    ).err
    assert "text is learned from" in stderr
    predictions = pd.read_csv(io.StringIO(run_command("sofia-predict", "model", "reviews.csv").out))
    assert predictions.prediction.tolist() == reviews.topic.tolist()


@pytest.mark.parametrize("flags", [(), ("--spherical",), ("--drop", "price", "--standardize")])
def test_documents_are_clustered_and_described(run_command, tmp_path, reviews, flags):
    outputs = "-o", "model.npz", "--assignments", "clusters.csv"
    run_command("sofia-kmeans", "reviews.csv", "--label", "topic", "--k", 3, "--seed", 1, *flags, *outputs)
    clusters = pd.read_csv(tmp_path / "clusters.csv").cluster
    assert adjusted_rand_score(reviews.topic, clusters) == 1
    run_command("sofia-dict", "--describe", "model.npz", "reviews.csv", "-o", "described.parquet")
    description = pd.read_parquet(tmp_path / "described.parquet")
    for cluster, topic in dict(zip(clusters, reviews.topic)).items():
        assert set(description.words[cluster].split(", ")[0]) <= set(TOPICS[topic])
        assert description["typical 1"][cluster] in set(reviews.review[clusters == cluster])
    assert f"  words:     {description.words[0]}\n" in run_command("sofia-dict", "--describe", "model.npz").out
    stored = (tmp_path / "model.npz").read_bytes()
    assert not any(json.dumps(text)[1:-1].encode() in stored for text in reviews.review)


def test_csv2libsvm_schema_reproduces_text_features(run_command, tmp_path, reviews):
    first = run_command("csv2libsvm", "reviews.csv", "--label", "topic", "--schema", "schema.json").out
    reviews[::-1].to_parquet(tmp_path / "later.parquet")
    later = run_command("csv2libsvm", "later.parquet", "--schema", "schema.json").out
    assert later.splitlines()[::-1] == first.splitlines()
    rows = load_svmlight_file(io.BytesIO(first.encode()))[0].toarray()
    np.testing.assert_allclose(np.linalg.norm(rows[:, :-1], axis=1), 1, atol=1e-4)
    np.testing.assert_array_equal(rows[:, -1], reviews.price)


def test_vector_column_has_one_importance_and_excludes_text_from_clustering(run_command, tmp_path, reviews):
    vectors = np.random.default_rng(0).normal(size=(240, 8))
    reviews.assign(embedding=list(vectors), topic=vectors.sum(axis=1)).to_parquet(tmp_path / "t.parquet")
    summary = run_command(
        "sofia-fit", "t.parquet", "--label", "topic", "--encoder", "none", "--json", "-o", "model"
    ).out
    importances = json.loads(summary)["importances"]
    assert importances.keys() == {"embedding", "review", "price"}
    assert importances["embedding"] == pytest.approx(1, abs=0.05)
    stderr = run_command("sofia-kmeans", "t.parquet", "--k", 2, "-o", "model.npz").err
    assert 'dropped text columns, as the table has a vector: "review"' in stderr


def test_text_only_table_uses_spherical_kmeans_and_is_described(run_command, tmp_path, reviews):
    command = "sofia-kmeans", "--k", 3, "--seed", 1, "--describe", "--header"
    table = reviews[["review"]].to_csv(index=False)
    output = run_command(*command, "-o", "model.npz", stdin=table).out
    run_command(*command, "-o", "clusters.csv", stdin=table)
    description = pd.read_csv(tmp_path / "clusters.csv")
    assert sorted(description.rows) == sorted(reviews.topic.value_counts())
    assert all(phrase in output for phrase in [*description.words, *description["typical 3"]])
    assert "spherical True" in run_command("sofia-dict", "--describe", "model.npz").out


def test_short_name_above_documents_is_detected_as_header(run_command, tmp_path, reviews):
    reviews[["review"]].to_csv(tmp_path / "t.csv", index=False)
    assert 'read as free text: "review"' in run_command("csv2libsvm", "t.csv").err
