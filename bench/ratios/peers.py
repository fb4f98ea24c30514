"""The peers' side of the cases. As a process: `python peers.py FUNCTION ARGUMENT...`, for the `run_` functions.

Each function imports its own libraries, so that a process is charged only for those that it uses.
"""

import sys

import numpy as np

GAMMA, ALPHA, NONZEROS, L1_PENALTY, TREE_COUNT = 0.02, 0.25, 4, 3.0, 300
LOCAL_NONZEROS, PATCH_SIDE = 8, 6


def compute_squared_distances(X, centres):
    distances = X @ (-2 * centres.T)
    distances += np.einsum("ij,ij->i", centres, centres)
    distances += np.einsum("ij,ij->i", X, X)[:, None]
    return np.maximum(distances, 0, out=distances)


def normalise_rows(matrix):
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def split_by_sign(codes, threshold=0.0):
    features = np.empty((len(codes), 2, codes.shape[1]), np.float32)
    np.subtract(codes, threshold, out=features[:, 0])
    np.subtract(-threshold, codes, out=features[:, 1])
    return np.maximum(features, 0, out=features).reshape(len(codes), -1)


def encode_rbf(X, centres):
    distances = compute_squared_distances(X, centres)
    return np.exp(np.multiply(distances, -GAMMA, out=distances), out=distances)


def encode_laplacian(X, centres):
    distances = compute_squared_distances(X, centres)
    np.sqrt(distances, out=distances)
    return np.exp(np.multiply(distances, -GAMMA, out=distances), out=distances)


def encode_triangle(X, centres):
    distances = compute_squared_distances(X, centres)
    np.sqrt(distances, out=distances)
    np.subtract(distances.mean(axis=1, keepdims=True), distances, out=distances)
    return np.maximum(distances, 0, out=distances)


def encode_nearest(X, centres):
    features = np.zeros((len(X), len(centres)), np.float32)
    features[np.arange(len(X)), compute_squared_distances(X, centres).argmin(axis=1)] = 1
    return features


def encode_local(X, centres):
    distances = compute_squared_distances(X, centres)
    distances -= distances.min(axis=1, keepdims=True)
    distances *= -3 / np.partition(distances, LOCAL_NONZEROS, axis=1)[:, [LOCAL_NONZEROS]]
    return normalise_rows(np.maximum(np.exp(distances, out=distances) - np.float32(np.exp(-3)), 0))


def encode_soft_threshold(X, centres):
    return split_by_sign(X @ normalise_rows(centres).T, ALPHA)


def encode_omp(X, centres):
    from sklearn.decomposition import sparse_encode

    return split_by_sign(sparse_encode(X, normalise_rows(centres), algorithm="omp", n_nonzero_coefs=NONZEROS))


def encode_lasso(X, centres):
    from sklearn.decomposition import sparse_encode

    return split_by_sign(sparse_encode(X, normalise_rows(centres), algorithm="lasso_cd", alpha=L1_PENALTY / 2))


def fit_lightgbm(X, y, objective):
    import lightgbm

    return lightgbm.train({"objective": objective, "verbose": -1}, lightgbm.Dataset(X, y), TREE_COUNT)


def fit_faiss_kmeans(X, k):
    import faiss

    faiss.Kmeans(X.shape[1], k, niter=10, min_points_per_centroid=1).train(X)


def read_frame(path):
    import polars as pl

    return {"csv": pl.read_csv, "parquet": pl.read_parquet, "jsonl": pl.read_ndjson}[path.rpartition(".")[2]](path)


def read_matrix(path):
    """Return the float32 features in a `.npy` file, a libsvm file, or a table whose label is `y`."""
    if path.endswith(".npy"):
        return np.load(path)
    if ".libsvm" not in path:
        return read_frame(path).drop("y").to_numpy().astype(np.float32)
    from compression import zstd

    from sklearn.datasets import load_svmlight_file

    return load_svmlight_file(zstd.open(path) if path.endswith(".zst") else path, dtype=np.float32)[0].toarray()


def write_matrix(matrix, path):
    if path.endswith(".npy"):
        np.save(path, matrix)
    elif ".libsvm" in path:
        from sklearn.datasets import dump_svmlight_file

        dump_svmlight_file(matrix, np.zeros(len(matrix)), path, zero_based=False)
    else:
        import polars as pl

        frame = pl.from_numpy(matrix)
        (frame.write_csv if path.endswith(".csv") else frame.write_parquet)(path)


def run_mapping(encoder_name, centres_path, input_path, output_path):
    write_matrix(globals()[encoder_name](read_matrix(input_path), np.load(centres_path)), output_path)


def run_conversion(input_path, output_path):
    read_frame(input_path).write_csv(output_path)


def run_kmeans(input_path, k):
    fit_faiss_kmeans(read_matrix(input_path), int(k))


def run_fit(input_path, output_path):
    frame = read_frame(input_path)
    fit_lightgbm(frame.drop("y").to_numpy(), frame["y"].to_numpy(), "regression").save_model(output_path)


def run_prediction(model_path, input_path, output_path):
    import lightgbm

    np.savetxt(output_path, lightgbm.Booster(model_file=model_path).predict(read_matrix(input_path)), "%.9g")


def run_scoring(truth_path, predictions_path):
    labels = np.loadtxt(truth_path, skiprows=1)
    errors = np.loadtxt(predictions_path) - labels
    print(np.mean(errors**2) ** 0.5, np.mean(np.abs(errors)), 1 - np.mean(errors**2) / labels.var())


def run_image_features(atoms_path, images_path, output_path):
    """Write soft-threshold codes of every patch, averaged over each quadrant of its image."""
    atoms, features = np.load(atoms_path), []
    for image in np.load(images_path).astype(np.float32):
        patches = np.lib.stride_tricks.sliding_window_view(image, (PATCH_SIDE, PATCH_SIDE, 3))[:, :, 0]
        side = len(patches)
        codes = split_by_sign(patches.reshape(side * side, -1) @ atoms.T, ALPHA).reshape(side, side, -1)
        halves = slice(side // 2), slice(side // 2, None)
        features.append([codes[rows, columns].mean(axis=(0, 1)) for rows in halves for columns in halves])
    np.save(output_path, features)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
