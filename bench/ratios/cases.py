"""The table of cases. To cover a feature, add a `Case` to CASES."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from sklearn.cluster import KMeans
from sklearn.datasets import dump_svmlight_file, load_svmlight_file
from sklearn.decomposition import MiniBatchDictionaryLearning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import BernoulliRBM, MLPRegressor
from sklearn.svm import LinearSVC

import sofia_py
from bench.ratios import peers
from sofia_py.sklearn import SofiaClassifier, SofiaDictionary, SofiaKMeans, SofiaRegressor

# A shell command, or a function from a `Workload` to the call to time. In a command, `{k}` is the workload's k,
# `{peer}` runs peers.py, and each word that is a key of FILE_WRITERS names a file that is written in advance.
type Contender = str | Callable


@dataclass(frozen=True)
class Case:
    name: str
    sofia: Contender
    peers: dict[str, Contender]  # By the name of the module or program that must be installed.
    row_divisor: int = 1


PENALTY, EPOCH_COUNT = 1e-3, 2
# For each encoder: its settings, the peer's library and function, and the row divisor.
ENCODERS = {
    "rbf": ({"gamma": peers.GAMMA}, "numpy", peers.encode_rbf, 1),
    "laplacian": ({"gamma": peers.GAMMA}, "numpy", peers.encode_laplacian, 1),
    "squared-distance": ({}, "numpy", peers.compute_squared_distances, 1),
    "triangle": ({}, "numpy", peers.encode_triangle, 1),
    "nearest": ({}, "numpy", peers.encode_nearest, 1),
    "local": ({"nonzeros": peers.LOCAL_NONZEROS}, "numpy", peers.encode_local, 1),
    "soft-threshold": ({"alpha": peers.ALPHA}, "numpy", peers.encode_soft_threshold, 1),
    "omp": ({"nonzeros": peers.NONZEROS}, "sklearn", peers.encode_omp, 40),
    "sparse-coding": ({"l1_penalty": peers.L1_PENALTY}, "sklearn", peers.encode_lasso, 40),
}


def load_encoder(data, encoder):
    return sofia_py.load_model(data.get_path("centres.npy")).with_encoder(encoder, **ENCODERS[encoder][0])


def make_transform_case(encoder):
    _, library, encode, row_divisor = ENCODERS[encoder]
    return Case(
        f"Model.transform, {encoder}",
        lambda data: partial(load_encoder(data, encoder).transform, data.X),
        {library: lambda data: partial(encode, data.X, data.centres)},
        row_divisor,
    )


def make_mapping_case(encoder, input_name, output_name, library, row_divisor=1):
    settings, _, encode, _ = ENCODERS[encoder]
    flags = [f"--{name} {value}" for name, value in settings.items()]
    flags += ["--to csv"] if output_name.endswith(".csv") else []
    model_name = "table.npz" if input_name.endswith((".csv", ".parquet")) else "centres.npy"
    return Case(
        f"sofia-map, {encoder}, {input_name.removeprefix('rows')} to {output_name.removeprefix('out')}",
        f"sofia-map {model_name} {input_name} --encoder {encoder} {' '.join(flags)} -o {output_name}",
        {library: f"{{peer}} run_mapping {encode.__name__} centres.npy {input_name} {output_name}"},
        row_divisor,
    )


def make_conversion_case(input_name):
    return Case(
        f"csv2libsvm, {input_name.removeprefix('rows')}",
        f"csv2libsvm {input_name} --label y -o /dev/null",
        {"polars": f"{{peer}} run_conversion {input_name} /dev/null"},
    )


def prepare_fit(make_estimator, labels=None):
    """Return a contender that fits `make_estimator(workload)` to the rows, and to the attribute named `labels`."""
    return lambda data: partial(make_estimator(data).fit, data.X, labels and getattr(data, labels))


def prepare_prediction(make_estimator):
    return lambda data: partial(make_estimator(data).fit(data.centres).predict, data.X)


def make_trainer_case(method, batch_rows, row_divisor, make_peer, peer_labels=None):
    """Return a case of EPOCH_COUNT epochs. `batch_rows` is the trainer's batch size, which the peer also gets."""

    def make_dictionary(data):
        return SofiaDictionary(data.k, method=method, iterations=EPOCH_COUNT * math.ceil(data.row_count / batch_rows))

    peer = prepare_fit(lambda data: make_peer(data.k, batch_size=batch_rows), peer_labels)
    return Case(f"SofiaDictionary.fit, {method}", prepare_fit(make_dictionary), {"sklearn": peer}, row_divisor)


def make_linear_case(estimator, loss, labels, make_peer):
    sofia = prepare_fit(lambda _: estimator(encoder="none", loss=loss, penalty=PENALTY), labels)
    peer = prepare_fit(lambda data: make_peer(PENALTY * data.row_count), labels)
    return Case(f"{estimator.__name__}.fit, linear, {loss}", sofia, {"sklearn": peer})


CASES = [
    *map(make_transform_case, ENCODERS),
    Case(
        "read_libsvm",
        lambda data: partial(sofia_py.read_libsvm, data.get_path("rows.libsvm")),
        {"sklearn": lambda data: partial(load_svmlight_file, data.get_path("rows.libsvm"))},
    ),
    Case(
        "write_libsvm",
        lambda data: partial(sofia_py.write_libsvm, data.directory / "out.libsvm", data.X, data.y),
        {"sklearn": lambda data: partial(dump_svmlight_file, data.X, data.y, str(data.directory / "out.libsvm"))},
        4,
    ),
    Case(
        "SofiaKMeans.fit",
        prepare_fit(lambda data: SofiaKMeans(data.k)),
        {
            "sklearn": prepare_fit(lambda data: KMeans(data.k, random_state=0)),
            "faiss": lambda data: partial(peers.fit_faiss_kmeans, data.X, data.k),
        },
        4,
    ),
    Case(
        "SofiaKMeans.predict",
        prepare_prediction(lambda data: SofiaKMeans(data.k)),
        {"sklearn": prepare_prediction(lambda data: KMeans(data.k, random_state=0))},
    ),
    make_trainer_case(
        "sparse-coding",
        1024,
        40,
        partial(MiniBatchDictionaryLearning, alpha=0.5, max_iter=EPOCH_COUNT, fit_algorithm="cd"),
    ),
    make_trainer_case("rbm", 256, 4, partial(BernoulliRBM, n_iter=EPOCH_COUNT)),
    make_trainer_case(
        "autoencoder",
        256,
        4,
        lambda k, batch_size: MLPRegressor(
            hidden_layer_sizes=[k], activation="logistic", batch_size=batch_size, max_iter=EPOCH_COUNT
        ),
        "X",
    ),
    make_linear_case(SofiaRegressor, "squared", "y", Ridge),
    make_linear_case(
        SofiaClassifier, "logistic", "classes", lambda alpha: LogisticRegression(C=1 / alpha, solver="newton-cholesky")
    ),
    make_linear_case(SofiaClassifier, "squared-hinge", "classes", lambda alpha: LinearSVC(C=1 / alpha)),
    Case(
        "SofiaClassifier.fit",
        prepare_fit(lambda _: SofiaClassifier(), "classes"),
        {"lightgbm": lambda data: partial(peers.fit_lightgbm, data.X, data.classes > 0, "binary")},
        10,
    ),
    Case(
        "SofiaRegressor.predict",
        lambda data: partial(data.regressor.predict, data.X),
        {"lightgbm": lambda data: partial(data.booster.predict, data.X)},
        10,
    ),
    make_mapping_case("rbf", "rows.npy", "out.npy", "numpy"),
    make_mapping_case("rbf", "rows.npy", "out.csv", "polars", 2),
    make_mapping_case("rbf", "rows.npy", "out.parquet", "polars"),
    make_mapping_case("soft-threshold", "rows.parquet", "out.npy", "polars"),
    make_mapping_case("triangle", "rows.csv", "out.npy", "polars"),
    make_mapping_case("local", "rows.libsvm", "out.libsvm", "sklearn", 4),
    make_mapping_case("nearest", "rows.libsvm.gz", "out.npy", "sklearn", 4),
    make_mapping_case("omp", "rows.libsvm.zst", "out.npy", "sklearn", 40),
    *map(make_conversion_case, ["rows.csv", "rows.parquet", "rows.jsonl"]),
    Case("libsvm2vw", "libsvm2vw rows.libsvm -o out.vw", {"sed": "sed 's/ / |n /' rows.libsvm > out.vw"}),
    Case(
        "sofia-kmeans",
        "sofia-kmeans rows.npy --k {k} --seed 1 --model_out out.npz",
        {"faiss": "{peer} run_kmeans rows.npy {k}"},
    ),
    Case(
        "sofia-ml",
        "sofia-ml --training_file rows.libsvm --random_seed 1 --model_out out.txt",
        {"liblinear-train": "liblinear-train -q -s 2 rows.libsvm out.txt"},
    ),
    Case("sofia-fit", "sofia-fit rows.csv --label y -o out.npz", {"lightgbm": "{peer} run_fit rows.csv out.txt"}, 10),
    Case(
        "sofia-predict",
        "sofia-predict regressor.npz rows.npy -o out.txt",
        {"lightgbm": "{peer} run_prediction booster.txt rows.npy out.txt"},
        10,
    ),
    Case(
        "sofia-score",
        "sofia-score truth.csv predictions.txt --label y",
        {"numpy": "{peer} run_scoring truth.csv predictions.txt"},
    ),
    Case(
        "sofia-images features",
        f"sofia-images features atoms.npy images.npy --encoder soft-threshold --alpha {peers.ALPHA} -o out.npy",
        {"numpy": "{peer} run_image_features atoms.npy images.npy out.npy"},
        40,
    ),
]
