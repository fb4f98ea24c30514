from collections import Counter

import numpy as np
import pytest

from sofia_py.runtime.errors import SofiaError
from sofia_py.sgd.settings import SgdSettings
from sofia_py.sgd.update import make_step_sampler

LABELS = np.array([2, 1, 0, 1, 0, 0, 1.0])
QUERIES = np.array([7, 3, 7, 5, 3, 7, 5], np.uint64)  # Query 5 has no pair.


def scale_probabilities(probabilities, factor):
    return {key: probability * factor for key, probability in probabilities.items()}


ROWS = {(row, -1): 1 / 7 for row in range(7)}
OPPOSITE_PAIRS = {(a, b): 1 / 12 for a in (0, 1, 3, 6) for b in (2, 4, 5)}
QUERY_7_PAIRS, QUERY_3_PAIRS = {(0, 2): 0.5, (0, 5): 0.5, (2, 0): 1, (5, 0): 1}, {(1, 4): 1, (4, 1): 1}
EXPECTED_PROBABILITIES = {
    "stochastic": ROWS,
    "balanced-stochastic": {(row, -1): 1 / 8 if LABELS[row] else 1 / 6 for row in range(7)},
    "roc": OPPOSITE_PAIRS,
    "rank": scale_probabilities(QUERY_7_PAIRS | QUERY_3_PAIRS, 1 / 5),
    "query-norm-rank": scale_probabilities(QUERY_7_PAIRS, 1 / 6) | scale_probabilities(QUERY_3_PAIRS, 1 / 4),
    "combined-roc": scale_probabilities(OPPOSITE_PAIRS, 0.25) | scale_probabilities(ROWS, 0.75),
    "combined-ranking": scale_probabilities(QUERY_7_PAIRS | QUERY_3_PAIRS, 0.25 / 5) | scale_probabilities(ROWS, 0.75),
}


@pytest.mark.parametrize("loop", EXPECTED_PROBABILITIES)
def test_loop_samples_with_expected_probabilities(loop):
    sample_steps = make_step_sampler(LABELS, QUERIES, SgdSettings(loop=loop, rank_step_probability=0.25), "rows")
    first, second = sample_steps(np.random.default_rng(0), 100_000)
    counts = Counter(zip(first.tolist(), second.tolist()))
    assert scale_probabilities(counts, 1 / len(first)) == pytest.approx(EXPECTED_PROBABILITIES[loop], abs=0.005)
    if loop == "balanced-stochastic":
        assert (LABELS[first] > 0).tolist() == [True, False] * 100_000


@pytest.mark.parametrize("loop", EXPECTED_PROBABILITIES)
def test_single_class_or_unpairable_labels_are_rejected(loop):
    settings = SgdSettings(loop=loop)
    labels = QUERIES.astype(float)  # All positive, and equal within each query.
    for invalid_labels in labels, -labels, np.ones(7):
        with pytest.raises(SofiaError, match="no pair to rank" if "rank" in loop else "one class only"):
            make_step_sampler(invalid_labels, QUERIES, settings, "rows")
