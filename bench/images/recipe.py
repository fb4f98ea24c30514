"""The paper's dictionaries by name, and its classifier."""

import numpy as np

from sofia_py.fitting.fit import fit_linear_head

METHODS = {
    "R": "random",
    "RP": "samples",
    "RBM": "rbm",
    "SAE": "autoencoder",
    "SC": "sparse-coding --lambda 1",
    **{f"OMP-{count}": f"omp --nonzeros {count}" for count in (1, 2, 5, 10)},
    "OMP-10-long": "omp --nonzeros 10 --iterations 16000",
}
SOFT_THRESHOLD = "--encoder soft-threshold --alpha 0.25"


def train_pixel_dictionary(cache, images, name, k):
    """Return the path of a dictionary trained on 400,000 normalised and whitened 6×6 patches."""
    patches = cache.cache_command_output("patches.npy", "sofia-images", "patches", *images)
    flags = f"--method {METHODS[name]} --k {k} --normalize-rows --whiten"
    return cache.cache_command_output(f"{name}-k{k}.npz", "sofia-dict", patches, *flags.split())


def sample_per_class(labels, count, seed):
    """Return the indices of `count` random rows from each class."""
    rng = np.random.default_rng(seed)
    return np.concatenate([rng.permutation(np.flatnonzero(labels == c))[:count] for c in np.unique(labels)])


def evaluate_svm(train, test=None, folds=None):
    """Return the penalty (tuned on `train`) and the accuracies, in percent, of an L2-SVM on standardised features."""
    features = np.asarray(train["features"])
    fit = fit_linear_head(features, train["label"], loss="squared-hinge", scale="standard", folds=folds)
    info = fit.model.info
    result = {"penalty": info["penalty"], "validation": 100 * info["validation"]["accuracy"]}
    if test is not None:
        result["test"] = 100 * float(np.mean(fit.head.predict(np.asarray(test["features"])) == test["label"]))
    return result


def evaluate_soft_threshold(cache, train_images, test_images, name, k):
    """Run the pipeline from patches to test accuracy, and return the result of `evaluate_svm`."""
    step = f"{name}-k{k}-T"

    def run_pipeline():
        dictionary = train_pixel_dictionary(cache, train_images, name, k)
        with (
            cache.open_features(f"{step}-train", dictionary, train_images, SOFT_THRESHOLD) as train,
            cache.open_features(f"{step}-test", dictionary, test_images, SOFT_THRESHOLD) as test,
        ):
            return evaluate_svm(train, test)

    return cache.cache_json(step, run_pipeline)


def format_result_cells(result):
    return [f"{result['penalty']:.2g}", f"{result['validation']:.1f}", f"{result['test']:.2f}"]
