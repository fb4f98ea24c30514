import io
import itertools
import logging
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import load_svmlight_file
from sklearn.linear_model import Ridge
from sklearn.metrics import ndcg_score, roc_auc_score

from sofia_py.io.file_source import LocalFileSource
from sofia_py.io.formats.npy import make_matrix_rows
from sofia_py.io.source import MemorySource
from sofia_py.rows.block import Rows
from sofia_py.runtime.errors import SofiaError
from sofia_py.sgd.settings import LEARNERS, LOOPS, SgdSettings
from sofia_py.sgd.training import compute_hinge_objective, train_sgd
from sofia_py.sgd.weights import MarginPredictor, MarginScorer, SgdModel, load_sgd_model
from tests.linear.test_penalties import make_one_hot_problem


@pytest.fixture
def make_source(tmp_path):
    def make_source(lines):
        (tmp_path / "rows").write_text(lines if isinstance(lines, str) else "\n".join(lines))
        return LocalFileSource([str(tmp_path / "rows")]).cache_blocks()

    return make_source


def read_all_rows(source):
    return Rows.concatenate(list(source.iter_blocks()))


def format_lines(prefixes, matrix):
    return [
        f"{prefix} " + " ".join(f"{j}:{x:.5f}" for j, x in enumerate(row, 1)) for prefix, row in zip(prefixes, matrix)
    ]


def train_model(source, start=None, memory=1 << 30, **settings):
    return train_sgd(source, SgdSettings(**settings), start or SgdModel.from_zeros(), memory, seed=1)


# The minimum AUC of the C++ tool over the loops, minus a tolerance.
MIN_AUCS = dict.fromkeys(LEARNERS, 0.999 - 0.005) | {
    "logreg": 0.994 - 0.005,
    "logreg-pegasos": 0.994 - 0.005,
    "romma": 0.983 - 0.03,
    "margin-perceptron": 0.94 - 0.08,
}


@pytest.fixture(scope="module")
def sparse_text(public_data_directory):
    return [
        read_all_rows(LocalFileSource([str(public_data_directory / "sparse_text" / f"{part}.libsvm")]))
        for part in ("train", "test")
    ]


@pytest.mark.parametrize(("learner", "loop"), list(itertools.product(LEARNERS, LOOPS)))
def test_every_learner_and_loop_reaches_min_auc_on_text(sparse_text, learner, loop):
    training, test = sparse_text
    model = train_model(MemorySource(training), learner=learner, loop=loop)
    assert roc_auc_score(test.labels, model.compute_margins(test)) >= MIN_AUCS[learner]


def test_least_squares_converges_to_ridge(make_source):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 4))
    y = x @ [0.5, -0.2, 0, 0.1] + 1 + rng.normal(0, 0.1, 200)
    model = train_model(make_source(format_lines(y, x)), learner="least-mean-squares", iterations=10**6)
    ridge = Ridge(0.1 * 200, fit_intercept=False).fit(np.column_stack([np.ones(200), x]), y)
    np.testing.assert_allclose(model.values, ridge.coef_, atol=0.003)


@pytest.mark.parametrize("size", [0.01, 1, 2, 10, 1e3, 1e6, 1e30])
def test_least_squares_matches_ridge_or_warns_for_fixed_iterations(make_source, caplog, size):
    x = np.random.default_rng(0).normal(size=(200, 40))
    y = size * x.sum(axis=1) / np.sqrt(40)
    model = train_model(make_source(format_lines(y, x)), learner="least-mean-squares", iterations=100_000)
    ridge = Ridge(0.1 * 200, fit_intercept=False).fit(np.column_stack([np.ones(200), x]), y)
    is_ridge = np.linalg.norm(model.values - ridge.coef_) < 0.1 * np.linalg.norm(ridge.coef_)
    assert is_ridge == (size < 10)
    assert not caplog.text if is_ridge else "scale the labels down" in caplog.text


@pytest.mark.parametrize("learner", ["pegasos", "sgd-svm", "logreg", "logreg-pegasos", "least-mean-squares"])
@pytest.mark.parametrize("loop", ["stochastic", "roc"])
def test_every_penalty_reaches_min_auc_or_warns(make_source, caplog, learner, loop):
    x, y = make_one_hot_problem(levels=2, noise=1)
    source = make_source(format_lines(y, x))
    for penalty in 1e-12, 1e-9, 1e-7, 1e-5, 1e-3, 0.1, 1:
        caplog.clear()
        try:
            model = train_model(source, learner=learner, loop=loop, lambda_=penalty, iterations=100_000)
        except SofiaError as error:
            assert "overflowed" in str(error) and penalty < 0.1
        else:
            if "did not converge" in caplog.text:
                assert penalty < 0.1
            else:
                assert roc_auc_score(y, model.compute_margins(read_all_rows(source))) > 0.8, penalty


def test_zero_one_labels_are_mapped_to_signs(make_source, golden_directory, caplog):
    caplog.set_level(logging.INFO, "sofia_py")
    text = (golden_directory / "rows.libsvm").read_text()
    signed, binary = make_source(text), make_source(text.replace("\n-1 ", "\n0 "))
    model = train_model(signed)
    assert not caplog.text
    assert train_model(binary).values.tolist() == model.values.tolist()
    assert "labels above 0 are mapped to 1" in caplog.text
    x, y = load_svmlight_file(str(golden_directory / "rows.libsvm"))
    w = model.values.astype(float)
    expected = np.maximum(0, 1 - y * (x @ w[1:] + w[0])).mean() + 0.05 * w @ w
    assert compute_hinge_objective(binary, model, SgdSettings()) == pytest.approx(expected, rel=1e-6)


def test_ranking_samples_complete_queries_under_memory_limit(make_source, caplog):
    """Across queries the label falls as feature 1 rises; within each, it rises."""
    caplog.set_level(logging.INFO, "sofia_py")
    rng = np.random.default_rng(0)
    queries, grades = np.tile(np.arange(2000), 3), np.arange(3).repeat(2000)
    x = np.column_stack([grades - 5 * (queries % 4), rng.normal(size=6000)])
    source = make_source(format_lines([f"{g + q % 4} qid:{q}" for g, q in zip(grades, queries)], x))
    model = train_model(source, memory=30_000, loop="rank")
    assert int(caplog.text.split("sample of ")[1].split()[0]) % 3 == 0
    assert (np.diff(model.compute_margins(read_all_rows(source)).reshape(3, -1), axis=0) > 0).all()


def test_class_sorted_file_trains_under_memory_limit(make_source):
    y = np.repeat([-1, 1], 3000)
    source = make_source(format_lines(y, np.random.default_rng(0).normal(y, 0.3)[:, None]))
    assert (np.sign(train_model(source, memory=30_000).compute_margins(read_all_rows(source))) == y).mean() > 0.99


def test_hashed_crosses_learn_xor_and_round_trip(make_source, tmp_path, caplog):
    x = np.random.default_rng(0).choice([-1, 1], (100, 12))
    source, path = make_source(format_lines(x[:, 0] * x[:, 1], x)), tmp_path / "model"
    model, rows = train_model(source, SgdModel.from_zeros(hash_bits=10), iterations=5000), read_all_rows(source)
    assert (np.sign(model.compute_margins(rows)) == rows.labels).all()
    with path.open("wb") as out:
        model.write_weights(out)
    assert len(np.loadtxt(path)) == 1024
    assert load_sgd_model(str(path)).compute_margins(rows).tolist() == model.compute_margins(rows).tolist()
    for hash_bits in 0, 9:
        with pytest.raises(SofiaError, match=f"trained with hash_mask_bits 10, got {hash_bits}"):
            load_sgd_model(str(path), hash_bits=hash_bits)

    path.write_text(path.read_text().partition("\n")[2])  # As version 1.0 wrote it.
    assert load_sgd_model(str(path), hash_bits=10).values.tolist() == model.values.tolist()
    with pytest.raises(SofiaError, match="hash_mask_bits 9 requires 512 weights, got 1024"):
        load_sgd_model(str(path), hash_bits=9)
    assert not caplog.text
    load_sgd_model(str(path))
    assert "pass hash_mask_bits 10" in caplog.text


@pytest.mark.parametrize(
    ("scale", "iteration_count"), [(1, 10**5), (100, 10**7), (300, 10**7), (3000, None), (1e5, None)]
)
def test_default_iterations_converge_or_fail(make_source, scale, iteration_count):
    x = np.random.default_rng(0).normal(size=(300, 2))
    source = make_source(format_lines(np.sign(x[:, 0]), x * [1, scale]))
    if iteration_count is None:
        with pytest.raises(SofiaError, match="did not converge in 10000000 iterations"):
            train_model(source)
    else:
        model = train_model(source)
        assert model.iteration_count <= iteration_count
        assert np.mean(np.sign(model.compute_margins(read_all_rows(source))) == np.sign(x[:, 0])) > 0.9


@pytest.mark.parametrize("loop", ["stochastic", "balanced-stochastic", "combined-roc"])
def test_row_weights_equal_repeated_rows(loop):
    rng = np.random.default_rng(0)
    x, counts = rng.normal(size=(60, 3)).astype(np.float32), rng.choice([1, 12], 60)
    rows = make_matrix_rows(x, np.sign(x[:, 0] + np.where(counts > 1, 2, -2) * x[:, 1]))
    weighted, repeated = (
        MemorySource(replace(rows, weights=1.0 * counts)),
        MemorySource(rows[np.arange(60).repeat(counts)]),
    )
    model = train_model(weighted, loop=loop)
    np.testing.assert_allclose(model.values, train_model(repeated, loop=loop).values, atol=0.05)
    objectives = [compute_hinge_objective(source, model, SgdSettings()) for source in (weighted, repeated)]
    assert objectives[0] == pytest.approx(objectives[1])
    with pytest.raises(SofiaError, match="loop rank requires equal row weights"):
        train_model(weighted, loop="rank")


def test_large_indices_allocate_no_unused_weights(make_source):
    source = make_source("1 4294967295:1\n-1 7:1\n")
    model = train_model(source)
    assert len(model.values) == 3 and np.sign(model.compute_margins(read_all_rows(source))).tolist() == [1, -1]
    assert not len(model.find_unseen_ids(read_all_rows(source)))
    with pytest.raises(SofiaError, match="exceeding the limit"):
        model.validate_file_size()


def test_training_resumes_from_loaded_model(make_source, tmp_path):
    (tmp_path / "model").write_text("0 0 5 0 0 0\n")
    start, out = load_sgd_model(str(tmp_path / "model"), bias=False), io.BytesIO()
    train_model(make_source("1 1:2\n-1 3:4\n"), start, learner="passive-aggressive").write_weights(out)
    assert out.getvalue() == b"0 0.5 5 -0.25 0 0\n"


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("text", ["1\n-1\n", "1 1:1\n-1 1:1\n", "1 1:1e15 2:1e-30\n-1 1:1e15\n1 2:-1e15\n"])
def test_degenerate_rows_give_finite_weights(make_source, learner, text):
    assert np.isfinite(
        train_model(make_source(text), learner=learner, loop="combined-roc", iterations=3000).values
    ).all()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1 1:1\n-1\n-1 0:1\n", {}, ":3: feature 0 is the bias"),
        ("0 1:1\n1 1:2\n2 1:3\n", {}, "expected 2 classes, got 3 distinct labels"),
        ("1 1:1\n-1 1:2\n", {"start": replace(SgdModel.from_zeros(), values=np.ones(1, "f4"))}, "zeroes the weights"),
        ("1 1:1\n? 1:2\n", {}, ':2: .* got "\\?"'),
        ("1 1:1\n1,2 1:2\n", {}, ':2: .* got "1,2"'),
        ("1 1:99\n2 1:50\n", {"learner": "least-mean-squares", "schedule": "basic", "lambda_": 0}, "overflowed"),
        ("1 1:1\n-1 1:2\n", {"start": SgdModel.from_zeros(hash_bits=30)}, "weights require memory 49152M"),
        pytest.param(
            "1\n" + format_lines([-1], [np.ones(20000)])[0],
            {"start": SgdModel.from_zeros(hash_bits=4)},
            "longest row",
            id="long",
        ),
    ],
)
def test_invalid_training_input_is_rejected(make_source, text, options, message):
    with pytest.raises(SofiaError, match=message):
        train_model(make_source(text), **options)


def test_ndcg_matches_sklearn_and_samples_complete_queries(make_source):
    rng = np.random.default_rng(0)
    grades, x = rng.integers(1, 4, (300, 12)), rng.normal(size=(300, 12)).round(3)
    source = make_source(format_lines([f"{g} qid:{i // 12}" for i, g in enumerate(grades.flat)], x.reshape(-1, 1)))
    predictor = MarginPredictor(
        train_model(make_source("1 1:1\n-1 1:-1\n"), SgdModel.from_zeros(bias=False)), False, False, 6
    )
    full_scorer, sampling_scorer = MarginScorer(0), MarginScorer(0)
    sampling_scorer.sampler.max_bytes = 50_000
    for scorer in full_scorer, sampling_scorer:
        source.write_batches(predictor, [scorer], 500)
    gains, sampled_metrics = 2.0**grades - 1, sampling_scorer.compute_metrics(False)
    expected = {"ndcg": ndcg_score(gains, x), "ndcg_at_10": ndcg_score(gains, x, k=10)}
    scores = {name: value for name, value in full_scorer.compute_metrics(False).items() if not name.endswith("_se")}
    assert scores == pytest.approx({"rows": 3600, "labelled": 3600} | expected)
    assert sampled_metrics["rows"] % 12 == 0 and sampled_metrics["rows"] < 1000 < sampled_metrics["labelled"]
