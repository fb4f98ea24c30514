"""scikit-learn's tree ensembles, for bench.tabular. Prints the test score, and the clock time when fitting ended.

Usage: forest|boosting SIZE rmse|auc|error TRAIN TEST. For boosting, a size of 0 stops early, by 500 rounds.
"""

import sys
import time

from sklearn import ensemble, metrics
from sklearn.datasets import load_svmlight_file


def make_ensemble(ensemble_type, size, is_regression):
    if ensemble_type == "forest":
        forest = ensemble.RandomForestRegressor if is_regression else ensemble.RandomForestClassifier
        return forest(size, n_jobs=-1, random_state=0)
    boosting = ensemble.HistGradientBoostingRegressor if is_regression else ensemble.HistGradientBoostingClassifier
    return boosting(learning_rate=0.05, max_iter=size or 500, early_stopping=not size, random_state=0)


def score_model(model, metric_name, rows, labels):
    if metric_name == "auc":
        return metrics.roc_auc_score(labels, model.predict_proba(rows)[:, 1])
    metric = metrics.root_mean_squared_error if metric_name == "rmse" else metrics.zero_one_loss
    return metric(labels, model.predict(rows))


def main(ensemble_type, size, metric_name, train, test):
    rows, labels = load_svmlight_file(train, zero_based=True)
    model = make_ensemble(ensemble_type, int(size), metric_name == "rmse").fit(rows[:, 1:].toarray(), labels)
    fitted_at = time.time()
    rows, labels = load_svmlight_file(test, zero_based=True, n_features=rows.shape[1])
    print(score_model(model, metric_name, rows[:, 1:].toarray(), labels), fitted_at)


if __name__ == "__main__":
    main(*sys.argv[1:])
