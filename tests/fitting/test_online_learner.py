"""The emulator of Vowpal Wabbit's learner."""

from types import SimpleNamespace

import numpy as np
import pytest

from sofia_py.fitting.for_vw.learner import OnlineLearner, train_learners
from sofia_py.linear.task import PredictionTask
from sofia_py.rows.matrix import as_sparse
from tests.tools import import_vw


def test_learner_converges_to_true_weights():
    rows, true_weights = np.random.default_rng(0).random((200, 4), np.float32), np.array([1, -2, 0.5, 3])
    data = SimpleNamespace(task=PredictionTask(), labels=rows @ true_weights + 0.25, weights=np.ones(200))
    train_learners([learner := OnlineLearner(as_sparse(rows), data, is_logistic=False, learning_rate=2)], 50)
    head = learner.to_head()
    np.testing.assert_allclose([*head.weights[:, 0], *head.biases], [*true_weights, 0.25], atol=1e-3)


@pytest.mark.parametrize("classes", [(), ("-1", "1"), ("1", "2", "3")], ids=["value", "two", "three"])
def test_learner_predictions_match_vw(classes):
    rng, task = np.random.default_rng(1), PredictionTask(classes)
    rows = np.exp(-rng.uniform(0, 6, (80, 12))).astype(np.float32)
    labels = rng.choice(task.labels, 80) if classes else 3 * rows[:, 0] + rng.random(80)
    data = SimpleNamespace(task=task, labels=labels, weights=rng.uniform(0.5, 2, 80))
    train_learners([learner := OnlineLearner(as_sparse(rows), data, bool(classes), learning_rate=0.7)], 2)

    flags = {0: "", 2: "--link logistic", 3: "--oaa 3 --probabilities"}[len(classes)]
    if classes:
        flags += " --loss_function logistic"
    vw = import_vw().Workspace(f"--quiet --adaptive --invariant -l {learner.learning_rate} {flags}")
    lines = ["|n " + " ".join(f"{j}:{x:.9f}" for j, x in enumerate(row)) for row in rows]
    for label, weight, line in [*zip(labels, data.weights, lines)] * 2:
        vw.learn(f"{label:.9g} {weight:.9f} {line}")
    expected, head = np.array([vw.predict(line) for line in lines]), learner.to_head()
    scores = head.compute_scores(rows)
    actual = (
        head.scores_to_probabilities(scores)[:, -task.output_count :].squeeze()
        if classes
        else head.scores_to_values(scores)
    )
    np.testing.assert_allclose(actual, expected, atol=0.005)
