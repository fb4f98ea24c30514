"""CatBoost and LightGBM with typical settings. Writes the test rows' predictions, as sofia-predict does.

Usage: python -m bench.tables.peers catboost|lightgbm THREADS DIRECTORY OUTPUT

It prints the CPU seconds of the fit alone, without imports or reading.
"""

import json
import sys
import time
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split


def read_tables(directory, metadata, splits=("train", "test")):
    """Return training rows, labels and test rows. Text and listed codes become categories; dates become seconds."""
    split_tables = [
        pd.read_csv(
            next(directory.glob(f"{split}.csv*")),
            keep_default_na=False,
            na_values=["", "?", "NA"],
            low_memory=False,
            dtype={metadata["target"]: float if metadata["task"] == "regress" else str},
        )
        for split in splits
    ]
    table = pd.concat(split_tables, ignore_index=True)
    labels = table.pop(metadata["target"])
    for name, column in table.items():
        is_text = not pd.api.types.is_numeric_dtype(column)
        if is_text and column.dropna().str.match(r"\d{4}-\d\d-\d\d").all():
            table[name] = (pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        elif is_text or name in metadata.get("categorical", ()):
            table[name] = column.astype(object).fillna("").astype(str).astype("category")
    table.columns = [f"column_{index}" for index in range(table.shape[1])]
    training_count = len(split_tables[0])
    return table[:training_count], labels[:training_count], table[training_count:]


def fit_catboost(rows, labels, is_regression, threads):
    from catboost import CatBoostClassifier, CatBoostRegressor

    model_class = CatBoostRegressor if is_regression else CatBoostClassifier
    model = model_class(thread_count=threads, verbose=False, allow_writing_files=False)
    return model.fit(rows, labels, cat_features=list(rows.select_dtypes("category")))


def fit_lightgbm(rows, labels, is_regression, threads):
    """Return a model fitted to all rows, for 1.1 times the rounds that early stopping on 15% of them selects."""
    from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

    model_class = LGBMRegressor if is_regression else LGBMClassifier
    settings = {"learning_rate": 0.05, "n_jobs": threads, "verbose": -1}
    training_rows, validation_rows, training_labels, validation_labels = train_test_split(
        rows, labels, test_size=0.15, random_state=0, stratify=None if is_regression else labels
    )
    trial = model_class(n_estimators=3000, **settings)
    trial.fit(
        training_rows,
        training_labels,
        eval_set=[(validation_rows, validation_labels)],
        callbacks=[early_stopping(50, verbose=False)],
    )
    return model_class(n_estimators=round(1.1 * trial.best_iteration_), **settings).fit(rows, labels)


def main(peer, threads, directory, output):
    metadata = json.loads((Path(directory) / "set.json").read_text())
    rows, labels, test_rows = read_tables(Path(directory), metadata)
    is_regression = metadata["task"] == "regress"
    __import__(peer)
    start = time.process_time()
    model = {"catboost": fit_catboost, "lightgbm": fit_lightgbm}[peer](rows, labels, is_regression, int(threads))
    print(time.process_time() - start)
    if is_regression:
        predictions = pd.DataFrame({"prediction": model.predict(test_rows)})
    else:
        predictions = pd.DataFrame(model.predict_proba(test_rows), columns=[f"p_{label}" for label in model.classes_])
    predictions.to_csv(output, index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
