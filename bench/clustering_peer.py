"""Run a peer library's k-means from file to file, importing nothing else.

faiss K ROWS.npy CENTRES.npy [STEPS]
SuperKMeans K ROWS.npy CENTRES.npy
faiss-search CENTRES.npy ROWS.npy LABELS.npy
"""

import sys

import numpy as np

peer, centres, rows, output, *steps = sys.argv[1:]
rows = np.load(rows)
if peer == "faiss":
    import faiss

    trainer = faiss.Kmeans(rows.shape[1], int(centres), niter=int(*steps or [10]), min_points_per_centroid=1)
    trainer.train(rows)
    np.save(output, trainer.centroids)
elif peer == "faiss-search":
    import faiss

    np.save(output, faiss.knn(rows, np.load(centres), 1)[1][:, 0])
else:
    from superkmeans import SuperKMeans

    np.save(output, SuperKMeans(int(centres), rows.shape[1], hierarchical=True, n_threads=1).train(rows))
