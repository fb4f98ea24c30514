"""The API's effects on the calling process: imports, global state, BLAS threads, logging and warnings."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from threadpoolctl import threadpool_info, threadpool_limits

import sofia_py
from sofia_py.linear import iterative
from sofia_py.runtime.threads import limit_blas_threads, map_in_order, use_threads
from sofia_py.sklearn import SofiaClassifier, SofiaDictionary, SofiaKMeans, SofiaRegressor


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


def test_exported_names_resolve():
    assert all(getattr(sofia_py, name).__name__ == name for name in sofia_py.__all__)
    assert set(sofia_py.__all__) <= set(dir(sofia_py))
    assert not hasattr(sofia_py, "nothing")


def test_exports_are_lazy_and_need_no_optional_dependency(run_command):
    script = """if True:
        import sys, sofia_py
        print("numpy" in sys.modules)
        from sofia_py import *
        print({"sklearn", "pandas", "click"} & set(sys.modules))
    """
    assert run_command(sys.executable, "-c", script).out == "False\nset()\n"


def test_fit_prints_nothing_and_preserves_global_state(run_command):
    script = """if True:
        import gc, logging, os, signal, warnings, numpy as np
        from sofia_py.sklearn import SofiaDictionary

        def get_global_state():
            handlers = [signal.getsignal(number) for number in signal.valid_signals()]
            draws = np.random.get_state()[1].tolist()
            return dict(os.environ), handlers, np.geterr(), gc.get_threshold(), draws, [*logging.root.handlers]

        X, before = np.random.default_rng(0).random((50, 4)), get_global_state()
        SofiaDictionary(3, normalize_rows=True).fit_transform(X)
        assert get_global_state() == before
        logging.basicConfig(stream=__import__("sys").stdout, format="%(message)s")
        SofiaDictionary(3, normalize_rows=True).fit(X)
    """
    result = run_command(sys.executable, "-c", script)
    assert (result.err, result.out.count("dominates the row variance")) == ("", 1)


def test_blas_limit_lasts_until_last_context_exits():
    with threadpool_limits(2):
        initial_counts, first, second = get_blas_thread_counts(), limit_blas_threads(), limit_blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert get_blas_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_blas_thread_counts() == initial_counts


def test_blas_limit_works_on_any_thread():
    def get_counts_under_limit():
        with limit_blas_threads():
            return get_blas_thread_counts()

    with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
        initial_counts = get_blas_thread_counts()
        assert (
            get_counts_under_limit() == pool.submit(get_counts_under_limit).result() == get_counts_under_limit() == {1}
        )
        assert get_blas_thread_counts() == initial_counts


def test_blas_limit_is_lifted_between_blocks(sample_directory, tmp_path):
    def iter_blocks():
        for block in sofia_py.read_libsvm_blocks(sample_directory / "arm.test.libsvm"):
            observed_counts.append(get_blas_thread_counts())
            yield block

    with threadpool_limits(2):
        initial_counts, observed_counts = get_blas_thread_counts(), []
        sofia_py.write_libsvm_blocks(tmp_path / "copy", iter_blocks())
    assert observed_counts == [initial_counts]


def test_model_is_thread_safe():
    X = np.random.default_rng(0).normal(size=(3000, 40))
    model = SofiaDictionary(50, method="samples", encoder="omp").fit(X).model_
    initial_counts = get_blas_thread_counts()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model.transform, [X] * 8))
    assert get_blas_thread_counts() == initial_counts
    for result in results:
        assert_array_equal(result, model.transform(X))


ROWS = np.random.default_rng(0).normal(size=(40, 3))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [1e-42, 1e-30, 1e14])
@pytest.mark.parametrize(
    ("estimator", "methods"),
    [
        (SofiaRegressor(), ["predict"]),
        (SofiaClassifier(loss="logistic"), ["predict", "predict_proba", "decision_function"]),
        (SofiaKMeans(2), ["predict", "transform", "score"]),
        (SofiaDictionary(2, standardize=True), ["transform"]),
    ],
    ids=["regressor", "classifier", "k-means", "dictionary"],
)
def test_float_errors_neither_warn_nor_raise(low_effort_fit, tmp_path, estimator, methods, scale):
    rows = ROWS * [scale, 1, 1]
    with np.errstate(all="raise"):
        estimator.set_params(threads=2).fit(rows, ROWS[:, 0] > 0)
        outputs = [getattr(estimator, name)(array) for name in methods for array in (rows, 1e3 * ROWS)]
        sofia_py.write_libsvm(tmp_path / "rows", rows, ROWS[:, 0])
        sofia_py.read_libsvm(tmp_path / "rows")
        assert set(np.geterr().values()) == {"raise"}
    assert all(np.isfinite(array).all() for array in outputs)


def test_worker_threads_inherit_numpy_error_state():
    with use_threads(2), np.errstate(over="ignore", divide="raise"):
        assert list(map_in_order(lambda _: np.geterr(), range(3))) == [np.geterr()] * 3


def test_warnings_are_attributed_to_caller():
    table = pd.DataFrame({"a": np.sin(range(200)), "serial": [f"S{n}" for n in range(200)]})
    with pytest.warns(UserWarning) as caught:
        SofiaDictionary(2).fit_transform(table)
        SofiaRegressor(encoder="none").fit(ROWS[:, :2], ROWS[:, 2]).model_.predict(csr_array(ROWS))
    assert [array.filename for array in caught] == [__file__] * 2


def test_unconverged_solver_raises_error(monkeypatch):
    monkeypatch.setattr(iterative, "MAX_SOLVER_PASSES", 2)
    with pytest.raises(ValueError, match=r"did not converge in 2 passes.* raise penalty above"):
        SofiaClassifier(encoder="none", loss="logistic", penalty=1e-6).fit(ROWS, ROWS[:, 0] > 0)
