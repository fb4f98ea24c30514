"""Compare `SofiaKMeans` with scikit-learn's default `KMeans` on tables and on long skewed inputs, on one thread.

The arguments `fit` and `serving` select a benchmark.
"""

import sys
from functools import partial
from statistics import median

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.datasets import load_svmlight_file
from sklearn.metrics import pairwise_distances_argmin
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

from bench.harness import compare_timings, format_table, get_data_directory
from sofia_py.sklearn import SofiaKMeans

LIBSVM_SETS = "abalone", "california", "cpusmall", "pendigits", "phoneme", "satimage"
TABLE_SETS = "bike_sharing", "credit_default", "online_shoppers", "wine_quality"
MIN_SPEEDUPS = {8: 1.5, 40: 3, 200: 1}  # By k.
MAX_OBJECTIVE_RATIO, MAX_MEDIAN_OBJECTIVE_RATIO = 1.03, 0.99
SERVING_ROW_COUNTS = 1, 100, 10_000, 1_000_000


def iter_inputs():
    """Yield the name and the float64 rows of each input."""
    directory = get_data_directory("SOFIA_DATA")
    tables = {name: load_svmlight_file(directory / name / "train.libsvm")[0].toarray() for name in LIBSVM_SETS}
    for name in TABLE_SETS:
        numbers = pd.read_csv(directory / "tables" / name / "train.csv.xz").select_dtypes("number")
        tables[name] = np.ascontiguousarray(numbers.fillna(numbers.median()), np.float64)
    for name, rows in tables.items():
        yield name, rows
        yield f"{name}, standardised", scale(rows)
    rng = np.random.default_rng(0)
    yield "log-normal", rng.lognormal(0, 2, (120_000, 5))
    yield "Pareto", rng.pareto(2.2, (150_000, 6))
    yield "Student's t", rng.standard_t(2, (400_000, 3))
    far_groups = rng.normal(size=(200_000, 8))
    far_groups[:50] += rng.normal(0, 300, (10, 8)).repeat(5, axis=0)
    yield "far groups", far_groups


def compute_objective(rows, centres):
    """Return the sum of squared distances to the nearest centre, in float64."""
    centres = centres.astype(np.float64)
    return np.square(rows - centres[pairwise_distances_argmin(rows, centres)]).sum()


def compare_fits(rows, k):
    """Return the ratio of the objectives and the speed-up."""
    fits = {"sofia": SofiaKMeans(k, threads=1).fit, "peer": KMeans(k, random_state=0).fit}
    sofia, peer = compare_timings({name: partial(fit, rows) for name, fit in fits.items()}, 3, 0.1).values()
    objectives = [compute_objective(rows, run.result.cluster_centers_) for run in (sofia, peer)]
    return objectives[0] / objectives[1], peer.seconds / sofia.seconds


def benchmark_fit():
    results = {name: [compare_fits(rows, k) for k in MIN_SPEEDUPS] for name, rows in iter_inputs()}
    ratios, speedups = np.transpose(list(results.values()), (2, 0, 1))
    results["Median"] = zip(np.median(ratios, axis=0), np.median(speedups, axis=0))
    results["Worst"] = zip(ratios.max(axis=0), speedups.min(axis=0))
    lines = [[name, *(f"{ratio:.3f}, {speedup:.1f} ×" for ratio, speedup in cells)] for name, cells in results.items()]
    print(format_table(["Objective, speed", *(f"k = {k}" for k in MIN_SPEEDUPS)], lines))
    print(f"The median of all objectives is {np.median(ratios):.3f} times that of KMeans.")
    targets = {
        f"no objective ratio exceeds {MAX_OBJECTIVE_RATIO}": ratios.max() <= MAX_OBJECTIVE_RATIO,
        f"the median ratio is at most {MAX_MEDIAN_OBJECTIVE_RATIO}": np.median(ratios) <= MAX_MEDIAN_OBJECTIVE_RATIO,
    }
    for (k, min_speedup), column in zip(MIN_SPEEDUPS.items(), speedups.T):
        targets[f"the median speed at k = {k} is at least {min_speedup} ×"] = median(column) >= min_speedup
    return [target for target, is_met in targets.items() if not is_met]


def benchmark_serving():
    all_rows, lines, failures = np.random.default_rng(0).normal(size=(max(SERVING_ROW_COUNTS), 16)), [], []
    for method, peer_type in ("predict", KMeans), ("partial_fit", MiniBatchKMeans):
        for k in 8, 200:
            estimators = {"sofia": SofiaKMeans(k, threads=1), "peer": peer_type(k, random_state=0)}
            methods = {name: getattr(estimator.fit(all_rows[:5000]), method) for name, estimator in estimators.items()}
            speedups = []
            for row_count in SERVING_ROW_COUNTS:
                calls = {name: partial(function, all_rows[:row_count]) for name, function in methods.items()}
                sofia, peer = compare_timings(calls, 3 if row_count > 10_000 else 30).values()
                speedups.append(peer.seconds / sofia.seconds)
            lines.append([f"`{method}`", k, *(f"{speedup:.1f} ×" for speedup in speedups)])
            if min(speedups) < 1:
                failures.append(f"{method} at k = {k} is as fast as {peer_type.__name__}'s")
    print(format_table(["Method", "k", *(f"{count:,} rows" for count in SERVING_ROW_COUNTS)], lines))
    return failures


if __name__ == "__main__":
    benchmarks = {"fit": benchmark_fit, "serving": benchmark_serving}
    with threadpool_limits(1):
        missed = [target for name in sys.argv[1:] or benchmarks for target in benchmarks[name]()]
    sys.exit("\n".join(f"missed: {target}" for target in missed) or None)
